"""Launches CUDA kernels from JAX, compiling each for its arrays' types when it is first traced."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.typing import DTypeLike

SOURCES = Path(__file__).parent
TARGET = "jaxboost_launch"
THREADS = 256
WARP = 32
RESIDENT_THREADS = 1024  # that a multiprocessor has registers for, at the 64 that a kernel may use

C_TYPES = {
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}

Compiler = Callable[[Path, Sequence[str], int], bytes]
"""(source, -D flags, architecture) → code for the driver to load."""


class Limits(NamedTuple):
    architecture: int  # 90 is compute capability 9.0
    multiprocessors: int
    multiprocessor_threads: int
    block_threads: int
    shared_bytes: int  # of a block whose kernel has asked for more than the default


class Driver(Protocol):
    """GPUs of one model: `driver.CudaDriver`, or the tests' emulator. Handles are addresses."""

    ordinals: tuple[int, ...]
    limits: Limits
    launch_kernel: int  # the address of cuLaunchKernel

    def load_library(self, code: bytes) -> int: ...

    def find_kernel(self, library: int, name: str) -> int: ...

    def allow_shared_bytes(self, kernel: int, shared_bytes: int, ordinal: int) -> None: ...


class Grid(NamedTuple):
    x: int
    y: int = 1
    z: int = 1
    threads: int = THREADS
    shared_bytes: int = 0


@functools.cache
def load_launcher() -> ctypes.CDLL | None:
    """launcher.cc, if this install has it, with its handler known to XLA."""
    spec = importlib.util.find_spec("jaxboost.kernels._launcher")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    library.jaxboost_add_kernel.argtypes = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.jaxboost_launch), platform="CUDA")
    return library


class Device:
    """A model of GPU: its limits, and the kernels loaded on each of the process's GPUs of it."""

    def __init__(self, driver: Driver, compiler: Compiler, launcher: ctypes.CDLL) -> None:
        self.limits = driver.limits
        self._driver, self._compiler, self._launcher = driver, compiler, launcher
        self._libraries: dict[tuple[str, ...], int] = {}
        self._loaded: set[str] = set()

    def resident_blocks(self, threads: int = THREADS, shared_bytes: int = 0) -> int:
        """About how many such blocks run at once."""
        by_threads = min(RESIDENT_THREADS, self.limits.multiprocessor_threads) // threads
        by_memory = self.limits.shared_bytes // max(shared_bytes, 1)
        return self.limits.multiprocessors * min(by_threads, by_memory)

    def blocks_over(self, items: int) -> int:
        """Enough for a thread to each item, or as many as run at once."""
        return max(1, min(ceil_div(items, THREADS), self.resident_blocks()))

    def launch(
        self,
        kernel: str,
        grid: Grid,
        reads: Sequence[Array],
        writes: Sequence[Array | Shape],
        bins: DTypeLike = np.uint8,
        values: DTypeLike = np.float64,
        **constants: int,
    ) -> Sequence[Array]:
        """Runs "file.function" on `reads` and `writes`, and returns `writes`.

        An array among `writes` is updated in place, and a shape is new memory with unspecified
        contents. `bins` and `values` are the types that the source calls `Bin` and `Value`, and
        the source is compiled with the `constants` defined.
        """
        name = self._load(kernel, defines(bins, values, **constants), grid.shared_bytes > 0)
        updated = {i: array for i, array in enumerate(writes) if not isinstance(array, Shape)}
        call = jax.ffi.ffi_call(
            TARGET,
            [Shape(array.shape, array.dtype) for array in writes],
            input_output_aliases=dict(enumerate(updated, len(reads))),
        )
        numbers = {key: np.int32(number) for key, number in grid._asdict().items()}
        return call(*reads, *updated.values(), name=name, reads=np.int32(len(reads)), **numbers)

    def _load(self, kernel: str, flags: Sequence[str], uses_shared: bool) -> str:
        """Makes a kernel known to the launcher, and returns the name that it has there."""
        driver = self._driver
        name = f"{kernel} with {' '.join(flags)} on GPUs {list(driver.ordinals)}"
        if name in self._loaded:
            return name
        file, function = kernel.split(".")
        key = file, *flags
        if key not in self._libraries:
            source = SOURCES / f"{file}.cu"
            code = self._compiler(source, flags, self.limits.architecture)
            self._libraries[key] = driver.load_library(code)
        handle = driver.find_kernel(self._libraries[key], function)
        if uses_shared:
            for ordinal in driver.ordinals:  # each GPU of a mesh has its own limit
                driver.allow_shared_bytes(handle, self.limits.shared_bytes, ordinal)
        self._launcher.jaxboost_add_kernel(name.encode(), driver.launch_kernel, handle)
        self._loaded.add(name)
        return name


def defines(bins: DTypeLike, values: DTypeLike, **constants: int) -> list[str]:
    types = {"Bin": C_TYPES[np.dtype(bins).name], "Value": C_TYPES[np.dtype(values).name]}
    return [f"-D{name}={value}" for name, value in (types | constants).items()]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
