"""Counts columns' distinct values, many columns at a time."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from jaxboost.data.sparse import BLOCK_VALUES, Matrix, SparseTable, float_type


class Counts(NamedTuple):
    """Some columns' distinct values, end to end. It leaves out NaN, and columns of only NaN."""

    columns: np.ndarray
    start: np.ndarray  # [columns + 1]: where each column's values lie
    values: np.ndarray  # rising within each column
    frequency: np.ndarray

    @classmethod
    def of(
        cls, columns: np.ndarray, sizes: np.ndarray, values: np.ndarray, frequency: np.ndarray
    ) -> Self:
        """From the number of values in each column, which may be 0."""
        start = np.cumulative_sum(sizes[sizes > 0], include_initial=True)
        return cls(columns[sizes > 0], start, values, frequency)

    def spread(self, by_column: np.ndarray) -> np.ndarray:
        """One number for each column, repeated for each of its values."""
        return np.repeat(by_column, np.diff(self.start))

    def sums(self, by_value: np.ndarray) -> np.ndarray:
        """Each column's sum."""
        return np.add.reduceat(by_value, self.start[:-1], dtype=np.int64)


def column_blocks(matrix: Matrix, columns: np.ndarray) -> Iterable[np.ndarray]:
    """The columns in groups of a good size to count together."""
    if isinstance(matrix, SparseTable):
        return matrix.column_blocks(columns)
    size = max(1, BLOCK_VALUES // len(matrix))
    return (columns[first : first + size] for first in range(0, len(columns), size))


def count_values(matrix: Matrix, columns: np.ndarray) -> Counts:
    if not isinstance(matrix, SparseTable):
        values: np.ndarray = np.ascontiguousarray(matrix.T[columns], float_type(matrix.dtype))
        return _count_rows(columns, values)
    values, _, sizes = matrix.entries(columns)
    absent = len(matrix) - sizes
    full = np.flatnonzero(absent == 0)
    values[full, sizes[full]] = np.nan
    counts = _count_rows(columns, values)
    # The one 0 after a column's entries stands for all that are absent.
    has_values = ~np.isnan(values[:, 0])
    zeros = np.flatnonzero(counts.values == 0)
    column = np.searchsorted(counts.start, zeros, "right") - 1
    counts.frequency[zeros] += np.maximum(absent[has_values] - 1, 0)[column]
    return counts


def merge_counts(column: np.ndarray, values: np.ndarray, frequency: np.ndarray) -> Counts:
    """From a list of values in any order, which may name one several times."""
    order = np.lexsort((values, column))
    column, values = column[order], values[order]
    is_new = np.ones(len(values), bool)
    is_new[1:] = (column[1:] != column[:-1]) | (values[1:] != values[:-1])
    first = np.flatnonzero(is_new)
    columns, sizes = np.unique(column[first], return_counts=True)
    return Counts.of(columns, sizes, values[first], np.add.reduceat(frequency[order], first))


def _count_rows(columns: np.ndarray, values: np.ndarray) -> Counts:
    """Counts each row of an array, which it sorts in place."""
    values.sort(axis=1)
    is_new = np.ones(values.shape, bool)
    np.not_equal(values[:, 1:], values[:, :-1], out=is_new[:, 1:])
    first = np.flatnonzero(is_new)
    distinct, frequency = values.ravel()[first], np.diff(first, append=values.size)
    if np.isnan(values[:, -1]).any():
        present = ~np.isnan(distinct)
        first, distinct, frequency = first[present], distinct[present], frequency[present]
    sizes = np.diff(np.searchsorted(first, values.shape[1] * np.arange(len(values) + 1)))
    return Counts.of(columns, sizes, distinct, frequency)
