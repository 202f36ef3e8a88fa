"""Chooses between the kernels in pure JAX, in C++ and in CUDA."""

from jaxboost.checks import check_choice
from jaxboost.jax_compat import default_device
from jaxboost.kernels import native, reference
from jaxboost.kernels.interface import Backend


def choose(backend: str) -> Backend:
    """The kernels for a fit's `backend` option, on JAX's default device.

    Not all the CUDA kernels have been tested on a GPU, so they are left to those who ask for them.
    "auto" meets a GPU here only with a mesh of them; see `training.devices.training_platform`.
    """
    if check_choice("backend", backend, ("auto", "native", "jax")) == "jax":
        return reference
    device = default_device()
    if device.platform == "cpu" and native.load():
        return native
    if backend == "auto":
        return reference
    if device.platform == "gpu":
        from jaxboost.kernels import cuda

        return cuda.load(device)
    raise ValueError(
        'backend="native" needs JAX to be on the CPU or an NVIDIA GPU, and jaxboost to have been '
        'installed with a C++ compiler present. Use backend="auto", or install GCC or Clang and '
        "reinstall."
    )
