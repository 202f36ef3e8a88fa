"""The hot operations, in pure JAX (`portable`), in C++ (`native`) and in CUDA (`cuda`)."""

from typing import Any

import jax

from jaxboost.checks import check_choice
from jaxboost.kernels import cuda, native, portable

Kernels = Any
"""`portable`, `native` or a GPU's `cuda.Twins`: all are hashable, and have the same functions."""


def available() -> Kernels:
    """The fastest proven kernels that this install can run on JAX's default device.

    The CUDA kernels have never run on a GPU, so they are left to those who ask for them.
    """
    return native if _default_device().platform == "cpu" and native.load() else portable


def choose(backend: str) -> Kernels:
    """The kernels for a fit's `backend` option."""
    if check_choice("backend", backend, ("auto", "native", "jax")) == "jax":
        return portable
    if backend == "native" and (device := _default_device()).platform == "gpu":
        return cuda.load(device.local_hardware_id)
    if backend == "native" and available() is not native:
        raise ValueError(
            'backend="native" needs JAX to be on the CPU or an NVIDIA GPU, and jaxboost to have '
            'been installed with a C++ compiler present. Use backend="auto", or install GCC or '
            "Clang and reinstall."
        )
    return available()


def _default_device() -> Any:
    chosen = jax.default_device.value  # a device, a platform's name or None
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
