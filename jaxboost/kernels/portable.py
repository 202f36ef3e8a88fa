"""Each hot operation in pure JAX: the native kernels' definition, and their stand-in on any device."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboost.kernels.layout import LANES, TILE, Rule, RunningSums, Tree, Trees
from jaxboost.kernels.packed import Packed, unpack
from jaxboost.shapes import next_power

_LANES = 1024  # of a sum over rows


def _block(order: Array) -> int:
    """Rows per trip of the loops whose length depends on a node's size."""
    return max(256, next_power(len(order) // 256))


def digitize(x: Array, edges: Array, offsets: Array, dtype: DTypeLike) -> Array:
    """Bins [features, rows] of x [rows, features]: 0 for NaN, else 1 + the number of edges below.

    Feature f has the sorted edges `edges[offsets[f]:offsets[f + 1]]`.
    """

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        above = (edges[middle] < x) & (low < high)
        return jnp.where(above, middle + 1, low), jnp.where(above, high, middle)

    bounds = jnp.broadcast_to(offsets[:-1], x.shape), jnp.broadcast_to(offsets[1:], x.shape)
    low, _ = lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, bounds)
    return jnp.where(jnp.isnan(x), 0, 1 + low - offsets[:-1]).astype(dtype).T


def histogram(
    by_row: Array, offsets: Array, order: Array, start: Array, count: Array, g: Array, c: Array, cells: int,
    packed: Packed | None = None,
) -> Array:  # fmt: skip
    """Sums [nodes, cells, channels] of 1, g and c by bin, over the rows `order[start:start + count]`.

    Bin b of feature f is cell `offsets[f] + b`. A row that is `packed` counts with its rounded values.
    """
    padding, size = -(1 + len(g) + len(c)) % LANES, _block(order)
    ends = jnp.cumsum(count)

    def add_block(block: Array, sums: Array) -> Array:
        position = block * size + jnp.arange(size, dtype=jnp.int32)
        node = jnp.sum(
            position[:, None] >= ends, axis=1, dtype=jnp.int32
        )  # past the last, the scatter drops it
        rows = order[(start + count - ends)[node] + position]
        values = g[:, rows], c[:, rows]
        if packed is not None:
            values = unpack(packed._replace(words=packed.words[rows]), *values)
        channels = jnp.vstack([jnp.ones(size), *values, jnp.zeros((padding, size))]).T

        # A feature at a time, since one scatter for all would first copy the channels for each.
        def add_feature(sums: Array, cell: Array) -> tuple[Array, None]:
            return sums.at[cell].add(channels, mode="drop", wrap_negative_indices=False), None

        cell = node * cells + offsets[:-1, None] + by_row[rows].T.astype(jnp.int32)
        return lax.scan(add_feature, sums, cell, unroll=4)[0]

    sums = jnp.zeros((len(start) * cells, 1 + len(g) + len(c) + padding))
    return lax.fori_loop(0, -(-ends[-1] // size), add_block, sums).reshape(len(start), cells, -1)


def new_store(shape: tuple[int, ...], g: Array) -> Array:
    """Room for the histograms of the tree that is fitted to g. Its contents are unspecified."""
    return jnp.empty(shape)


def cumulate(
    store: Array,
    built: Array,
    slots: Array,
    offsets: Array,
    categorical: Array | None,
    smoothing: Array,
    channels: int,
    last: Array,
) -> tuple[Array, RunningSums]:
    """Store the `built` histograms and their siblings', and take running sums along each feature.

    `slots` names the entry of `store` for each built node, then for each sibling, where its parent's
    histogram now lies. A node whose slot is −1 is skipped and sums to zero. Where `last` [built] says
    that a pair's entries will not be read again, they need not be written.
    """
    siblings = store[slots[len(built) :]] - built
    nodes = jnp.concatenate([built, jnp.where(siblings[..., :1] > 0, siblings, 0)])
    nodes = jnp.where(slots[:, None, None] < 0, 0, nodes)
    store = store.at[slots].set(nodes, mode="drop", wrap_negative_indices=False)
    sums = jnp.moveaxis(nodes[..., :channels], 2, 0)
    feature = jnp.searchsorted(offsets[1:-1], jnp.arange(nodes.shape[1]), side="right")
    place = jnp.zeros((len(slots), 0), jnp.int32)
    if categorical is not None:
        order = jax.vmap(_level_order, (1, None, None, None))(sums, feature, categorical, smoothing)
        place = jnp.argsort(order).astype(jnp.int32) - offsets[feature]
        place = jnp.where(categorical[feature] & (sums[0] > 0), place, -1)
        sums = jnp.take_along_axis(sums, order[None], axis=2)
    return store, RunningSums(_run_within_features(sums, feature[::TILE]), place)


def _level_order(sums: Array, feature: Array, categorical: Array, smoothing: Array) -> Array:
    """Cells with each feature's levels sorted by smoothed G/C, for the output on which they differ most."""

    def by_feature(values: Array) -> Array:
        return jax.ops.segment_sum(values.T, feature, len(categorical))[feature].T

    G, C = sums[1 : 1 + 2 * len(smoothing)].reshape(2, len(smoothing), -1)
    excess = G - C * jnp.where(by_feature(C) > 0, by_feature(G) / by_feature(C), 0)
    ratio = excess / (jnp.maximum(C, 0) + smoothing[:, None])
    ratio = jnp.where(jnp.isnan(ratio), 0, ratio)
    key = jnp.take_along_axis(ratio, by_feature(excess * ratio).argmax(0)[None], 0)[0]
    return jnp.lexsort(
        (jnp.where(categorical[feature], jnp.where(sums[0] > 0, key, jnp.inf), 0), feature)
    )


def _run_within_features(sums: Array, feature_of_tile: Array) -> Array:
    tiles = sums.reshape(*sums.shape[:2], -1, TILE)
    within = tiles @ jnp.triu(jnp.ones((TILE, TILE)))

    def carry_over(before: Array, tile: tuple[Array, Array]) -> tuple[Array, Array]:
        tile_total, continues = tile
        before = jnp.where(continues, before, 0)
        return before + tile_total, before

    continues = feature_of_tile == jnp.roll(feature_of_tile, 1)
    totals = jnp.moveaxis(within[..., -1], 2, 0)
    _, before = lax.scan(carry_over, jnp.zeros(sums.shape[:2]), (totals, continues))
    return (within + jnp.moveaxis(before, 0, 2)[..., None]).reshape(sums.shape)


def select_rows(chosen: Array) -> tuple[Array, Array]:
    """The indices of the chosen rows, padded with zeros, and how many they are."""
    return jnp.nonzero(chosen, size=len(chosen))[0].astype(jnp.int32), chosen.sum(dtype=jnp.int32)


def _goes_right(rule: Rule, split: Array, by_column: Array, rows: Array) -> Array:
    bins = by_column[rule.feature[split], rows].astype(jnp.int32)
    above = jnp.where(bins == 0, ~rule.missing_left[split], bins > rule.threshold[split])
    if not rule.subset.shape[1]:
        return above
    inside = (rule.subset[split, bins // 32] >> (bins % 32).astype(jnp.uint32)) & 1
    return jnp.where(rule.threshold[split] < 0, inside == 0, above)


def partition(
    rule: Rule, by_column: Array, order: Array, start: Array, count: Array
) -> tuple[Array, Array]:
    """Stably move the rows that go left to the front of each `order[start:start + count]`, and count them."""
    size = _block(order)
    lane = jnp.arange(size, dtype=jnp.int32)

    def split_node(arrays: tuple[Array, Array], node: Array) -> tuple[tuple[Array, Array], Array]:
        first, end = start[node], start[node] + count[node]

        def separate(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            spare, lefts, rights = state
            position = first + block * size + lane
            rows = order[position]
            right = _goes_right(rule, node, by_column, rows) & (position < end)
            seen = jnp.cumsum(right, dtype=jnp.int32)
            to = jnp.where(right, end - rights - seen, first + lefts + lane - seen)
            spare = spare.at[jnp.where(position < end, to, len(spare))].set(rows, mode="drop")
            return spare, lefts + jnp.minimum(size, end - position[0]) - seen[-1], rights + seen[-1]

        def copy_back(block: Array, order: Array) -> Array:
            position = first + block * size + lane
            source = jnp.where(
                position < first + lefts, position, end - 1 - (position - first - lefts)
            )
            return order.at[jnp.where(position < end, position, len(order))].set(
                spare[source], mode="drop"
            )

        order, spare = arrays
        zero, blocks = jnp.int32(0), -(-count[node] // size)
        spare, lefts, _ = lax.fori_loop(zero, blocks, separate, (spare, zero, zero))
        return (lax.fori_loop(zero, blocks, copy_back, order), spare), lefts

    (order, _), lefts = lax.scan(split_node, (order, jnp.empty_like(order)), jnp.arange(len(start)))
    return order, lefts


def _walk(rule: Rule, children: Array, root: Array, by_column: Array) -> Array:
    rows = jnp.arange(by_column.shape[1])

    def descend(at: Array) -> Array:
        split = jnp.maximum(at, 0)
        side = _goes_right(rule, split, by_column, rows).astype(jnp.int32)
        return jnp.where(at < 0, at, children[split, side])

    return ~lax.while_loop(lambda at: jnp.any(at >= 0), descend, jnp.full(len(rows), root))


def _link(parent: Array, leaf_offset: Array, n_splits: Array, n_leaves: int) -> tuple[Array, Array]:
    """Each split's two children, and the node at the top of each leaf's line of descent.

    A node is a split's index, or the complement of a leaf's.
    """

    def join(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        children, top = state
        split = n_splits - 1 - i
        left, right = parent[split], split + 1 + leaf_offset[split]
        return children.at[split].set(jnp.stack([top[left], top[right]])), top.at[left].set(split)

    state = jnp.zeros((len(parent), 2), jnp.int32), ~jnp.arange(n_leaves, dtype=jnp.int32)
    return lax.fori_loop(jnp.int32(0), n_splits, join, state)


def find_leaves(tree: Tree, by_column: Array) -> Array:
    """Each row's leaf."""
    children, top = _link(
        tree.parent, jnp.zeros_like(tree.parent), tree.n_splits, len(tree.parent) + 1
    )
    return _walk(tree.rule, children, top[0], by_column)


def sum_trees(trees: Trees, coefficients: Array, by_column: Array, n_outputs: int) -> Array:
    """Σ coefficient · tree, as [outputs, rows]."""
    tree = jnp.searchsorted(trees.offsets[1:], jnp.arange(len(trees.parent)), side="right").astype(
        jnp.int32
    )
    children, top = _link(
        trees.parent + trees.offsets[tree] + tree, tree, trees.offsets[-1], len(trees.value)
    )

    def add(i: Array, scores: Array) -> Array:
        t = wanted[i]
        leaf = _walk(trees.rule, children, top[trees.offsets[t] + t], by_column)
        outputs = trees.output[t] + jnp.arange(trees.value.shape[1])
        return scores.at[outputs].add(coefficients[t] * trees.value[leaf].T)

    scores = jnp.zeros((n_outputs, by_column.shape[1]), trees.value.dtype)
    wanted, count = select_rows(coefficients != 0)
    return lax.fori_loop(0, count, add, scores)


def total(values: Array, squared: bool = False) -> Array:
    """Sums in float64 of values [channels, rows] or their squares, in an order that threads cannot change."""
    values = values.astype(jnp.float64) ** 2 if squared else values
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % _LANES))).reshape(
        len(values), -1, _LANES
    )
    lanes = lax.fori_loop(
        0, padded.shape[1], lambda i, sums: sums + padded[:, i], jnp.zeros((len(values), _LANES))
    )
    return leaf_sums(jnp.zeros(_LANES, jnp.int32), [lanes], 1)[:, 0]


def leaf_sums(leaf: Array, arrays: list[Array], n_leaves: int) -> Array:
    """Sums [channels, leaves] in float64 of arrays [channels, rows]. A row whose leaf is −1 is left out."""
    return jax.ops.segment_sum(jnp.concatenate(arrays).astype(jnp.float64).T, leaf, n_leaves).T
