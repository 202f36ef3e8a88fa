"""Array sizes that repeat, so that data of about the same size share compiled code."""

import numpy as np
from numpy.typing import DTypeLike


class Sizes:
    """Rounds sizes up, to one already given out wherever that wastes under a quarter.

    Fixed buckets would part two folds that straddle an edge. No result depends on the padding.
    """

    def __init__(self, multiple: int, least: int) -> None:
        self._multiple, self._least = multiple, least
        self._given: list[int] = []

    def at_least(self, size: int) -> int:
        size = max(size, self._least)
        near = [given for given in self._given if size <= given <= 1.25 * size + 2 * self._multiple]
        if near:
            return min(near)
        # Room for a slightly larger fold; less of it where padding costs more than compiling.
        room = min(size // 8, 2**14 + size // 64)
        padded = -(-(size + room) // self._multiple) * self._multiple
        self._given.append(padded)
        return padded


padded_rows = Sizes(64, least=800)


def next_power(size: int, base: int = 2) -> int:
    power = 1
    while power < size:
        power *= base
    return power


def pad_to(array: np.ndarray, size: int, fill: float | None = 0) -> np.ndarray:
    """Lengthen the first axis with `fill`, or with copies of the first entry if that is None."""
    if len(array) == size:
        return array
    padded = np.empty((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    padded[len(array) :] = array[0] if fill is None else fill
    return padded


def shareable_zeros(shape: tuple[int, int], dtype: DTypeLike) -> np.ndarray:
    """Zeros aligned to 64 bytes, which JAX on a CPU takes over without a copy."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    first = -memory.ctypes.data % 64
    return memory[first : first + size].view(dtype).reshape(shape)
