"""Each kernel in pure JAX: the definition of the native ones, and their stand-in on any device."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxboost.kernels.layout import (
    Bins,
    CutRequest,
    Cuts,
    NodeRows,
    RowValues,
    SplitCondition,
    Tree,
)
from jaxboost.kernels.quantize import dequantize
from jaxboost.kernels.reference_cuts import best_cuts, cuts_of_histograms

__all__ = [
    "best_cuts",
    "empty",
    "find_leaves",
    "histogram",
    "leaf_sums",
    "list_cuts",
    "partition",
    "select_rows",
    "total",
]

PARTIAL_SUMS = 1024  # that a sum over rows keeps side by side


def empty(shapes: Sequence[ShapeDtypeStruct], after: Sequence[Array]) -> list[Array]:
    """Arrays whose contents do not matter. XLA has no such thing, so here they are zeros."""
    return [jnp.empty(shape.shape, shape.dtype) for shape in shapes]


def total(values: Array, weight: Array | None) -> Array:
    """Σ weight · values for values [channels, rows], in an order that threads cannot change."""
    terms = values.astype(jnp.float64) * (1 if weight is None else weight)
    terms = jnp.pad(terms, ((0, 0), (0, -values.shape[1] % PARTIAL_SUMS)))
    terms = terms.reshape(len(values), -1, PARTIAL_SUMS)
    partial = jnp.zeros((len(values), PARTIAL_SUMS))
    partial = lax.fori_loop(0, terms.shape[1], lambda i, sums: sums + terms[:, i], partial)
    return jax.ops.segment_sum(partial.T, jnp.zeros(PARTIAL_SUMS, jnp.int32), 1)[0]


def leaf_sums(leaf: Array, sampled: Array, arrays: Sequence[Array], n_leaves: int) -> Array:
    """Sums [channels, leaves] of arrays [channels, rows], over the sampled rows."""
    leaf = jnp.where(sampled, leaf, -1)  # a segment operation drops these
    sum_by_leaf = functools.partial(jax.ops.segment_sum, segment_ids=leaf, num_segments=n_leaves)
    return jnp.concatenate([lax.map(lambda x: sum_by_leaf(x.astype(float)), x) for x in arrays])


def select_rows(chosen: Array) -> tuple[Array, Array]:
    """The indices of the chosen rows, padded with zeros, and how many they are."""
    row, count = jnp.arange(len(chosen), dtype=jnp.int32), jnp.cumsum(chosen, dtype=jnp.int32)
    place = jnp.where(chosen, count - 1, len(chosen))
    return jnp.zeros_like(row).at[place].set(row, mode="drop"), count[-1]


def histogram(bins: Bins, values: RowValues, rows: NodeRows) -> Array:
    """Sums [nodes, cells, lanes] of 1, g and the curvature by bin, over each node's rows."""
    block = _block_rows(rows)
    ends = jnp.cumsum(rows.size)  # with the nodes' rows laid end to end
    padding = jnp.zeros((values.lanes - values.channels, block))

    def add_block(i: Array, sums: Array) -> Array:
        position = i * block + jnp.arange(block, dtype=jnp.int32)
        # Python's sum fuses with what follows it, where XLA's would not.
        node = sum((position >= end for end in ends), jnp.int32(0))
        row = _take(rows.order, _take(rows.start + rows.size - ends, node) + position)
        g, curvature = _take(values.g, row, axis=1), _take(values.curvature, row, axis=1)
        if (quantized := values.quantized) is not None:
            quantized = quantized._replace(words=_take(quantized.words, row))
            g, curvature = dequantize(quantized, g, curvature)
        channels = jnp.stack([jnp.ones(block), *g, *curvature, *padding], axis=1)

        # A feature at a time, since one scatter for all would first copy the channels for each.
        # Positions past the last node lie outside `sums`, and are dropped.
        def add_feature(sums: Array, cell: Array) -> tuple[Array, None]:
            return sums.at[cell].add(channels, mode="drop", wrap_negative_indices=False), None

        by_feature = _take(bins.by_row, row).T.astype(jnp.int32)
        cell = node * bins.cells + bins.offsets[:-1, None] + by_feature
        return lax.scan(add_feature, sums, cell, unroll=4)[0]

    sums = jnp.zeros((len(ends) * bins.cells, values.lanes))
    sums = lax.fori_loop(0, -(-ends[-1] // block), add_block, sums)
    return sums.reshape(len(ends), bins.cells, values.lanes)


def list_cuts(
    bins: Bins,
    values: RowValues,
    rows: NodeRows,
    request: CutRequest,
    pool: Array,
    tiles: int,
    histograms: Array | None,
) -> tuple[Cuts, Array]:
    """The nodes' cuts, from their `histograms` if those are given and else from their rows."""
    if histograms is None:
        histograms = histogram(bins, values, rows)
    return cuts_of_histograms(bins, histograms, request, pool, values.channels, tiles)


def partition(condition: SplitCondition, by_column: Array, rows: NodeRows) -> tuple[Array, Array]:
    """Moves each node's left rows to the front, keeping their order, and counts them."""
    n, zero = len(rows.order), jnp.int32(0)
    block = min(n, _block_rows(rows))

    def split_node(arrays: tuple[Array, Array], node: Array) -> tuple[tuple[Array, Array], Array]:
        order, spare = arrays
        first, end = rows.start[node], rows.start[node] + rows.size[node]

        def window(i: Array) -> tuple[Array, Array]:
            """The positions of a slice that holds the node's i-th block, and which are in it."""
            begin = first + i * block
            position = jnp.minimum(begin, n - block) + jnp.arange(block, dtype=jnp.int32)
            return position, (position >= begin) & (position < end)

        def separate(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """In `spare`, left rows go up from the node's start, and right down from its end."""
            spare, n_right = carry
            position, inside = window(i)
            row = lax.dynamic_slice_in_dim(order, position[0], block)
            right = _goes_right(condition, node, by_column, row) & inside
            rights = n_right + jnp.cumsum(right, dtype=jnp.int32)
            to = jnp.where(inside, jnp.where(right, end, position) - rights, n)
            return spare.at[to].set(row, mode="drop", wrap_negative_indices=False), rights[-1]

        def copy_back(i: Array, order: Array) -> Array:
            position, inside = window(i)
            middle = end - n_right
            source = jnp.where(position < middle, position, end - 1 - (position - middle))
            old = lax.dynamic_slice_in_dim(order, position[0], block)
            new = jnp.where(inside, _take(spare, source), old)
            return lax.dynamic_update_slice_in_dim(order, new, position[0], axis=0)

        blocks = -(-rows.size[node] // block)
        spare, n_right = lax.fori_loop(zero, blocks, separate, (spare, zero))
        order = lax.fori_loop(zero, blocks, copy_back, order)
        return (order, spare), rows.size[node] - n_right

    arrays = rows.order, jnp.empty_like(rows.order)
    (order, _), n_left = lax.scan(split_node, arrays, jnp.arange(len(rows.start)))
    return order, n_left


def find_leaves(tree: Tree, by_column: Array) -> Array:
    """Each row's leaf. Here a node is a split's index, or the complement of a leaf's."""
    row, capacity = jnp.arange(by_column.shape[1], dtype=jnp.int32), len(tree.parent) + 1

    def link(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """From the last split back. `top` is the highest node so far that leads to each leaf."""
        children, top = carry
        split = tree.n_splits - 1 - i
        left, right = tree.parent[split], split + 1
        return children.at[split].set(jnp.stack([top[left], top[right]])), top.at[left].set(split)

    def descend(node: Array) -> Array:
        split = jnp.maximum(node, 0)
        side = _goes_right(tree.condition, split, by_column, row).astype(jnp.int32)
        return jnp.where(node < 0, node, children[split, side])

    unlinked = jnp.zeros((capacity - 1, 2), jnp.int32), ~jnp.arange(capacity, dtype=jnp.int32)
    children, top = lax.fori_loop(jnp.int32(0), tree.n_splits, link, unlinked)
    return ~lax.while_loop(lambda node: jnp.any(node >= 0), descend, jnp.full(len(row), top[0]))


def _goes_right(condition: SplitCondition, split: Array, by_column: Array, row: Array) -> Array:
    bins = by_column.at[condition.feature[split], row].get(mode="clip", wrap_negative_indices=False)
    bins = bins.astype(jnp.int32)
    threshold = condition.threshold[split]
    above = jnp.where(bins == 0, ~condition.missing_left[split], bins > threshold)
    if not condition.subset.shape[1]:
        return above
    inside = (condition.subset[split, bins // 32] >> (bins % 32).astype(jnp.uint32)) & 1
    return jnp.where(threshold < 0, inside == 0, above)


def _take(array: Array, indices: Array, axis: int = 0) -> Array:
    """Indexing without the cost of wrapping negative indices. Those out of range are clipped."""
    return jnp.take(array, indices, axis, mode="clip")


def _block_rows(rows: NodeRows) -> int:
    """The rows that one trip takes, in a loop whose length depends on the nodes' sizes."""
    return max(512, 1 << (len(rows.order) // 256).bit_length())
