"""The CUDA kernels. Each does what its twin in `portable` says."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape
from jax.typing import DTypeLike

from jaxboost.kernels import portable
from jaxboost.kernels.cuda.device import THREADS, Device, Grid
from jaxboost.kernels.cuda.linking import link
from jaxboost.kernels.layout import LANES, Rule, RunningSums, Tree, Trees
from jaxboost.kernels.packed import Packed, unpack

_WARP = 32
_CELL_BYTES = 20  # of shared memory: a count, and two 64-bit sums
_LEAF_BYTES = 8 * THREADS // _WARP  # a float64 for each warp


@dataclasses.dataclass(frozen=True)
class Twins:
    device: Device

    new_store = staticmethod(portable.new_store)

    def digitize(self, x: Array, edges: Array, offsets: Array, dtype: DTypeLike) -> Array:
        grid, bins = self.device.over(x.size), Shape(x.shape[::-1], dtype)
        return self.device.launch(
            "binning.digitize", grid, [x, edges, offsets], [bins], dtype, x.dtype
        )[0]

    def histogram(
        self, by_row: Array, offsets: Array, order: Array, start: Array, count: Array, g: Array, c: Array, cells: int,
        packed: Packed | None = None,
    ) -> Array:  # fmt: skip
        g, c = (g, c) if packed is None else unpack(packed, g, c)
        device, channels, dtype = self.device, len(g) + len(c), jnp.result_type(g, c)
        rows, types = [order, start, count, g.astype(dtype), c.astype(dtype)], (by_row.dtype, dtype)
        width = _ceil_div(1 + channels, LANES) * LANES

        grid = Grid(_ceil_div(device.blocks(), channels), channels)
        zeros = jnp.zeros((len(start), channels, grid.x))
        (parts,) = device.launch("histogram.magnitudes", grid, rows, [zeros], *types)
        unit = jnp.pad(_unit(parts.sum(-1)), ((0, 0), (1, width - 1 - channels)), constant_values=1)

        grid = self._windowed(cells, _CELL_BYTES, _ceil_div(channels, 2), device.most_threads)
        zeros = jnp.zeros((len(start), cells, width), jnp.int64)
        (sums,) = device.launch(
            "histogram.histogram", grid, [by_row, offsets, *rows, unit], [zeros], *types
        )
        return sums * unit[:, None]

    def cumulate(
        self, store: Array, built: Array, slots: Array, offsets: Array, categorical: Array | None, smoothing: Array,
        channels: int, last: Array,
    ) -> tuple[Array, RunningSums]:  # fmt: skip
        launch, nodes, cells, features = (
            self.device.launch,
            len(slots),
            built.shape[1],
            len(offsets) - 1,
        )
        grid = self.device.over(cells)._replace(y=len(built))
        (store,) = launch("cumulate.store_children", grid, [built, slots], [store])

        columns = [
            store,
            slots,
            offsets,
            jnp.zeros(0, bool) if categorical is None else categorical,
        ]
        order = jnp.zeros((nodes, 0), jnp.int32)
        if categorical is not None:
            shapes = [Shape((nodes, cells), jnp.int32), Shape((nodes, cells), jnp.float64)]
            keys = launch(
                "cumulate.level_keys",
                Grid(features, nodes, threads=_WARP),
                [*columns, smoothing],
                shapes,
            )
            order = lax.sort(
                (*keys, lax.broadcasted_iota(jnp.int32, (nodes, cells), 1)), num_keys=3
            )[-1]
        shapes = [Shape((channels, nodes, cells), jnp.float64), Shape(order.shape, jnp.int32)]
        running = launch(
            "cumulate.running_sums",
            Grid(features, nodes, channels, _WARP),
            [*columns, order],
            shapes,
        )
        return store, RunningSums(*running)

    def select_rows(self, chosen: Array) -> tuple[Array, Array]:
        everything = jnp.zeros(1, jnp.int32), jnp.full(1, len(chosen), jnp.int32)
        order, (count,) = self._separate(
            "mark_chosen", [chosen], Shape(chosen.shape, jnp.int32), *everything, np.uint8
        )
        return jnp.where(jnp.arange(len(order)) < count, order, 0), count

    def partition(
        self, rule: Rule, by_column: Array, order: Array, start: Array, count: Array
    ) -> tuple[Array, Array]:
        return self._separate(
            "mark_by_rule", [*rule, by_column, order], order, start, count, by_column.dtype
        )

    def find_leaves(self, tree: Tree, by_column: Array) -> Array:
        rows = by_column.shape[1]
        reads = [
            *tree.rule,
            *link(tree.parent, jnp.stack([jnp.int32(0), tree.n_splits])),
            by_column,
        ]
        grid, leaf = self.device.over(rows), Shape((rows,), jnp.int32)
        return self.device.launch("traversal.find_leaves", grid, reads, [leaf], by_column.dtype)[0]

    def sum_trees(
        self, trees: Trees, coefficients: Array, by_column: Array, n_outputs: int
    ) -> Array:
        rows = by_column.shape[1]
        reads = [
            *trees.rule,
            *link(trees.parent, trees.offsets),
            by_column,
            trees.output,
            trees.value,
            coefficients,
        ]
        grid, scores = self.device.over(rows), Shape((n_outputs, rows), jnp.float64)
        return self.device.launch("traversal.sum_trees", grid, reads, [scores], by_column.dtype)[0]

    def total(self, values: Array, squared: bool = False) -> Array:
        blocks = min(
            self.device.over(values.shape[1]).x, _ceil_div(self.device.blocks(), len(values))
        )
        parts = self._sum_parts(
            "sums.sum_squares" if squared else "sums.sum_values", values, blocks
        )
        return self._sum_parts("sums.sum_values", parts, 1)[:, 0]

    def leaf_sums(self, leaf: Array, arrays: list[Array], n_leaves: int) -> Array:
        values = jnp.concatenate(arrays)
        grid = self._windowed(n_leaves, _LEAF_BYTES, len(values), THREADS)
        grid = grid._replace(x=min(grid.x, self.device.over(len(leaf)).x))
        shape = Shape((len(values), n_leaves, grid.x), jnp.float64)
        (parts,) = self.device.launch(
            "sums.sum_by_leaf", grid, [leaf, values], [shape], values=values.dtype
        )
        return self._sum_parts("sums.sum_values", parts.reshape(-1, grid.x), 1, _WARP).reshape(
            -1, n_leaves
        )

    def _sum_parts(self, kernel: str, values: Array, blocks: int, threads: int = THREADS) -> Array:
        grid, parts = (
            Grid(len(values), blocks, threads=threads),
            Shape((len(values), blocks), jnp.float64),
        )
        return self.device.launch(kernel, grid, [values], [parts], values=values.dtype)[0]

    def _separate(
        self,
        mark: str,
        evidence: Sequence[Array],
        order: Array | Shape,
        start: Array,
        count: Array,
        bins: DTypeLike,
    ) -> tuple[Array, Array]:
        launch, grid = self.device.launch, self.device.over(order.shape[0])
        writes: list[Array | Shape] = [
            Shape(order.shape, jnp.int32),
            jnp.zeros((len(start), grid.x), jnp.int32),
        ]
        marked, lefts = launch(f"partition.{mark}", grid, [start, count, *evidence], writes, bins)
        (moved,) = launch(
            "partition.move_marked", grid, [start, count, marked, lefts], [order], bins
        )
        return moved, lefts.sum(1, jnp.int32)

    def _windowed(self, entries: int, entry_bytes: int, layers: int, threads: int) -> Grid:
        """A grid that fills the device, with a table cut along y into windows that fit in shared memory."""
        windows = _ceil_div(entries, self.device.most_shared_bytes // entry_bytes)
        shared_bytes = _ceil_div(entries, windows) * entry_bytes
        shares = max(1, self.device.blocks(threads, shared_bytes) // (windows * layers))
        return Grid(shares, windows, layers, threads, shared_bytes)


def _unit(magnitude: Array) -> Array:
    """The least power of two in multiples of which any sum up to this size fits in 62 bits.

    It is infinite if the magnitude is not finite, so that the histogram is not finite either.
    """
    exponent_bits = lax.bitcast_convert_type(magnitude, jnp.int64) & (0x7FF << 52)
    return jnp.maximum(
        lax.bitcast_convert_type(exponent_bits, jnp.float64) * 2.0**-61, np.finfo(float).tiny
    )


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
