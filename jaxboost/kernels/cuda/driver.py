"""The few calls into the CUDA driver that asking about a GPU and loading kernels take."""

import ctypes
import enum
from ctypes import byref, c_char_p, c_int, c_void_p

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class Attribute(enum.IntEnum):
    """Members of CUdevice_attribute, under their names there."""

    MAX_THREADS_PER_BLOCK = 1
    MULTIPROCESSOR_COUNT = 16
    MAX_THREADS_PER_MULTIPROCESSOR = 39
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class Driver:
    """One GPU. Kernels are loaded as libraries, which belong to no context, so XLA's contexts are left alone."""

    def __init__(self, library: ctypes.CDLL, ordinal: int) -> None:
        self._library, self._device, self.ordinal = library, c_int(), ordinal
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), ordinal)
        self.launch_kernel = library.cuLaunchKernel

    def __getitem__(self, attribute: Attribute) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), attribute, self._device)
        return value.value

    def major_version(self) -> int:
        version = c_int()
        self._call("cuDriverGetVersion", byref(version))
        return version.value // 1000

    def load(self, code: bytes) -> c_void_p:
        module = c_void_p()
        self._call("cuLibraryLoadData", byref(module), code, None, None, 0, None, None, 0)
        return module

    def kernel(self, module: c_void_p, name: str, shared_bytes: int) -> c_void_p:
        """A kernel that may be launched with up to this much shared memory."""
        kernel = c_void_p()
        self._call("cuLibraryGetKernel", byref(kernel), module, name.encode())
        if shared_bytes:
            self._call(
                "cuKernelSetAttribute",
                _MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_bytes,
                kernel,
                self._device,
            )
        return kernel

    def _call(self, function: str, *arguments: object) -> None:
        if error := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(error, byref(name))
            cause = (name.value or b"an unknown error").decode()
            raise RuntimeError(
                f'{function} failed with {cause} ({error}). backend="jax" does without it.'
            )
