"""Binning and prediction on NumPy arrays, with no JAX.

These call the native library through ctypes, which releases the GIL. Their threads last for one
call, so they are safe after `fork`. Without the library they run in NumPy, and give the same bits.
"""

import ctypes
import functools
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jaxboost.kernels.library import load_library

_BLOCK_ROWS = 512  # the kernels work on whole blocks
_TASK_STEPS = 2**22  # about a millisecond of work; a step is one row through one tree
_STEPS_PER_VALUE = 4  # for binning


def bin_dtype(edges: Sequence[np.ndarray]) -> np.dtype:
    """The smallest unsigned type that holds every bin."""
    n_edges = max((np.count_nonzero(column < np.inf) for column in edges), default=0)
    return np.min_scalar_type(1 + n_edges)


def rounded_down(thresholds: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """Thresholds that every number of that precision compares with as it does with these."""
    with np.errstate(over="ignore"):
        nearest: np.ndarray = thresholds.astype(dtype)
        return np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)


def digitize(
    matrix: np.ndarray,
    edges: Sequence[np.ndarray],
    by_column: np.ndarray,
    by_row: np.ndarray | None = None,
) -> None:
    """Writes each value's bin: 0 for NaN, and otherwise 1 + the number of edges strictly below it.

    The outputs may be larger than the matrix on either axis; the rest is left as it is.

    Args:
        matrix: real numbers [rows, features], in any layout.
        edges: each feature's sorted edges.
        by_column: C-contiguous uint8, uint16 or uint32 [features, rows]; see `bin_dtype`.
        by_row: C-contiguous [rows, features] of the same type, if the bins are wanted by row too.
    """
    n_rows, n_features = matrix.shape
    if len(edges) != n_features:
        raise ValueError(f"Expected edges for {n_features} features; got {len(edges)}.")
    if by_column.dtype not in ("u1", "u2", "u4") or by_column.dtype < bin_dtype(edges):
        raise ValueError(f"These bins need {bin_dtype(edges)} or wider; got {by_column.dtype}.")
    _check_bins("by_column", by_column, (n_features, n_rows), by_column.dtype)
    if by_row is not None:
        _check_bins("by_row", by_row, (n_rows, n_features), by_column.dtype)
    values, offsets = _end_to_end(edges)
    values = rounded_down(values, _float_type(matrix))
    library = _library()

    def bin_rows(rows: slice) -> None:
        x = _as_floats(matrix[rows])
        if library is None:
            for j, column in enumerate(x.T):
                below = values[offsets[j] : offsets[j + 1]].searchsorted(column)
                by_column[j, rows] = np.where(np.isnan(column), 0, below + 1)
            if by_row is not None:
                by_row[rows, :n_features] = by_column[:n_features, rows].T
            return
        columns_out = by_column[:, rows].ctypes.data, by_column.shape[1]
        rows_out = (None, 0) if by_row is None else (by_row[rows].ctypes.data, by_row.shape[1])
        library.jaxboost_host_digitize(
            *(x.ctypes.data, x.itemsize, *x.strides, *x.shape),
            *(values.ctypes.data, offsets.ctypes.data),
            *(by_column.itemsize, *columns_out, *rows_out),
        )

    _for_row_ranges(bin_rows, n_rows, _STEPS_PER_VALUE * n_features)


class BinnedTrees(NamedTuple):
    """Trees whose splits test bins. The native code checks no index in these.

    Tree t has the splits from offsets[t] to offsets[t + 1], and its leaves start at offsets[t] + t.
    """

    columns: np.ndarray  # [features]: where each feature lies in a matrix
    edges: Sequence[np.ndarray]  # for each feature
    feature: np.ndarray  # [splits]
    threshold: np.ndarray  # [splits]: bins 1…threshold go left; −1 for a categorical split
    missing_left: np.ndarray  # [splits]
    subset: np.ndarray  # [splits, words]: if categorical, bit b is set where bin b goes left
    parent: np.ndarray  # [splits]: the leaf whose rows that go right become leaf s + 1
    offsets: np.ndarray  # [trees + 1]
    output: np.ndarray  # [trees]: the first output that the tree adds to
    value: np.ndarray  # [leaves, width]
    n_outputs: int


