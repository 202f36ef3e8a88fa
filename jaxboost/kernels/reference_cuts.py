"""From histograms to cuts, in pure JAX. It gives every cell a place, with NaN where it is no cut."""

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
    nodes, features = request.allowed.shape
    difference = pool[request.slot] - histograms[jnp.arange(nodes) ^ 1]
    difference = jnp.where(difference[..., :1] > 0, difference, 0)  # no rounding in an empty bin
    histograms = jnp.where(request.subtract[:, None, None], difference, histograms)
    pool = pool.at[request.slot].set(histograms, mode="drop", wrap_negative_indices=False)

    cell = jnp.arange(bins.cells, dtype=jnp.int32)
    feature = jnp.searchsorted(bins.offsets[1:-1], cell, side="right", method="scan_unrolled")
    sums = jnp.moveaxis(histograms[..., :channels], 2, 0)  # [channels, nodes, cells]
    missing = sums[:, :, bins.offsets[feature]]
    position = cell - bins.offsets[feature]  # a bin, or a category's rank
    rank, n_categories = jnp.zeros((nodes, 0), jnp.int32), jnp.zeros((nodes, features), jnp.int32)
    is_cut = (position > 0) & (sums[0] > 0)
    if bins.categorical is not None:
        categorical = bins.categorical[feature]
        seen = categorical & (sums[0] > 0) & request.allowed[:, feature]
        sort = jax.vmap(_category_order, (1, None, None, None))
        order = sort(sums, feature, bins.categorical, request.smoothing)
        rank = jnp.where(seen, jnp.argsort(order).astype(jnp.int32) - bins.offsets[feature], -1)
        n_categories = jax.ops.segment_sum(seen.T.astype(jnp.int32), feature, features).T
        sums = jnp.take_along_axis(sums, order[None], axis=2)
        missing = jnp.where(categorical, 0, missing)
        is_cut = jnp.where(categorical, sums[0] > 0, is_cut)

    left = _running_sums(sums, feature[::TILE])
    total = left[:, :, bins.offsets[feature + 1] - 1]
    is_cut &= request.allowed[:, feature]
    label = 3 * position + jnp.where(missing[0] > 0, MISSING_LEFT, MISSING_UNSEEN)
    variants = [(left, is_cut, label)]
    if bins.has_missing:
        last = jnp.where(left[0] == total[0], bins.n_bins[feature], position)
        variants.append((left - missing, is_cut & (missing[0] > 0), 3 * last + MISSING_RIGHT))

    def listed(parts: list[Array], *tail: int) -> Array:
        """Arrays [..., nodes, cells or tiles] as one, with an axis of `tiles` tiles."""
        joined = jnp.concatenate(
            [x.reshape(*x.shape[:-2], -1, *tail) for x in parts], -1 - len(tail)
        )
        padding = [(0, 0)] * joined.ndim
        padding[-1 - len(tail)] = (0, tiles - len(variants) * nodes * bins.cells // TILE)
        return jnp.pad(joined, padding)

    def only_cuts(left: Array, is_cut: Array) -> Array:
        enough = (left[0] >= request.min_rows) & (total[0] - left[0] >= request.min_rows)
        return jnp.where(is_cut & enough, left, jnp.nan)

    owner = jnp.arange(nodes, dtype=jnp.int32)[:, None] * features + feature[::TILE]
    cuts = Cuts(
        left=listed([only_cuts(left, is_cut) for left, is_cut, _ in variants], TILE),
        total=listed([total[..., ::TILE]] * len(variants)),
        owner=listed([owner] * len(variants)),
        label=listed([jnp.broadcast_to(x, is_cut.shape) for *_, x in variants], TILE).astype("i4"),
        n_tiles=jnp.int32(len(variants) * nodes * bins.cells // TILE),
        rank=rank,
        n_categories=n_categories,
    )
    return cuts, pool


def best_cuts(cuts: Cuts, scores: Array, tolerance: float) -> tuple[Array, Array]:
    owners, tile = cuts.n_categories.size, jnp.arange(len(scores), dtype=jnp.int32)
    owner = jnp.where(tile < cuts.n_tiles, cuts.owner, owners)  # a segment operation drops these
    top = jax.ops.segment_max(scores.max(1), owner, owners)
    near = (scores >= (top - tolerance * abs(top))[owner, None]) & (scores > -jnp.inf)
    # The label goes in the high bits, so the least key holds the lowest label's index.
    index = TILE * tile[:, None] + jnp.arange(TILE)
    none = jnp.iinfo(jnp.int64).max
    key = jnp.where(near, (cuts.label.astype(jnp.int64) << 32) + index, none)
    least = jax.ops.segment_min(key.min(1), owner, owners)
    index = jnp.where(least == none, 0, least & 0xFFFFFFFF).astype(jnp.int32)
    return top.reshape(cuts.n_categories.shape), index.reshape(cuts.n_categories.shape)


def _category_order(sums: Array, feature: Array, categorical: Array, smoothing: Array) -> Array:
    """One node's cells, with each feature's categories sorted by their smoothed G/C.

    With several outputs, it sorts by the one on which the categories differ most.
    """

    def over_feature(values: Array) -> Array:
        return jax.ops.segment_sum(values.T, feature, len(categorical))[feature].T

    G, C = sums[1 : 1 + 2 * len(smoothing)].reshape(2, len(smoothing), -1)
    excess = G - C * jnp.where(over_feature(C) > 0, over_feature(G) / over_feature(C), 0)
    ratio = excess / (jnp.maximum(C, 0) + smoothing[:, None])
    ratio = jnp.where(jnp.isnan(ratio), 0, ratio)
    key = jnp.take_along_axis(ratio, over_feature(excess * ratio).argmax(0)[None], 0)[0]
    key = jnp.where(sums[0] > 0, key, jnp.inf)
    return jnp.lexsort((jnp.where(categorical[feature], key, 0), feature))


def _running_sums(sums: Array, feature_of_tile: Array) -> Array:
    """Cumulative sums along the cells that start again at each feature."""
    within = sums.reshape(*sums.shape[:2], -1, TILE) @ jnp.triu(jnp.ones((TILE, TILE)))
    tile = jnp.arange(len(feature_of_tile))

    def earlier(values: Array, reach: Array | int) -> Array:
        same = (tile >= reach) & (feature_of_tile[tile - reach] == feature_of_tile)
        return jnp.where(same, values[..., tile - reach], 0)

    # The scan of Hillis and Steele, over the tiles' totals.
    steps = len(tile).bit_length()
    carried = lax.fori_loop(0, steps, lambda i, x: x + earlier(x, 1 << i), within[..., -1])
    return (within + earlier(carried, 1)[..., None]).reshape(sums.shape)
