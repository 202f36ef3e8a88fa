"""Chooses between the kernels in pure JAX, in C++ and in CUDA."""

from jaxboost.checks import check_choice
from jaxboost.jax_compat import default_device
from jaxboost.kernels import cuda, native, reference
from jaxboost.kernels.interface import Backend


def choose(backend: str) -> Backend:
    """The kernels for a fit's `backend` option, on JAX's default device."""
    if check_choice("backend", backend, ("auto", "native", "jax")) == "jax":
        return reference
    device = default_device()
    if device.platform == "cpu" and native.load():
        return native
    if device.platform == "gpu":
        try:
            return cuda.load(device)
        except ValueError:
            if backend == "native":
                raise
    if backend == "auto":
        return reference
    raise ValueError(
        'backend="native" needs JAX to be on the CPU or an NVIDIA GPU, and jaxboost to have been '
        'installed with a C++ compiler present. Use backend="auto", or install GCC or Clang and '
        "reinstall."
    )
