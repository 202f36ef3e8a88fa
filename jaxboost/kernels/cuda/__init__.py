"""The CUDA kernels, compiled at run time. Importing this needs nothing of CUDA."""

import functools

import jax

from jaxboost.kernels.cuda.backend import CudaKernels
from jaxboost.kernels.cuda.device import Device, load_launcher

__all__ = ["CudaKernels", "load"]


@functools.cache
def load(gpu: jax.Device) -> CudaKernels:
    """The kernels for this process's GPUs of one model, or a ValueError that says what it lacks."""
    launcher = load_launcher()
    if launcher is None:
        raise _lacking("an install made with a C++ compiler present. Install one and reinstall")
    try:
        from jaxboost.kernels.cuda import driver, nvrtc

        nvrtc_version = nvrtc.major_version()
    except (ImportError, RuntimeError) as error:
        raise _lacking(
            f"NVIDIA's cuda-bindings and NVRTC ({error}). Install jaxboost's `cuda` extra"
        ) from error
    if driver.major_version() < nvrtc_version:
        raise _lacking(
            f"a driver for CUDA {nvrtc_version}, which NVRTC compiles for; this one is for CUDA "
            f"{driver.major_version()}. Upgrade the driver"
        )
    gpus = [d for d in jax.local_devices(backend=gpu.platform) if d.device_kind == gpu.device_kind]
    cuda_driver = driver.CudaDriver(tuple(d.local_hardware_id for d in gpus))
    return CudaKernels(Device(cuda_driver, nvrtc.build, launcher))


def _lacking(need: str) -> ValueError:
    return ValueError(f'On a GPU, backend="native" needs {need}, or use backend="auto".')
