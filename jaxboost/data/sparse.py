"""A SciPy sparse matrix as a table. An absent entry is 0, and a stored NaN is missing."""

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np

if TYPE_CHECKING:  # importing SciPy would slow the start of every program that only predicts
    from scipy.sparse import csc_array, csr_array, sparray

BLOCK_VALUES = 2**17  # that are worked on together, and so stay in a cache


def is_sparse(X: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(X)


class SparseTable:
    """Holds a CSR or CSC array with sorted indices and no duplicates, and never changes it."""

    def __init__(self, matrix: "csr_array | csc_array") -> None:
        self.matrix = matrix
        self.shape: tuple[int, int] = matrix.shape

    @classmethod
    def of(cls, X: "sparray") -> Self:
        """From any of SciPy's formats. It shares X's memory if that needs no tidying."""
        from scipy import sparse

        if X.ndim != 2:
            raise ValueError(
                f"X must be 2-D; got a sparse array of shape {X.shape}. For one row use "
                "X.reshape(1, -1)."
            )
        if X.dtype.kind not in "biuf":
            raise TypeError(f"A sparse X must hold real numbers; got {X.dtype}.")
        matrix = sparse.csc_array(X) if X.format == "csc" else sparse.csr_array(X)
        try:
            matrix.check_format()
        except ValueError as error:
            raise ValueError(f"X is not a valid sparse matrix ({error}). Build it anew.") from error
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return cls(matrix)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        if isinstance(rows, slice) and rows == slice(None):
            return self
        return self.of(self.matrix[rows])

    def copy(self) -> Self:
        return type(self)(self.matrix.copy())

    @functools.cached_property
    def by_column(self) -> "csc_array":
        return self.matrix.tocsc()

    def dense_columns(self, columns: np.ndarray | list[int]) -> np.ndarray:
        return self.by_column[:, columns].toarray()

    def with_columns(self, replacements: Mapping[int, np.ndarray]) -> Self:
        """The table with other values in these columns."""
        from scipy import sparse

        new = [sparse.csc_array(column[:, None]) for column in replacements.values()]
        source = np.arange(self.shape[1])
        source[list(replacements)] = self.shape[1] + np.arange(len(new))
        return self.of(sparse.hstack([self.by_column, *new], format="csc")[:, source])

    def column_blocks(self, columns: np.ndarray) -> Iterator[np.ndarray]:
        """These columns, in groups that have about as many entries in each column."""
        sizes = np.diff(self.by_column.indptr)[columns] + 1
        order = np.argsort(-sizes, kind="stable")
        first = 0
        while first < len(order):
            end = first + max(1, BLOCK_VALUES // int(sizes[order[first]]))
            yield columns[order[first:end]]
            first = end

    def entries(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Some columns' stored values, their rows, and how many each column has.

        The values are floats [columns, most entries + 1]: a column's own, then one 0, then NaN.
        The rows are those of the stored values, end to end.
        """
        part = self.by_column[:, columns]
        sizes = np.diff(part.indptr)
        values = np.full((len(columns), sizes.max() + 1), np.nan, float_type(part.dtype))
        values[np.arange(values.shape[1]) < sizes[:, None]] = part.data
        values[np.arange(len(columns)), sizes] = 0
        return values, part.indices, sizes


Matrix: TypeAlias = np.ndarray | SparseTable
"""Numbers [rows, features], as a schema encodes them."""


def float_type(dtype: np.dtype) -> type:
    """The precision in which features of this type are compared."""
    return np.float32 if dtype == np.float32 else np.float64