class NumpyForest:
    """Evaluates trees in NumPy. This defines what `NativeForest` computes."""

    def __init__(self, trees: BinnedTrees) -> None:
        self.trees = trees
        self._min_columns = int(trees.columns.max(initial=-1)) + 1
        self._steps_per_row = len(trees.output) + _STEPS_PER_VALUE * len(trees.columns)

    def bins(self, matrix: np.ndarray) -> np.ndarray:
        """The bins [features, rows] that `leaves` takes."""
        columns, edges = self.trees.columns, self.trees.edges
        by_column = np.empty((len(columns), len(matrix)), bin_dtype(edges))
        digitize(matrix[:, columns], edges, by_column)
        return by_column

    def leaves(self, tree: int, by_column: np.ndarray) -> np.ndarray:
        """Each row's leaf in one tree."""
        trees = self.trees
        rows_of_leaf = [np.arange(by_column.shape[1])]
        leaves = np.zeros(by_column.shape[1], np.int32)
        for split in range(trees.offsets[tree], trees.offsets[tree + 1]):
            rows = rows_of_leaf[trees.parent[split]]
            if len(rows):
                right = self._goes_right(split, by_column[trees.feature[split], rows])
                rows_of_leaf[trees.parent[split]] = rows[~right]
                rows = rows[right]
                leaves[rows] = len(rows_of_leaf)
            rows_of_leaf.append(rows)
        return leaves

    def add_tree(
        self, tree: int, coefficient: float, leaves: np.ndarray, scores: np.ndarray
    ) -> None:
        """Adds coefficient · tree to scores [rows, outputs], given each row's leaf."""
        value, offsets, first = self.trees.value, self.trees.offsets, self.trees.output[tree]
        scaled = coefficient * value[offsets[tree] + tree : offsets[tree + 1] + tree + 1]
        scores[:, first : first + value.shape[1]] += scaled[leaves]

    def sums(self, matrix: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Σ coefficient · tree, added in the trees' order, as [rows, outputs]."""
        by_column = self.bins(matrix)
        scores = np.zeros((len(matrix), self.trees.n_outputs))
        for tree in np.flatnonzero(coefficients).tolist():
            self.add_tree(tree, coefficients[tree], self.leaves(tree, by_column), scores)
        return scores

    def _goes_right(self, split: int, bins: np.ndarray) -> np.ndarray:
        trees = self.trees
        if trees.threshold[split] < 0:
            return (trees.subset[split, bins // 32] >> bins % 32) & 1 == 0
        return np.where(bins == 0, ~trees.missing_left[split], bins > trees.threshold[split])


class NativeForest(NumpyForest):
    """Evaluates trees in C++; see cpu/prediction.cc."""

    def __init__(self, trees: BinnedTrees, library: ctypes.CDLL) -> None:
        super().__init__(trees)
        self._library = library
        self._bin_dtype = bin_dtype(trees.edges)
        edges, edge_offsets = _end_to_end(trees.edges)
        # The fields of `Arrays` in cpu/prediction.cc, in order. It points into these copies.
        sizes = [len(trees.columns), len(trees.output), trees.n_outputs, trees.value.shape[1]]
        sizes += [trees.subset.shape[1], self._bin_dtype.itemsize]
        self._arrays: list[np.ndarray] = [
            np.array(array, dtype, order="C")
            for array, dtype in [
                (trees.columns, np.int32),
                (edge_offsets, np.int32),
                (rounded_down(edges, np.float32), np.float32),
                (edges, np.float64),
                (trees.feature, np.int32),
                (trees.threshold, np.int32),
                (trees.missing_left, np.bool_),
                (trees.subset, np.uint32),
                (trees.parent, np.int32),
                (trees.offsets, np.int32),
                (trees.output, np.int32),
                (trees.value, np.float64),
            ]
        ]
        addresses = [array.ctypes.data for array in self._arrays]
        fields = struct.pack(f"{len(sizes)}q{len(addresses)}P", *sizes, *addresses)
        self._handle = library.jaxboost_forest_new(fields)
        if not self._handle:
            raise MemoryError("There is no memory to prepare the model for prediction.")
        # Not at exit, when a daemon thread may still be predicting.
        weakref.finalize(self, library.jaxboost_forest_delete, self._handle).atexit = False

    def leaves(self, tree: int, by_column: np.ndarray) -> np.ndarray:
        n_rows = by_column.shape[1]
        _check_bins("by_column", by_column, (len(self.trees.columns), n_rows), self._bin_dtype)
        leaves = np.empty(n_rows, np.int32)
        self._library.jaxboost_forest_leaves(
            self._handle, tree, by_column.ctypes.data, n_rows, leaves.ctypes.data
        )
        return leaves

    def sums(self, matrix: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        n_rows, n_columns = matrix.shape
        if n_columns < self._min_columns or coefficients.shape != self.trees.output.shape:
            raise ValueError("The matrix or the coefficients do not fit these trees.")
        coefficients = np.ascontiguousarray(coefficients, np.float64)
        scores = np.empty((n_rows, self.trees.n_outputs))

        def sum_rows(rows: slice) -> None:
            x = _as_floats(matrix[rows])
            rows_in = _address(x), x.itemsize, *x.strides, len(x)
            if not self._library.jaxboost_forest_sum(
                self._handle, *rows_in, _address(coefficients), _address(scores[rows])
            ):
                raise MemoryError("There is no memory to predict with.")

        _for_row_ranges(sum_rows, n_rows, self._steps_per_row)
        return scores


def prepare_forest(trees: BinnedTrees) -> NumpyForest:
    """The fastest evaluator that this install has."""
    library = _library()
    return NumpyForest(trees) if library is None else NativeForest(trees, library)


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The native library, with the types of its plain entry points declared."""
    library = load_library()
    if library is None:
        return None
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    rows = [pointer, size, size, size, size]  # data, bytes per value, two strides, rows
    signatures = {
        "host_digitize": (None, [*rows, size, pointer, pointer, size, *[pointer, size] * 2]),
        "forest_new": (pointer, [pointer]),
        "forest_delete": (None, [pointer]),
        "forest_sum": (ctypes.c_bool, [pointer, *rows, pointer, pointer]),
        "forest_leaves": (None, [pointer, size, pointer, size, pointer]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, f"jaxboost_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _for_row_ranges(task: Callable[[slice], None], n_rows: int, steps_per_row: int) -> None:
    """Runs `task` on ranges that cover the rows, in threads if there is more than one."""
    length = _BLOCK_ROWS * (1 + _TASK_STEPS // (_BLOCK_ROWS * (1 + steps_per_row)))
    if n_rows <= length:
        task(slice(0, n_rows))
        return
    ranges = [slice(first, min(first + length, n_rows)) for first in range(0, n_rows, length)]
    with ThreadPoolExecutor(_usable_cores()) as pool:
        list(pool.map(task, ranges))


def _address(array: np.ndarray) -> int:
    """`array.ctypes.data`, whose microsecond matters in predicting one row."""
    if array.size and array.flags.carray:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _float_type(matrix: np.ndarray) -> type:
    return np.float32 if matrix.dtype == np.float32 else np.float64


def _as_floats(matrix: np.ndarray) -> np.ndarray:
    return matrix.astype(_float_type(matrix), copy=False)


def _end_to_end(edges: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """All the edges in one array, and where each feature's start."""
    offsets = np.cumsum([0, *map(len, edges)], dtype=np.int32)
    return np.concatenate([np.zeros(0), *edges], dtype=np.float64), offsets


def _check_bins(name: str, array: np.ndarray, shape: tuple[int, int], dtype: np.dtype) -> None:
    large_enough = array.ndim == 2 and array.shape[0] >= shape[0] and array.shape[1] >= shape[1]
    if not (large_enough and array.dtype == dtype and array.flags.carray):
        raise ValueError(
            f"{name} must be a writable, C-contiguous array of {dtype} with shape at least "
            f"{shape}; got {array.dtype} {array.shape}."
        )
