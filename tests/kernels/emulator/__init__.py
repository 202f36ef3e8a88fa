"""An emulated GPU that runs the CUDA source on the CPU. It needs Linux and g++."""

import ctypes
import os
import re
import subprocess
import tempfile
from ctypes import byref, c_bool, c_int, c_void_p
from pathlib import Path

import jax

from jaxboost.kernels.cuda import CudaKernels
from jaxboost.kernels.cuda.device import TARGET, Device, Limits, load_launcher

EMULATOR = Path(__file__).parent
# Fortified longjmp refuses to change stacks.
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class Emulator:
    """Stands in for the CUDA driver and NVRTC. The grids and the XLA handler are the real ones."""

    ordinals = (100, 101)  # which no real GPU in the same process has
    # A small GPU, so that small inputs take several blocks and several windows.
    limits = Limits(75, 3, 2048, 1024, 163 << 10)

    def __init__(self, folder):
        self._folder = folder
        source = (EMULATOR / "driver.cc").read_text()
        self.path = self._build("driver", source, f"-I{jax.ffi.include_dir()}")
        self._library = library = ctypes.CDLL(self.path)
        library.cuInit(0)
        handler = ctypes.cast(load_launcher().jaxboost_launch, c_void_p)
        c_void_p.in_dll(library, "real_handler").value = handler.value
        capsule = jax.ffi.pycapsule(library.handler_without_a_stream)
        jax.ffi.register_ffi_target(TARGET, capsule, platform="cpu")
        self.backwards = c_bool.in_dll(library, "backwards")
        self.recordable = c_bool.in_dll(library, "recordable")
        self.current_device = c_int.in_dll(library, "current_device")
        self.launch_kernel = ctypes.cast(library.cuLaunchKernel, c_void_p).value
        self.kernels = CudaKernels(Device(self, self.compile, load_launcher()))

    def load_library(self, code):
        handle = c_void_p()
        assert not self._library.cuLibraryLoadData(
            byref(handle), code, None, None, 0, None, None, 0
        )
        return handle.value

    def find_kernel(self, library, name):
        handle = c_void_p()
        assert not self._library.cuLibraryGetKernel(byref(handle), c_void_p(library), name.encode())
        return handle.value

    def allow_shared_bytes(self, kernel, shared_bytes, ordinal):
        assert not self._library.cuKernelSetAttribute(
            MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes, c_void_p(kernel), ordinal
        )

    def compile(self, source, defines, architecture):
        """The emulator's code is the path of a shared library."""
        names = re.findall(r"__global__ void[^;{]*?(\w+)\(\s*[A-Z]", source.read_text())
        exports = "".join(f"EXPORT({name})\n" for name in names)
        text = f'#include "device.h"\n#include "{source}"\n{exports}'
        return self._build("".join([source.stem, *defines]), text, *defines, self.path).encode()

    def _build(self, name, text, *flags):
        built = self._folder / f"{name}.so"
        if not built.exists():
            handle, unfinished = tempfile.mkstemp(dir=self._folder)  # workers share the folder
            os.close(handle)
            command = ["g++", *FLAGS, f"-I{EMULATOR}", "-xc++", "-", "-xnone", *flags, "-ldl"]
            subprocess.run([*command, "-o", unfinished], input=text, text=True, check=True)
            os.replace(unfinished, built)
        return str(built)
