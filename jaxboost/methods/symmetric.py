"""Symmetric (oblivious) trees, as in CatBoost: all the nodes of a level share one test.

A level's test is the cut whose gains, summed over the level's nodes, are largest. With d levels
the leaves are 0…2ᵈ−1, and the next level moves the right rows of leaf i into leaf 2ᵈ + i.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import GrownTree
from jaxboost.core.sampling import fold_in, permute
from jaxboost.core.splits import TIE, SplitConstraints
from jaxboost.kernels.fusion import unfused
from jaxboost.kernels.layout import TILE, Bins, NodeRows, RowValues, SplitCondition, Tree
from jaxboost.kernels.reference_cuts import category_order, running_sums
from jaxboost.methods.growing import TreeTask, blank_tree

BATCH = 2  # nodes that are scored at once


class Cells(NamedTuple):
    """A histogram's cells in the order in which they are cut. All the arrays are [cells]."""

    order: Array | None  # the cell at each place, if there are categories
    feature: Array
    position: Array  # within the feature: the bin, or the category's rank
    numeric: Array
    is_cut: Array
    cost: Array  # counted against a feature for its many categories


class Levels(NamedTuple):
    depth: Array
    rows: NodeRows  # of each leaf
    tree: Tree
    gain: Array
    sets: Array | None  # bool[sets]: the interaction sets that hold every level's feature
    more: Array


