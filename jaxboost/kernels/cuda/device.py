"""Launches CUDA kernels from JAX, compiling each for its arrays' types when it is first traced."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.typing import DTypeLike

from jaxboost.kernels.cuda.driver import Attribute, Driver

SOURCES = Path(__file__).parent
TARGET = "jaxboost_launch"
THREADS = 256

_C_TYPES = {
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned", "float32": "float", "float64": "double",
}  # fmt: skip

Compiler = Callable[[Path, Sequence[str], int], bytes]
"""(source, -D flags, architecture) → code for the driver to load."""


class Grid(NamedTuple):
    x: int
    y: int = 1
    z: int = 1
    threads: int = THREADS
    shared_bytes: int = 0


@functools.cache
def launcher() -> ctypes.CDLL | None:
    """launcher.cc, if this install has it, with its handler known to XLA."""
    spec = importlib.util.find_spec("jaxboost.kernels._launcher")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.jaxboost_launch), platform="CUDA")
    return library


class Device:
    """A GPU's limits, and the kernels loaded on it."""

    def __init__(self, driver: Driver, compiler: Compiler, launcher: ctypes.CDLL) -> None:
        self._driver, self._compiler, self._launcher = driver, compiler, launcher
        self._modules: dict[tuple[str, str, str], ctypes.c_void_p] = {}
        self._loaded: set[str] = set()
        self.architecture = (
            10 * driver[Attribute.COMPUTE_CAPABILITY_MAJOR]
            + driver[Attribute.COMPUTE_CAPABILITY_MINOR]
        )
        self.most_threads = driver[Attribute.MAX_THREADS_PER_BLOCK]
        self.most_shared_bytes = driver[Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN]

    def blocks(self, threads: int = THREADS, shared_bytes: int = 0) -> int:
        """About how many such blocks run at once."""
        by_threads = self._driver[Attribute.MAX_THREADS_PER_MULTIPROCESSOR] // threads
        by_memory = self.most_shared_bytes // max(shared_bytes, 1)
        return self._driver[Attribute.MULTIPROCESSOR_COUNT] * min(by_threads, by_memory)

    def over(self, items: int) -> Grid:
        """A thread for each item, or as many as run at once."""
        return Grid(max(1, min(-(-items // THREADS), self.blocks())))

    def launch(
        self,
        kernel: str,
        grid: Grid,
        reads: Sequence[Array],
        writes: Sequence[Array | Shape],
        bins: DTypeLike = np.uint8,
        values: DTypeLike = np.float64,
    ) -> Sequence[Array]:
        """Run "file.function" on `reads` and `writes`, and return `writes`.

        An array among `writes` is updated in place, and a shape is new memory with unspecified contents.
        """
        name = self._load(kernel, np.dtype(bins).name, np.dtype(values).name, grid.shared_bytes > 0)
        updated = {i: array for i, array in enumerate(writes) if not isinstance(array, Shape)}
        call = jax.ffi.ffi_call(
            TARGET,
            [Shape(array.shape, array.dtype) for array in writes],
            input_output_aliases=dict(enumerate(updated, len(reads))),
        )
        numbers = {key: np.int32(number) for key, number in grid._asdict().items()}
        return call(*reads, *updated.values(), name=name, reads=np.int32(len(reads)), **numbers)

    def _load(self, kernel: str, bins: str, values: str, uses_shared: bool) -> str:
        name = f"{kernel}<{bins}, {values}> on GPU {self._driver.ordinal}"
        if name not in self._loaded:
            file, function = kernel.split(".")
            if (key := (file, bins, values)) not in self._modules:
                code = self._compiler(
                    SOURCES / f"{file}.cu", defines(bins, values), self.architecture
                )
                self._modules[key] = self._driver.load(code)
            handle = self._driver.kernel(
                self._modules[key], function, self.most_shared_bytes * uses_shared
            )
            self._launcher.jaxboost_add_kernel(name.encode(), self._driver.launch_kernel, handle)
            self._loaded.add(name)
        return name


def defines(bins: str, values: str) -> list[str]:
    return [f"-DBin={_C_TYPES[bins]}", f"-DValue={_C_TYPES[values]}"]
