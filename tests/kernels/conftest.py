"""The machines that kernels are tested on: the CPU, a GPU, and an emulated GPU that runs the same CUDA source."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import pytest

from jaxboost.kernels import backends as kernel_choice
from jaxboost.kernels import cuda, native
from jaxboost.kernels.cuda.device import TARGET, Device, launcher
from jaxboost.kernels.cuda.driver import Driver

EMULATOR = Path(__file__).parent / "emulator"


class Emulator:
    """Stands in for the CUDA driver and NVRTC. The wrappers, the grids and the XLA handler are the real ones."""

    def __init__(self, folder):
        self._folder = folder
        self._driver_path = self._build(
            "driver", (EMULATOR / "driver.cc").read_text(), f"-I{jax.ffi.include_dir()}"
        )
        self.library = library = ctypes.CDLL(self._driver_path)
        handler = ctypes.cast(launcher().jaxboost_launch, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, "real_handler").value = handler.value
        jax.ffi.register_ffi_target(
            TARGET, jax.ffi.pycapsule(library.handler_without_a_stream), platform="cpu"
        )
        self.backwards = ctypes.c_bool.in_dll(library, "backwards")
        self.recordable = ctypes.c_bool.in_dll(library, "recordable")
        self.kernels = cuda.Twins(Device(Driver(library, ordinal=-1), self._compile, launcher()))

    def _compile(self, source, defines, architecture):
        exports = "".join(
            f"EXPORT({name})\n"
            for name in re.findall(r"__global__ void[^;{]*?(\w+)\([A-Z]", source.read_text())
        )
        text = f'#include "device.h"\n#include "{source}"\n{exports}'
        return self._build(
            "".join([source.stem, *defines]), text, *defines, self._driver_path
        ).encode()

    def _build(self, name, text, *flags):
        built = self._folder / f"{name}.so"
        if not built.exists():
            handle, unfinished = tempfile.mkstemp(
                dir=self._folder
            )  # parallel workers share the folder
            os.close(handle)
            # Fortified longjmp refuses to change stacks.
            command = [
                "g++",
                "-std=c++17",
                "-O1",
                "-ffp-contract=off",
                "-U_FORTIFY_SOURCE",
                "-shared",
                "-fPIC",
            ]
            command += [f"-I{EMULATOR}", "-xc++", "-", "-xnone", *flags, "-ldl", "-o", unfinished]
            subprocess.run(command, input=text, text=True, check=True)
            os.replace(unfinished, built)
        return str(built)


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++") or launcher() is None:
        pytest.skip("the emulated GPU needs Linux and g++")
    folder = tmp_path_factory.getbasetemp()
    return Emulator(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder)


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    """Native kernels, with JAX on the device that runs them."""
    if request.param == "gpu":
        if jax.default_backend() != "gpu":
            pytest.skip("JAX has no GPU")
        yield kernel_choice.choose("native")
        return
    if not native.load():
        pytest.skip("installed without a compiler")
    with jax.default_device("cpu"):
        yield native if request.param == "cpu" else request.getfixturevalue("emulator").kernels


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Linking trees is slow to compile, so by default the emulated GPU walks them on one size of table."""
    for item in items:
        if getattr(item, "originalname", "") in ("test_find_leaves", "test_sum_trees"):
            case = item.callspec.params
            if case["kernels"] == "emulated" and case["n"] != 2_500:
                item.add_marker(pytest.mark.thorough)
