"""The CUDA kernels as a `Backend`. Each does what its namesake in `reference` says."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.typing import DTypeLike

from jaxboost.kernels import reference
from jaxboost.kernels.cuda.device import THREADS, WARP, Device, Grid, ceil_div
from jaxboost.kernels.cuda.histogram import fixed_point_histogram
from jaxboost.kernels.cuda.linking import link
from jaxboost.kernels.layout import (
    TILE,
    Bins,
    CutRequest,
    Cuts,
    NodeRows,
    RowValues,
    SplitCondition,
    Tree,
)

LEAF_BYTES = 8 * THREADS // WARP  # of shared memory: a float64 for each warp
LEAF_TABLE_BYTES = 2**16  # with more, too few blocks would run at once
MAX_LEAF_CHANNELS = 4  # that one block sums
ROWS_IN_FLIGHT = 4  # see sums.cu


@dataclasses.dataclass(frozen=True)
class CudaKernels:
    """Sorting categories, and plain sums, are left to XLA."""

    device: Device

    def empty(self, shapes: Sequence[Shape], after: Sequence[Array]) -> list[Array]:
        return reference.empty(shapes, after)

    def total(self, values: Array, weight: Array | None) -> Array:
        """On a GPU, XLA sums in a fixed order, and in the same pass that computes the values."""
        return jnp.sum(values.astype(jnp.float64) * (1 if weight is None else weight), axis=1)

    def leaf_sums(
        self, leaf: Array, sampled: Array, arrays: Sequence[Array], n_leaves: int
    ) -> Array:
        device, values = self.device, jnp.concatenate(arrays)
        most = np.clip(LEAF_TABLE_BYTES // (LEAF_BYTES * n_leaves), 1, MAX_LEAF_CHANNELS)
        groups = ceil_div(len(values), int(most))
        channels = ceil_div(len(values), groups)
        windows = ceil_div(n_leaves, device.limits.shared_bytes // (channels * LEAF_BYTES))
        shared_bytes = ceil_div(n_leaves, windows) * channels * LEAF_BYTES
        at_once = max(1, device.resident_blocks(THREADS, shared_bytes) // (windows * groups))
        blocks = min(at_once, ceil_div(len(leaf), ROWS_IN_FLIGHT * THREADS))
        (parts,) = device.launch(
            "sums.sum_by_leaf",
            Grid(blocks, windows, groups, THREADS, shared_bytes),
            [leaf, sampled, values],
            [Shape((blocks, len(values), n_leaves), jnp.float64)],
            values=values.dtype,
            kChannels=channels,
        )
        return parts.sum(0)

    def select_rows(self, chosen: Array) -> tuple[Array, Array]:
        start, size = jnp.zeros(1, jnp.int32), jnp.full(1, len(chosen), jnp.int32)
        order, (count,) = self._mark_and_move(
            "mark_chosen", [chosen], Shape(chosen.shape, jnp.int32), start, size, np.uint8
        )
        return order, count

    def partition(
        self, condition: SplitCondition, by_column: Array, rows: NodeRows
    ) -> tuple[Array, Array]:
        reads = [*condition, by_column, rows.order]
        return self._mark_and_move("mark_by_condition", reads, *rows, by_column.dtype)

    def histogram(self, bins: Bins, values: RowValues, rows: NodeRows) -> Array:
        sums, unit = fixed_point_histogram(self.device, bins, values, rows)
        unit = jnp.pad(unit, (1, values.lanes - values.channels), constant_values=1)
        return jnp.where(rows.size[:, None, None] > 0, sums * unit, 0)

    def list_cuts(
        self,
        bins: Bins,
        values: RowValues,
        rows: NodeRows,
        request: CutRequest,
        pool: Array,
        tiles: int,
        histograms: Array | None,
    ) -> tuple[Cuts, Array]:
        if bins.categorical is not None:
            if histograms is None:
                histograms = self.histogram(bins, values, rows)
            return reference.list_cuts(bins, values, rows, request, pool, tiles, histograms)

        (nodes, features), channels = request.allowed.shape, values.channels
        if histograms is None:
            built = [*fixed_point_histogram(self.device, bins, values, rows), rows.size]
        else:
            built = [histograms, jnp.ones(channels - 1), jnp.ones_like(rows.size)]
        asked = request.slot, request.subtract, request.allowed, request.min_rows
        lists = [
            Shape((channels, tiles, TILE), jnp.float64),
            Shape((channels, tiles), jnp.float64),
            Shape((tiles,), jnp.int32),
            Shape((tiles, TILE), jnp.int32),
            Shape((), jnp.int32),
            Shape((nodes * features, 2), jnp.int32),
        ]
        pool, left, total, owner, label, n_tiles, span = self.device.launch(
            "cuts.list_cuts",
            Grid(features, nodes),
            [*built, bins.offsets, bins.n_bins, *asked],
            [pool, *lists],
            values=built[0].dtype,
            kSides=2 if bins.has_missing else 1,
        )
        rank, n_categories = (jnp.zeros((nodes, n), jnp.int32) for n in (0, features))
        return Cuts(left, total, owner, label, n_tiles, rank, n_categories, span), pool

    def best_cuts(self, cuts: Cuts, scores: Array, tolerance: float) -> tuple[Array, Array]:
        if cuts.span is None:
            return reference.best_cuts(cuts, scores, tolerance)
        owners = len(cuts.span)
        best, index = self.device.launch(
            "choosing.best_cuts",
            Grid(ceil_div(owners * WARP, THREADS)),
            [scores, cuts.label, cuts.span, jnp.float64(tolerance)],
            [Shape((owners,), jnp.float64), Shape((owners,), jnp.int32)],
        )
        return best.reshape(cuts.n_categories.shape), index.reshape(cuts.n_categories.shape)

    def find_leaves(self, tree: Tree, by_column: Array) -> Array:
        rows = by_column.shape[1]
        grid, shape = Grid(ceil_div(rows, THREADS)), Shape((rows,), jnp.int32)
        reads = [*tree.condition, *link(tree), by_column]
        (leaf,) = self.device.launch("traversal.find_leaves", grid, reads, [shape], by_column.dtype)
        return leaf

    def _mark_and_move(
        self,
        mark_kernel: str,
        reads: Sequence[Array],
        order: Array | Shape,
        start: Array,
        size: Array,
        bins: DTypeLike,
    ) -> tuple[Array, Array]:
        """The two launches of partition.cu. Returns the new order, and how many rows go left."""
        launch, grid = self.device.launch, Grid(1, self.device.blocks_over(order.shape[0]))
        grid = grid._replace(y=grid.y + len(start))
        marked = [Shape(order.shape, jnp.int32), Shape((grid.y,), jnp.int32)]
        marks = launch(f"partition.{mark_kernel}", grid, [start, size, *reads], marked, bins)
        results = [order, Shape(start.shape, jnp.int32)]
        moved, n_left = launch("partition.move_marked", grid, [start, size, *marks], results, bins)
        return moved, n_left
