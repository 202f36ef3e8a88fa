"""Asks about GPUs and loads kernels, through NVIDIA's bindings of the CUDA driver."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cuda

from jaxboost.kernels.cuda.device import Limits

LAUNCH_KERNEL_VERSION = 12000  # of CUDA, whose cuLaunchKernel launcher.cc declares


def major_version() -> int:
    """The newest CUDA that the driver supports."""
    return _call(cuda.cuDriverGetVersion)[0] // 1000


class CudaDriver:
    """A `device.Driver`. It loads code as libraries, which leaves XLA's contexts alone."""

    def __init__(self, ordinals: tuple[int, ...]) -> None:
        _call(cuda.cuInit, 0)
        self.ordinals = ordinals
        self._devices = [_call(cuda.cuDeviceGet, ordinal)[0] for ordinal in ordinals]
        address, _ = _call(cuda.cuGetProcAddress, b"cuLaunchKernel", LAUNCH_KERNEL_VERSION, 0)
        self.launch_kernel = int(address)
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        self.limits = Limits(
            architecture=10 * major + self._attribute("COMPUTE_CAPABILITY_MINOR"),
            multiprocessors=self._attribute("MULTIPROCESSOR_COUNT"),
            multiprocessor_threads=self._attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            block_threads=self._attribute("MAX_THREADS_PER_BLOCK"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def load_library(self, code: bytes) -> int:
        return int(_call(cuda.cuLibraryLoadData, code, None, None, 0, None, None, 0)[0])

    def find_kernel(self, library: int, name: str) -> int:
        return int(_call(cuda.cuLibraryGetKernel, cuda.CUlibrary(library), name.encode())[0])

    def allow_shared_bytes(self, kernel: int, shared_bytes: int, ordinal: int) -> None:
        attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device = self._devices[self.ordinals.index(ordinal)]
        _call(cuda.cuKernelSetAttribute, attribute, shared_bytes, cuda.CUkernel(kernel), device)

    def _attribute(self, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call(cuda.cuDeviceGetAttribute, attribute, self._devices[0])[0]


def _call(function: Callable[..., tuple], *arguments: object) -> list[Any]:
    """The results that follow the function's status."""
    status, *results = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(
            f'{function.__name__} failed with {status.name}. backend="jax" does without it.'
        )
    return results
