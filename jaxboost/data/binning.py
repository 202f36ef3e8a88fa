"""Chooses bin edges. A value is in bin 1 + the number of edges below it; bin 0 is for missing."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from jaxboost.data.counting import Counts, column_blocks, count_values
from jaxboost.data.partition import sample_rows
from jaxboost.data.schema import Schema
from jaxboost.data.sparse import Matrix

MIN_SAMPLE_ROWS = 2**17
NEAR_TIE = 2.0**-32

Result = TypeVar("Result")


class Edges:
    """Sorted edges for each feature, all below +∞."""

    def __init__(self, edges: Sequence[np.ndarray], merged: Sequence[np.ndarray] = ()) -> None:
        self.by_feature = list(edges)
        self.offsets = np.cumsum([0, *map(len, edges)], dtype=np.int32)
        self._upper = np.concatenate([*edges, [np.inf]], dtype=np.float64)
        self.values = self._upper[:-1]
        self.n_bins = 1 + np.diff(self.offsets)
        self.dtype = np.min_scalar_type(self.n_bins.max())
        self._merged = np.concatenate([*merged, [False]])

    def thresholds(self, feature: np.ndarray, bin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The largest value of each of these bins, and whether float32 merges it with the next."""
        index = self.offsets[feature] + bin - 1
        index = np.where((bin > 0) & (index < self.offsets[feature + 1]), index, -1)
        return self._upper[index], self._merged[index]


class BlockEdges(NamedTuple):
    """The edges of some columns, end to end."""

    columns: np.ndarray
    exact: np.ndarray  # [columns]: whether each value that was counted has a bin of its own
    start: np.ndarray  # [columns + 1]
    edges: np.ndarray
    merged: np.ndarray  # see `Edges.thresholds`


ColumnEdges: TypeAlias = Callable[[np.ndarray], list[BlockEdges]]  # those of the given columns


def sample_size(max_bins: int) -> int:
    return max(MIN_SAMPLE_ROWS, 32 * max_bins)


def edges_from_sample(
    schema: Schema, from_sample: ColumnEdges, from_all_rows: ColumnEdges | None
) -> Edges:
    """A feature with few values is split exactly, and any other into bins of about equal counts."""
    few_values = ~schema.categorical
    blocks = from_sample(np.flatnonzero(few_values))
    if from_all_rows is not None:  # the sample may have missed a rare value
        for block in blocks:
            few_values[block.columns] = block.exact
        blocks += from_all_rows(np.flatnonzero(few_values))

    edges, merged = [np.zeros(0)] * len(few_values), [np.zeros(0, bool)] * len(few_values)
    for j in np.flatnonzero(schema.categorical).tolist():
        edges[j] = level_edges(schema.levels[j])
        merged[j] = np.zeros(len(edges[j]), bool)
    for block in blocks:
        bounds = itertools.pairwise(block.start.tolist())
        for j, (first, end) in zip(block.columns.tolist(), bounds, strict=True):
            edges[j], merged[j] = block.edges[first:end], block.merged[first:end]
    return Edges(edges, merged)


def edges_from_counts(counts: Counts, max_bins: int) -> BlockEdges:
    values, last = counts.values, counts.start[1:] - 1
    tied = _near_ties(counts)
    if tied is None:
        ends, exact = _even_bins(counts, max_bins)
    else:
        run_ends = np.flatnonzero(~tied)
        frequency = np.diff(np.cumsum(counts.frequency)[run_ends], prepend=0)
        runs = Counts(counts.columns, run_ends.searchsorted(counts.start), run_ends, frequency)
        ends, exact = _even_bins(runs, max_bins)
        ends = run_ends[ends]

    # Every bin but a column's last has an edge above it.
    last_bins = ends.searchsorted(last)
    has_edge = np.ones(len(ends), bool)
    has_edge[last_bins] = False
    below = ends[has_edge]
    edges = between(values[below].astype(float), values[below + 1].astype(float))
    start = np.append(0, last_bins - np.arange(len(last)))
    merged = _merged_in_float32(values, ends, has_edge, edges)
    return BlockEdges(counts.columns, exact, start, edges, merged)


def level_edges(levels: Sequence[str]) -> np.ndarray:
    """Edges that put code c in bin c + 1."""
    return np.arange(len(levels) - 1.0)


def map_blocks(work: Callable[[np.ndarray], Result], blocks: Iterable[np.ndarray]) -> list[Result]:
    """In threads if there are several blocks, since NumPy releases the GIL."""
    blocks = list(blocks)
    if len(blocks) < 2:
        return list(map(work, blocks))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(work, blocks))


