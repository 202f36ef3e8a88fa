"""Chooses bin edges. A value is in bin 1 + the number of edges below it; bin 0 is for missing."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from jaxboost.data.partition import sample_rows
from jaxboost.data.schema import Schema

MIN_SAMPLE_ROWS = 2**17
NEAR_TIE = 2.0**-32

Counts: TypeAlias = tuple[np.ndarray, np.ndarray]
"""A column's distinct values in rising order, without NaN, and how often each occurs."""


class Edges:
    """Sorted edges for each feature."""

    def __init__(self, edges: Sequence[np.ndarray], merged: Sequence[np.ndarray] = ()) -> None:
        self.by_feature = list(edges)
        self.offsets = np.cumsum([0, *map(len, edges)], dtype=np.int32)
        self.values = np.concatenate(edges, dtype=np.float64)
        self.n_bins = np.array([1 + np.sum(column < np.inf) for column in edges], np.int32)
        self.dtype = np.min_scalar_type(self.n_bins.max())
        self._upper = np.append(self.values, np.inf)
        self._merged = np.concatenate([*merged, [False]])

    def thresholds(self, feature: np.ndarray, bin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The largest value of each of these bins, and whether float32 merges it with the next."""
        index = self.offsets[feature] + bin - 1
        index = np.where((bin > 0) & (index < self.offsets[feature + 1]), index, -1)
        return self._upper[index], self._merged[index]


def find_edges(matrix: np.ndarray, schema: Schema, max_bins: int) -> Edges:
    """Edges for a whole table."""
    n = len(matrix)
    sample = matrix[sample_rows(0, n, n, sample_size(max_bins))]
    if len(sample) == n:
        return edges_from_sample(sample, schema, max_bins, None)
    return edges_from_sample(
        sample, schema, max_bins, lambda columns: count_values(matrix, columns)
    )


def sample_size(max_bins: int) -> int:
    return max(MIN_SAMPLE_ROWS, 32 * max_bins)


def edges_from_sample(
    sample: np.ndarray,
    schema: Schema,
    max_bins: int,
    count_in_all_rows: Callable[[list[int]], list[Counts]] | None,
) -> Edges:
    """A feature with few values is split exactly, and any other into bins of about equal counts."""
    numeric = np.flatnonzero(~schema.categorical).tolist()
    counts = dict(zip(numeric, count_values(sample, numeric), strict=True))
    if count_in_all_rows is not None:  # the sample may have missed a rare value
        few = [j for j in numeric if len(_possible_cuts(counts[j][0])) < max_bins]
        counts |= zip(few, count_in_all_rows(few), strict=True)

    def edges_of(j: int) -> tuple[np.ndarray, np.ndarray]:
        if j not in counts:
            edges = level_edges(schema.levels[j])
            return edges, np.zeros(len(edges), bool)
        values, frequency = counts[j]
        last = _possible_cuts(values)
        if len(last) >= max_bins:
            last = last[_even_cuts(np.add.reduceat(frequency, np.append(0, last + 1)), max_bins)]
        if not len(last):
            return np.zeros(0), np.zeros(0, bool)
        edges = _between(values[last].astype(float), values[last + 1].astype(float))
        return edges, _merged_in_float32(values, last, edges)

    return Edges(*zip(*map(edges_of, range(len(schema.kinds))), strict=True))


def count_values(matrix: np.ndarray, columns: list[int]) -> list[Counts]:
    def count(j: int) -> Counts:
        values, counts = np.unique(matrix[:, j], return_counts=True)
        return (values[:-1], counts[:-1]) if np.isnan(values[-1]) else (values, counts)

    if len(matrix) < 2**14:  # too little work for NumPy to release the GIL for long
        return list(map(count, columns))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(count, columns))


def level_edges(levels: Sequence[str]) -> np.ndarray:
    """Edges that put code c in bin c + 1."""
    return np.arange(len(levels) - 1.0)


def _possible_cuts(values: np.ndarray) -> np.ndarray:
    """The indices after which sorted, distinct values may be cut.

    Values that differ only by float64 rounding, as sin(30°) and sin(150°) do, stay in one bin. Such
    a run is narrow beside both its own size and the column's range, and is not all whole numbers.
    """
    finite = values[np.isfinite(values)]
    if values.dtype != np.float64 or len(finite) < 2:
        return np.arange(len(values) - 1)
    with np.errstate(over="ignore", invalid="ignore"):
        tolerance = NEAR_TIE * np.minimum(abs(values[1:]), finite[-1] - finite[0])
        tied = np.diff(values) < tolerance
    whole = values == np.floor(values)
    tied &= ~(whole[:-1] & whole[1:])
    if tied.any():
        run = np.cumsum(~tied)  # for each gap, the run of tied values in which it ends
        first = np.flatnonzero(np.append(True, ~tied))
        last = np.append(first[1:], len(values)) - 1
        with np.errstate(invalid="ignore"):
            tied &= (values[last] - values[first])[run] < tolerance
    return np.flatnonzero(~tied)


def _even_cuts(counts: np.ndarray, n_bins: int) -> np.ndarray:
    """The last value of each bin but the last. A value too common for one bin uses up only one."""
    cap = counts.sum() / n_bins
    if counts.max() > cap:
        common = np.sort(counts)[::-1][: n_bins - 1]
        cap = np.min((counts.sum() - np.cumsum(common)) / (n_bins - np.arange(1, len(common) + 1)))
    capped = np.minimum(counts, cap)
    centres = np.cumsum(capped) - capped / 2
    last = np.searchsorted(centres, capped.sum() * np.arange(1, n_bins) / n_bins) - 1
    return np.unique(last.clip(0, len(counts) - 2))


def _between(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Midpoints, or the lower value where rounding or an infinity leaves no point between."""
    with np.errstate(invalid="ignore"):
        middle = below / 2 + above / 2
    return np.where((below <= middle) & (middle < above), middle, below)


def _merged_in_float32(values: np.ndarray, last: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Whether float32 takes a value across each edge, and is coarse beside one of its two bins."""
    with np.errstate(over="ignore", invalid="ignore"):
        crossed = (values[last].astype(np.float32) > edges) | (
            values[last + 1].astype(np.float32) <= edges
        )
        spans = values[np.append(last, -1)].astype(float) - values[np.append(0, last + 1)]
        return crossed & ~(
            np.minimum(spans[:-1], spans[1:]) > 512 * abs(np.spacing(edges.astype(np.float32)))
        )
