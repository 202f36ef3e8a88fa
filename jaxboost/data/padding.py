"""Array sizes in a few fixed steps, so that data of about the same size share compiled code."""

import numpy as np
from numpy.typing import DTypeLike

MIN_LENGTH = 1024


def padded_length(size: int) -> int:
    """The next of 4 steps in each doubling. Long arrays, whose padding costs more, have more."""
    size = max(size, MIN_LENGTH)
    steps = 4 if size <= 2**14 else 16 if size <= 2**18 else 64
    step = next_power(size) // (2 * steps)
    return -(-size // step) * step


def next_power(size: int, base: int = 2) -> int:
    power = 1
    while power < size:
        power *= base
    return power


def shareable_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array aligned to 64 bytes, which JAX on a CPU takes over without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    first = -memory.ctypes.data % 64
    return memory[first : first + size].view(dtype).reshape(shape)
