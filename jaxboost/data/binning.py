"""Chooses bin edges and puts values into bins. Bin 0 is for missing values."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxboost.data.schema import Schema
from jaxboost.kernels.backends import Kernels
from jaxboost.shapes import Sizes, next_power, pad_to, shareable_zeros
from jaxboost.sharding.peers import ALONE, Peers

_SAMPLE_ROWS = 2**17
_NEAR_TIE = 2.0**-32
_CHUNK_VALUES = 2**20
_chunk_rows = Sizes(64, least=200)


class Edges:
    """Sorted edges for each feature. A value is in bin 1 + the number of edges strictly below it."""

    def __init__(self, edges: Sequence[np.ndarray], merged: Sequence[np.ndarray] = ()) -> None:
        self._merged = np.concatenate([*merged, [False]])
        self.offsets = np.cumsum([0, *map(len, edges)], dtype=np.int32)
        self.values = np.concatenate(edges, dtype=np.float64)
        self.n_bins = np.array([1 + np.sum(own < np.inf) for own in edges], np.int32)
        self.dtype = np.min_scalar_type(self.n_bins.max())
        self._on_device: dict[np.dtype, tuple[Array, Array]] = {}

    def thresholds(
        self, feature: np.ndarray, last_left_bin: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The largest value of each of these bins, and whether float32 would merge the bin with the next."""
        index = self.offsets[feature] + last_left_bin - 1
        index = np.where((last_left_bin > 0) & (index < self.offsets[feature + 1]), index, -1)
        return np.append(self.values, np.inf)[index], self._merged[index]

    def operands(self, dtype: np.dtype) -> tuple[Array, Array]:
        """For `digitize`. Rounding down gives float32 values the bins that they have in float64."""
        if dtype not in self._on_device:
            with np.errstate(over="ignore"):
                rounded = self.values.astype(dtype)
            rounded = np.where(rounded > self.values, np.nextafter(rounded, -np.inf), rounded)
            padded = pad_to(rounded, next_power(max(len(rounded), 256 * len(self.n_bins))))
            self._on_device[dtype] = jax.device_put((padded, self.offsets))
        return self._on_device[dtype]

    def bins(self, matrix: np.ndarray, length: int, kernels: Kernels) -> np.ndarray:
        """Bins [features, length], in which rows past the matrix's end are missing."""
        bins = shareable_zeros((matrix.shape[1], length), self.dtype)
        for rows, chunk in chunks(matrix):
            found = _digitize(kernels, self.dtype, chunk, *self.operands(chunk.dtype))
            bins[:, rows] = np.asarray(found)[:, : rows.stop - rows.start]
        return bins


@functools.partial(jax.jit, static_argnums=(0, 1))
def _digitize(kernels: Kernels, dtype: np.dtype, x: Array, edges: Array, offsets: Array) -> Array:
    return kernels.digitize(x, edges, offsets, dtype)


def chunks(matrix: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """The matrix as pieces of floats in a few fixed lengths, which bounds both memory and compiling."""
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    most = next_power(_CHUNK_VALUES // matrix.shape[1])
    length = 1 if len(matrix) == 1 else min(_chunk_rows.at_least(len(matrix)), most)
    for first in range(0, len(matrix), length):
        chunk = np.ascontiguousarray(matrix[first : first + length], dtype)
        yield slice(first, first + len(chunk)), pad_to(chunk, length)


def find_edges(matrix: np.ndarray, schema: Schema, max_bins: int, peers: Peers = ALONE) -> Edges:
    """The edges that one process would find, if it held the rows of all in turn."""
    size, (first, total) = max(_SAMPLE_ROWS, 32 * max_bins), peers.span(len(matrix))
    sample = matrix
    if total > size:
        chosen = np.sort(np.random.default_rng(0).choice(total, size, replace=False)) - first
        sample = matrix[chosen[(chosen >= 0) & (chosen < len(matrix))]]

    def edges_of(j: int) -> tuple[np.ndarray, np.ndarray]:
        if schema.kinds[j] == "category":
            edges = level_edges(schema.levels[j])
            return edges, np.zeros(len(edges), bool)
        values, counts = _distinct(sample[:, j], peers)
        last = _possible_cuts(values)
        if len(last) < max_bins and sample is not matrix:  # the sample may lack a rare value
            values, counts = _distinct(matrix[:, j], peers)
            last = _possible_cuts(values)
        if len(last) >= max_bins:
            last = last[_even_cuts(np.add.reduceat(counts, np.append(0, last + 1)), max_bins)]
        edges = _between(values[last].astype(float), values[last + 1].astype(float))
        return edges, _merged_in_float32(values, last, edges) if len(edges) else np.zeros(0, bool)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        each: Any = (
            pool.map if matrix.size > 2**20 and peers.count == 1 else map
        )  # peers must hear of them in order
        return Edges(*zip(*each(edges_of, range(matrix.shape[1])), strict=True))


def level_edges(levels: Sequence[str]) -> np.ndarray:
    """Edges that put code c in bin c + 1."""
    return np.arange(len(levels) - 1.0)


def _distinct(column: np.ndarray, peers: Peers) -> tuple[np.ndarray, np.ndarray]:
    values, counts = np.unique(column, return_counts=True)
    if peers.count > 1:
        everyones, weights = np.hstack(peers.gather(np.stack([values, counts], dtype=float)))
        values, index = np.unique(everyones, return_inverse=True)
        counts = np.bincount(index, weights).astype(int)
    return (values[:-1], counts[:-1]) if np.isnan(values[-1]) else (values, counts)


def _possible_cuts(values: np.ndarray) -> np.ndarray:
    """The indices after which sorted, distinct values may be cut.

    Values that differ only by float64 rounding, as sin(30°) and sin(150°) do, stay in one bin. Such
    a run is narrow beside both its own size and the column's range, and is not all whole numbers.
    """
    finite = values[np.isfinite(values)]
    if values.dtype != np.float64 or len(finite) < 2:
        return np.arange(len(values) - 1)
    with np.errstate(over="ignore", invalid="ignore"):
        tolerance = _NEAR_TIE * np.minimum(abs(values[1:]), finite[-1] - finite[0])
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
    """Whether float32 takes a value across each edge, and is coarse beside one of that edge's two bins."""
    with np.errstate(over="ignore", invalid="ignore"):
        crossed = (values[last].astype(np.float32) > edges) | (
            values[last + 1].astype(np.float32) <= edges
        )
        spans = values[np.append(last, -1)].astype(float) - values[np.append(0, last + 1)]
        return crossed & ~(
            np.minimum(spans[:-1], spans[1:]) > 512 * abs(np.spacing(edges.astype(np.float32)))
        )
