"""CUDA twins of the kernels, compiled at run time. Importing this needs nothing of CUDA."""

import ctypes
import functools

from jaxboost.kernels.cuda import nvrtc
from jaxboost.kernels.cuda.device import Device, launcher
from jaxboost.kernels.cuda.driver import Driver
from jaxboost.kernels.cuda.twins import Twins

__all__ = ["Twins", "load"]


@functools.cache
def load(ordinal: int) -> Twins:
    """The kernels for one of this process's GPUs, or a ValueError that says what is missing."""
    if (handler := launcher()) is None:
        raise _lacking(
            "jaxboost to have been installed with a C++ compiler present. Install one and reinstall"
        )
    try:
        driver = Driver(ctypes.CDLL("libcuda.so.1"), ordinal)
    except OSError as error:
        raise _lacking(f"an NVIDIA GPU and its driver ({error}). Install the driver") from error
    if (compiler := nvrtc.find(driver.major_version())) is None:
        raise _lacking(
            "NVRTC of CUDA 12 or later, and no newer than the driver. Install jaxboost's `cuda` extra"
        )
    return Twins(Device(driver, functools.partial(nvrtc.build, compiler), handler))


def _lacking(need: str) -> ValueError:
    return ValueError(f'On a GPU, backend="native" needs {need}, or use backend="auto".')
