"""Each kernel in pure JAX: the definition of the native ones, and their stand-in on any device."""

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
    values = jnp.concatenate(arrays).astype(float)
    return jax.ops.segment_sum(values.T, jnp.where(sampled, leaf, -1), n_leaves).T


def select_rows(chosen: Array) -> tuple[Array, Array]:
    """The indices of the chosen rows, padded with zeros, and how many they are."""
    (indices,) = jnp.nonzero(chosen, size=len(chosen))
    return indices.astype(jnp.int32), chosen.sum(dtype=jnp.int32)


def histogram(bins: Bins, values: RowValues, rows: NodeRows) -> Array:
    """Sums [nodes, cells, lanes] of 1, g and the curvature by bin, over each node's rows."""
    block = _block_rows(rows)
    ends = jnp.cumsum(rows.size)  # with the nodes' rows laid end to end
    padding = jnp.zeros((values.lanes - values.channels, block))

    def add_block(i: Array, sums: Array) -> Array:
        position = i * block + jnp.arange(block, dtype=jnp.int32)
        node = jnp.sum(position[:, None] >= ends, axis=1, dtype=jnp.int32)
        row = rows.order[(rows.start + rows.size - ends)[node] + position]
        g, curvature = values.g[:, row], values.curvature[:, row]
        if (quantized := values.quantized) is not None:
            g, curvature = dequantize(quantized._replace(words=quantized.words[row]), g, curvature)
        channels = jnp.vstack([jnp.ones(block), g, curvature, padding]).T

        # A feature at a time, since one scatter for all would first copy the channels for each.
        # Positions past the last node lie outside `sums`, and are dropped.
        def add_feature(sums: Array, cell: Array) -> tuple[Array, None]:
            return sums.at[cell].add(channels, mode="drop", wrap_negative_indices=False), None

        cell = node * bins.cells + bins.offsets[:-1, None] + bins.by_row[row].T.astype(jnp.int32)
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
    block = _block_rows(rows)
    lane = jnp.arange(block, dtype=jnp.int32)
    nowhere, zero = len(rows.order), jnp.int32(0)

    def split_node(arrays: tuple[Array, Array], node: Array) -> tuple[tuple[Array, Array], Array]:
        order, spare = arrays
        first, end = rows.start[node], rows.start[node] + rows.size[node]

        def separate(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """In `spare`, left rows go up from the node's start, and right down from its end."""
            spare, n_left, n_right = carry
            position = first + i * block + lane
            row = order[position]
            right = _goes_right(condition, node, by_column, row) & (position < end)
            rights = jnp.cumsum(right, dtype=jnp.int32)
            to = jnp.where(right, end - n_right - rights, first + n_left + lane - rights)
            spare = spare.at[jnp.where(position < end, to, nowhere)].set(row, mode="drop")
            n_left += jnp.minimum(block, end - position[0]) - rights[-1]
            return spare, n_left, n_right + rights[-1]

        def copy_back(i: Array, order: Array) -> Array:
            position = first + i * block + lane
            middle = first + n_left
            source = jnp.where(position < middle, position, end - 1 - (position - middle))
            to = jnp.where(position < end, position, nowhere)
            return order.at[to].set(spare[source], mode="drop")

        blocks = -(-rows.size[node] // block)
        spare, n_left, _ = lax.fori_loop(zero, blocks, separate, (spare, zero, zero))
        return (lax.fori_loop(zero, blocks, copy_back, order), spare), n_left

    arrays = rows.order, jnp.empty_like(rows.order)
    (order, _), n_left = lax.scan(split_node, arrays, jnp.arange(len(rows.start)))
    return order, n_left


def find_leaves(tree: Tree, by_column: Array) -> Array:
    """Each row's leaf. Here a node is a split's index, or the complement of a leaf's."""
    row, capacity = jnp.arange(by_column.shape[1]), len(tree.parent) + 1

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
    bins = by_column[condition.feature[split], row].astype(jnp.int32)
    threshold = condition.threshold[split]
    above = jnp.where(bins == 0, ~condition.missing_left[split], bins > threshold)
    if not condition.subset.shape[1]:
        return above
    inside = (condition.subset[split, bins // 32] >> (bins % 32).astype(jnp.uint32)) & 1
    return jnp.where(threshold < 0, inside == 0, above)


def _block_rows(rows: NodeRows) -> int:
    """The rows that one trip takes, in a loop whose length depends on the nodes' sizes."""
    return max(256, 1 << (len(rows.order) // 256).bit_length())