def symmetric_tree(task: TreeTask) -> GrownTree:
    """The grow rule of `grow_policy="symmetric"`.

    Leaves may be empty. A test is passed over if it would divide any node into parts that are too
    small. Categories are put in order once for each tree, at its root.
    """
    grower, bins, kernels = task.grower, task.grower.bins, task.grower.kernels
    order, size = kernels.select_rows(task.sampled)
    values, constraints, smoothing = grower.scaled_to(task.criterion, kernels.psum(size))
    no_rows = jnp.zeros(grower.capacity, jnp.int32)
    root = NodeRows(order, no_rows, no_rows.at[0].set(size))
    cells = _cells(task, values, root, constraints, smoothing)
    seed = fold_in(fold_in(fold_in(grower.seed, task.index), 1), task.tree)
    n_features, n_in_tree, n_in_level = grower.feature_counts
    rank = permute(grower.feature_rank, n_features, n_in_tree, fold_in(seed, 2))

    def add_level(old: Levels) -> Levels:
        nodes = 1 << old.depth
        allowed = permute(rank, n_in_tree, n_in_level, fold_in(seed, 3 + old.depth)) < n_in_level
        if old.sets is not None and grower.interactions is not None:
            allowed &= jnp.any(old.sets[:, None] & grower.interactions, axis=0)

        def add_batch(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            histograms = kernels.histogram(bins, values, _batch(old.rows, i))
            new = _gains(task, histograms[..., : values.channels], cells, constraints)
            return sums[0] + new[0], sums[1] + new[1]

        zeros = jnp.zeros((2 if bins.has_missing else 1, bins.cells)), jnp.zeros(())
        gains, scale = lax.fori_loop(0, -(-nodes // BATCH), add_batch, zeros)
        gains = jnp.where(cells.is_cut & allowed[cells.feature], gains, -jnp.inf)
        merit = (gains - cells.cost).T.ravel()
        rounding = TIE * (abs(scale) + abs(merit.max())) + nodes * constraints.rounding_gain
        cell, side = jnp.divmod(jnp.argmax(merit >= merit.max() - rounding), len(gains))
        gain, test = gains[side, cell], _test(bins, cells, cell, side == 0)

        splits, depth = gain > rounding, old.depth + 1
        more = splits & (depth < grower.max_depth) & (2 << depth <= grower.capacity)
        parent = jnp.arange(grower.capacity - 1, dtype=jnp.int32) - (nodes - 1)
        new = splits & (parent >= 0) & (parent < nodes)
        tree = Tree(
            jax.tree.map(lambda x, y: jnp.where(new, x.T, y.T).T, test, old.tree.condition),
            jnp.where(new, parent, old.tree.parent),
            jnp.where(splits, 2 * nodes - 1, old.tree.n_splits),
        )
        rows = _partition(task, old.rows, test, jnp.where(more, nodes, 0))
        sets = old.sets
        if sets is not None and grower.interactions is not None:
            sets &= grower.interactions[:, test.feature[0]]
        return Levels(depth, rows, tree, jnp.where(new, gain / nodes, old.gain), sets, more)

    blank = blank_tree(grower)
    sets = None if grower.interactions is None else jnp.ones(len(grower.interactions), bool)
    first = Levels(jnp.int32(0), root, blank.tree, blank.gain, sets, jnp.array(True))
    last = lax.while_loop(lambda levels: levels.more, add_level, first)
    return GrownTree(last.tree, last.gain, kernels.find_leaves(last.tree, bins.by_column))


def _batch(rows: NodeRows, i: Array | int) -> NodeRows:
    start, size = (lax.dynamic_slice_in_dim(x, i * BATCH, BATCH) for x in (rows.start, rows.size))
    return NodeRows(rows.order, start, size)


def _cells(
    task: TreeTask,
    values: RowValues,
    root: NodeRows,
    constraints: SplitConstraints,
    smoothing: Array,
) -> Cells:
    bins, cell = task.grower.bins, jnp.arange(task.grower.bins.cells, dtype=jnp.int32)
    feature = jnp.searchsorted(bins.offsets[1:-1], cell, "right").astype(jnp.int32)
    position = cell - bins.offsets[feature]
    is_bin = (position >= 1) & (position <= bins.n_bins[feature])
    if bins.categorical is None:
        return Cells(None, feature, position, cell >= 0, is_bin, jnp.zeros(bins.cells))
    sums = task.grower.kernels.histogram(bins, values, _batch(root, 0))[0].T
    order = category_order(sums, feature, bins.categorical, smoothing)
    numeric = ~bins.categorical[feature]
    seen = jax.ops.segment_sum((sums[0] > 0).astype(int), feature, len(bins.n_bins))[feature]
    cost = jnp.where(numeric, 0, constraints.category_cost * jnp.maximum(seen - 2, 0))
    is_cut = jnp.where(numeric, is_bin, position < seen - 1)
    return Cells(order, feature, position, numeric, is_cut, cost)


def _gains(
    task: TreeTask, histograms: Array, cells: Cells, constraints: SplitConstraints
) -> tuple[Array, Array]:
    """Summed over some nodes: each cut's gain [side of the missing, cells], and their scores."""
    bins, criterion = task.grower.bins, task.criterion
    sums = jnp.moveaxis(histograms, 2, 0)  # [channels, nodes, cells]
    sums = sums if cells.order is None else sums[:, :, cells.order]
    feature = cells.feature[::TILE]
    tiles = sums.reshape(*sums.shape[:2], -1, TILE)

    def sum_left() -> list[Array]:
        """With the missing values on the left, and if there are any, on the right."""
        left = running_sums(tiles, cells.position.reshape(-1, TILE))
        if not bins.has_missing:
            return [left.reshape(sums.shape)]
        missing = jnp.where(cells.numeric[::TILE], sums[:, :, bins.offsets[feature]], 0)
        return [side.reshape(sums.shape) for side in (left, left - missing[..., None])]

    def gains_of(left: Array) -> Array:
        right = total - left
        gain = criterion.node_score(left) + criterion.node_score(right) - score - constraints.gamma
        allowed = jnp.isfinite(gain)
        for child in (left, right):
            allowed &= _large_enough(criterion, child, task.grower.min_samples_leaf, constraints)
        divides = (left[0] > 0) & (right[0] > 0)
        return jnp.where(divides, jnp.where(allowed, gain, -jnp.inf), 0)

    lefts = unfused(sum_left, task.index)
    total = lefts[0][..., bins.offsets[1] - 1, None]
    score = jnp.where(total[0] > 0, criterion.node_score(total), 0)
    gains = unfused(lambda: [gains_of(left) for left in lefts], task.index)
    return jnp.stack([sum(gain, jnp.zeros(())) for gain in gains]), score.sum()


def _large_enough(
    criterion: Criterion, sums: Array, min_rows: Array, constraints: SplitConstraints
) -> Array:
    count, _, C = criterion.unpack(sums)
    return (count >= min_rows) & (sum(C) >= len(C) * constraints.min_curvature)


def _test(bins: Bins, cells: Cells, cell: Array, missing_left: Array) -> SplitCondition:
    """The one condition that cuts after this cell. Categories with no rows go right."""
    feature, threshold = cells.feature[cell], cells.position[cell]
    subset = jnp.zeros(0, jnp.uint32)
    if cells.order is not None:
        category, numeric = jnp.arange(32 * bins.subset_words), cells.numeric[cell]
        place = jnp.argsort(cells.order).at[bins.offsets[feature] + category].get(mode="clip")
        is_level = category <= bins.n_bins[feature]
        missing_left = jnp.where(numeric, missing_left, place[0] <= cell)
        goes_left = jnp.where(is_level, place <= cell, missing_left) & ~numeric
        bits = goes_left.reshape(-1, 32).astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)
        subset, threshold = bits.sum(1, jnp.uint32), jnp.where(numeric, threshold, -1)
    return SplitCondition(feature[None], threshold[None], missing_left[None], subset[None])


def _partition(task: TreeTask, rows: NodeRows, test: SplitCondition, nodes: Array) -> NodeRows:
    """The next level's rows, when so many nodes are all split by one test."""
    tests = jax.tree.map(lambda x: jnp.repeat(x, BATCH, axis=0), test)

    def split_batch(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        batch = _batch(rows._replace(order=carry[0]), i)
        order, n_left = task.grower.kernels.partition(tests, task.grower.bins, batch)
        return order, lax.dynamic_update_slice_in_dim(carry[1], n_left, i * BATCH, 0)

    first = rows.order, jnp.zeros_like(rows.size)
    order, n_left = lax.fori_loop(0, -(-nodes // BATCH), split_batch, first)
    is_old = jnp.arange(len(n_left)) < nodes
    start = jnp.where(is_old, rows.start, jnp.roll(rows.start + n_left, nodes))
    return NodeRows(order, start, jnp.where(is_old, n_left, jnp.roll(rows.size - n_left, nodes)))
