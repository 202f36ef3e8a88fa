"""From histograms to cuts, in pure JAX.

Every cell of every node has a place in the list, which holds NaN if the cell is no cut. So no shape
depends on the data.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.layout import (
    MISSING_LEFT,
    MISSING_RIGHT,
    MISSING_UNSEEN,
    TILE,
    Bins,
    CutRequest,
    Cuts,
)


def cuts_of_histograms(
    bins: Bins, histograms: Array, request: CutRequest, pool: Array, channels: int, tiles: int
) -> tuple[Cuts, Array]:
    """The cuts of histograms [nodes, cells, lanes], and the pool with those that are to be kept."""
    nodes, features = request.allowed.shape
    histograms = _subtract_from_parents(histograms, request, pool)
    pool = pool.at[request.slot].set(histograms, mode="drop", wrap_negative_indices=False)

    first_cell = jnp.arange(0, bins.cells, TILE, dtype=jnp.int32)  # of each tile
    feature = jnp.searchsorted(bins.offsets[1:-1], first_cell, "right", method="scan_unrolled")
    feature = feature.astype(jnp.int32)
    position = (first_cell - bins.offsets[feature])[:, None] + jnp.arange(TILE, dtype=jnp.int32)
    sums = jnp.moveaxis(histograms[..., :channels], 2, 0)  # [channels, nodes, cells]

    rank, n_categories = jnp.zeros((nodes, 0), jnp.int32), jnp.zeros((nodes, features), jnp.int32)
    numeric = jnp.ones(len(feature), bool)
    if bins.categorical is not None:
        numeric = ~bins.categorical[feature]
        sums, rank, n_categories = _sort_categories(sums, bins, jnp.repeat(feature, TILE), request)

    # A numeric feature's missing values stay out of its running sums, to be added on either side.
    missing = jnp.where(numeric, sums[:, :, bins.offsets[feature]], 0)[..., None]
    sums = sums.reshape(channels, nodes, -1, TILE)
    sums = jnp.where(numeric[:, None] & (position == 0), 0, sums)
    running = running_sums(sums, position)
    present = running[:, :, bins.offsets[feature + 1] // TILE - 1, -1:]
    total = present + missing

    is_cut = (sums[0] > 0) & request.allowed[:, feature, None]
    has_missing = missing[0] > 0
    lefts = [_only_cuts(running + missing, total, is_cut, request.min_rows)]
    labels = [3 * position + jnp.where(has_missing, MISSING_LEFT, MISSING_UNSEEN)]
    if bins.has_missing:
        # The cut that parts missing values from all others holds for bins that the node lacks, too.
        threshold = jnp.where(running[0] == present[0], bins.n_bins[feature, None], position)
        lefts.append(_only_cuts(running, total, is_cut & has_missing, request.min_rows))
        labels.append(3 * threshold + MISSING_RIGHT)

    owner = jnp.arange(nodes, dtype=jnp.int32)[:, None] * features + feature
    cuts = Cuts(
        left=_join_tiles(lefts, 1, tiles),
        total=_join_tiles([total[..., 0]] * len(lefts), 1, tiles),
        owner=_join_tiles([owner] * len(lefts), 0, tiles),
        label=_join_tiles(labels, 0, tiles).astype(jnp.int32),
        n_tiles=jnp.int32(len(lefts) * owner.size),
        rank=rank,
        n_categories=n_categories,
    )
    return cuts, pool


def best_cuts(cuts: Cuts, scores: Array, tolerance: float) -> tuple[Array, Array]:
    """For each node and feature, the top score and the index of the lowest label that is near."""
    owners, tile = cuts.n_categories.size, jnp.arange(len(scores), dtype=jnp.int32)
    owner = jnp.where(tile < cuts.n_tiles, cuts.owner, owners)  # a segment operation drops these
    top = jax.ops.segment_max(scores.max(1), owner, owners)
    near = (scores >= (top - tolerance * abs(top))[owner, None]) & (scores > -jnp.inf)

    # The label goes in the high bits, so the least key holds the lowest label's index.
    index = TILE * tile[:, None] + jnp.arange(TILE)
    no_key = jnp.iinfo(jnp.int64).max
    key = jnp.where(near, (cuts.label.astype(jnp.int64) << 32) + index, no_key)
    least = jax.ops.segment_min(key.min(1), owner, owners)
    index = jnp.where(least == no_key, 0, least & 0xFFFFFFFF).astype(jnp.int32)
    return top.reshape(cuts.n_categories.shape), index.reshape(cuts.n_categories.shape)


def _subtract_from_parents(histograms: Array, request: CutRequest, pool: Array) -> Array:
    """Replaces the histogram of each node that asks for it by its parent's less its sibling's."""
    sibling = jnp.arange(len(histograms)) ^ 1
    difference = pool[request.slot] - histograms[sibling]
    difference = jnp.where(difference[..., :1] > 0, difference, 0)  # no rounding in an empty bin
    return jnp.where(request.subtract[:, None, None], difference, histograms)


def _sort_categories(
    sums: Array, bins: Bins, feature: Array, request: CutRequest
) -> tuple[Array, Array, Array]:
    """The sums with each categorical feature's cells in order; `Cuts.rank`; `Cuts.n_categories`.

    `feature` is that of each cell.
    """
    assert bins.categorical is not None
    order_of_nodes = jax.vmap(category_order, (1, None, None, None))
    order = order_of_nodes(sums, feature, bins.categorical, request.smoothing)
    seen = bins.categorical[feature] & (sums[0] > 0) & request.allowed[:, feature]
    rank = jnp.where(seen, jnp.argsort(order).astype(jnp.int32) - bins.offsets[feature], -1)
    n_categories = jax.ops.segment_sum(seen.T.astype(jnp.int32), feature, len(bins.n_bins)).T
    return jnp.take_along_axis(sums, order[None], axis=2), rank, n_categories


def category_order(sums: Array, feature: Array, categorical: Array, smoothing: Array) -> Array:
    """One node's cells, with each feature's categories sorted by their smoothed G/C.

    With several outputs, it sorts by the one on which the categories differ most. Categories with
    no rows come last.
    """

    def over_feature(values: Array) -> Array:
        return jax.ops.segment_sum(values.T, feature, len(categorical))[feature].T

    G, C = sums[1 : 1 + 2 * len(smoothing)].reshape(2, len(smoothing), -1)
    excess = G - C * jnp.where(over_feature(C) > 0, over_feature(G) / over_feature(C), 0)
    ratio = excess / (jnp.maximum(C, 0) + smoothing[:, None])
    ratio = jnp.where(jnp.isnan(ratio), 0, ratio)
    output = over_feature(excess * ratio).argmax(0)
    key = jnp.take_along_axis(ratio, output[None], 0)[0]
    key = jnp.where(sums[0] > 0, key, jnp.inf)
    return jnp.lexsort((jnp.where(categorical[feature], key, 0), feature))


def running_sums(sums: Array, position: Array) -> Array:
    """Cumulative sums along the cells [..., tiles, TILE], which start again at each feature.

    `position` is that of each cell in its feature.
    """
    lane, tile = jnp.arange(TILE), jnp.arange(len(position))
    within_tile = sum(jnp.where(lane >= i, sums[..., i, None], 0) for i in range(TILE))
    tiles_before = position[:, 0] // TILE

    def earlier(values: Array, distance: Array | int) -> Array:
        return jnp.where(tiles_before >= distance, values[..., tile - distance], 0)

    def double(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        distance, totals = carry
        return 2 * distance, totals + earlier(totals, distance)

    # The scan of Hillis and Steele, over the tiles' totals.
    longest, first = tiles_before.max(), (jnp.int32(1), sums.sum(-1))
    _, totals = lax.while_loop(lambda carry: carry[0] < longest, double, first)
    return within_tile + earlier(totals, 1)[..., None]


def _only_cuts(left: Array, total: Array, is_cut: Array, min_rows: Array) -> Array:
    """`left`, with NaN where there is no cut or one side has too few rows."""
    enough_rows = (left[0] >= min_rows) & (total[0] - left[0] >= min_rows)
    return jnp.where(is_cut & enough_rows, left, jnp.nan)


def _join_tiles(arrays: list[Array], axis: int, tiles: int) -> Array:
    """Makes one axis of `tiles` tiles from arrays with nodes on `axis` and tiles on the next."""
    joined = lax.collapse(jnp.concatenate(arrays, axis), axis, axis + 2)
    padding = [(0, 0)] * joined.ndim
    padding[axis] = (0, tiles - joined.shape[axis])
    return jnp.pad(joined, padding)