def edges_of_columns(matrix: Matrix, columns: np.ndarray, max_bins: int) -> list[BlockEdges]:
    return map_blocks(
        lambda block: edges_from_counts(count_values(matrix, block), max_bins),
        column_blocks(matrix, columns),
    )


def find_edges(
    matrix: Any,
    schema: Schema,
    max_bins: int,
    find: Callable[..., list[BlockEdges]] = edges_of_columns,
) -> Edges:
    """Edges for a whole table. A table on a GPU comes with its own way to `find` them."""
    n = len(matrix)
    sample = matrix[sample_rows(0, n, n, sample_size(max_bins))]
    from_sample = functools.partial(find, sample, max_bins=max_bins)
    from_all_rows = functools.partial(find, matrix, max_bins=max_bins)
    return edges_from_sample(schema, from_sample, from_all_rows if len(sample) < n else None)


def _near_ties(counts: Counts) -> np.ndarray | None:
    """Whether each value must share its bin with the next, or None if none must.

    Values that differ only by float64 rounding, as sin(30°) and sin(150°) do, stay in one bin. Such
    a run is narrow beside both its own size and the column's range, and is not all whole numbers.
    """
    values, first = counts.values, counts.start[:-1]
    if values.dtype != np.float64:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        gap = np.diff(values)
        gap[first[1:] - 1] = np.inf
        if not np.any(gap < NEAR_TIE * abs(values[1:])):
            return None
        finite = np.where(np.isfinite(values), values, np.nan)
        extent = np.fmax.reduceat(finite, first) - np.fmin.reduceat(finite, first)
        tolerance = NEAR_TIE * np.minimum(abs(values), counts.spread(extent))[1:]
        whole = values == np.floor(values)
        tied = (gap < tolerance) & ~(whole[:-1] & whole[1:])

        run = np.cumsum(~tied)  # for each gap, the run of tied values in which it ends
        lowest = np.flatnonzero(np.append(True, ~tied))
        highest = np.append(lowest[1:], len(values)) - 1
        tied &= (values[highest] - values[lowest])[run] < tolerance
    return np.append(tied, False)


def _even_bins(counts: Counts, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The index of each bin's last value, and for each column whether its values all get a bin.

    In other columns the bins have about equal counts, and a value too common for one bin uses up
    only one.
    """
    exact = np.diff(counts.start) <= n_bins
    if exact.all():
        return np.arange(len(counts.values)), exact

    # The `shared` rows of values that are not too common fill the bins that are `free`. Counts are
    # multiplied by `free`, so that a full bin holds `shared`, and all stays in whole numbers.
    shared = total = counts.sums(counts.frequency)
    free = np.full(len(total), n_bins)
    repeated = np.flatnonzero(counts.frequency > 1)  # no other value can be too common
    column, frequency = counts.start.searchsorted(repeated, "right") - 1, counts.frequency[repeated]
    while True:
        common = frequency * free[column] > shared[column]
        n_common = np.bincount(column[common], minlength=len(free))
        if np.all(exact | (n_common == n_bins - free)):
            break
        shared = total - np.bincount(column, frequency * common, len(free)).astype(np.int64)
        free = np.where(exact, n_bins, n_bins - n_common)

    # A value goes to the bin in which its middle lies.
    scaled = counts.frequency * counts.spread(free)
    scaled[repeated[common]] = shared[column[common]]
    through = np.cumulative_sum(scaled, include_initial=True)
    twice_middle = through[:-1] + through[1:]
    first, last = counts.start[:-1], counts.start[1:] - 1
    bounds = through[first[~exact], None] + shared[~exact, None] * np.arange(1, n_bins)
    ends = twice_middle.searchsorted(2 * bounds) - 1
    is_end = counts.spread(exact)
    is_end[ends[ends >= first[~exact, None]]] = True
    is_end[last] = True
    return np.flatnonzero(is_end), exact


def between(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Midpoints, or the lower value where rounding or an infinity leaves no point between."""
    with np.errstate(invalid="ignore"):
        middle = below / 2 + above / 2
    return np.where((below <= middle) & (middle < above), middle, below)


def _merged_in_float32(
    values: np.ndarray, ends: np.ndarray, has_edge: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    """Whether float32 takes a value across each edge, and is coarse beside one of its two bins."""
    if values.dtype == np.float32:
        return np.zeros(len(edges), bool)
    with np.errstate(over="ignore", invalid="ignore"):
        below, above = (values[ends[has_edge] + i].astype(np.float32) for i in (0, 1))
        spans = values[ends] - values[np.append(0, ends + 1)[:-1]]
        narrower = np.minimum(spans[:-1], spans[1:])[has_edge[:-1]]
        is_fine = narrower > 512 * abs(np.spacing(edges.astype(np.float32)))
        return ((below > edges) | (above <= edges)) & ~is_fine
