"""The split finder: scores every cut of every feature for a batch of nodes, and picks each node's best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.data.dataset import Bins
from jaxboost.kernels.layout import TILE, Rule, RunningSums
from jaxboost.trees.criterion import Criterion

_ROUNDING = 1e-12  # of a score, as a share of its size


class Demands(NamedTuple):
    """What a split of this tree must achieve."""

    min_count: Array
    min_curvature: Array
    gamma: Array
    rounding_gain: Array  # what a node with no gradient at all can seem to gain, from the rounding of its ancestors
    level_cost: Array  # counted against a categorical feature for each level, when features compete
    monotone: Array | None  # [features]: +1, −1 or 0


class Bounds(NamedTuple):
    """The values that monotone constraints leave open to each node's descendants."""

    low: Array  # [nodes, outputs]
    high: Array


class Split(NamedTuple):
    rule: Rule
    gain: Array  # less γ; 0 where the node has no split worth taking
    left_count: Array
    right_count: Array
    middle: (
        Array | None
    )  # [nodes, outputs]: between the children's values, under monotone constraints


def best_splits(
    running: RunningSums,
    bins: Bins,
    criterion: Criterion,
    demands: Demands,
    allowed: Array,
    bounds: Bounds | None,
) -> Split:
    """`allowed` [nodes, features] says which features each node may use."""
    channels, nodes, _ = running.sums.shape
    node, feature = jnp.arange(nodes), bins.feature_of_tile
    total = running.sums[:, :, bins.offsets[1] - 1]
    missing = running.sums[:, :, bins.offsets[feature]]
    if bins.categorical is not None:  # there, missing is a level like the others
        missing = jnp.where(bins.categorical[feature], 0, missing)

    # Axes: channel, node, tile, side, cell. Missing values go left on side 0, and right on side 1.
    left = running.sums.reshape(channels, nodes, -1, 1, TILE)
    usable = allowed[:, feature, None, None]
    if bins.has_missing:
        usable &= left[0] > missing[0, ..., None, None]
        left = left - missing[..., None, None] * jnp.arange(2.0)[:, None]
    direction = None if demands.monotone is None else demands.monotone[feature, None, None]
    right = total[..., None, None, None] - left
    scores = _children_score(left, right, usable, criterion, demands, direction, bounds).reshape(
        nodes, len(feature), -1
    )

    # Of cuts that tie to rounding, take the first, so that the order of additions decides nothing.
    parent = _score(total, criterion, bounds)[0]
    tile_best = merit = scores.max(-1)
    if bins.categorical is not None:
        merit -= demands.level_cost * _spare_levels(running.place, bins)
    # No maximum is taken of `tile_best` as it stands, since XLA would take it from all the scores again.
    rounding = abs((_ROUNDING * tile_best).max(-1)) + demands.rounding_gain
    tile = jnp.argmax(merit >= (merit - rounding[:, None]).max(-1, keepdims=True), -1)
    best = tile_best[node, tile]
    side, cell = jnp.divmod(jnp.argmax(scores[node, tile] >= (best - rounding)[:, None], -1), TILE)
    gain = best - parent - demands.gamma

    missing = missing[:, node, tile]
    chosen = running.sums[:, node, tile * TILE + cell] - side * missing
    left_count, right_count = chosen[0], total[0] - chosen[0]
    cut = tile * TILE + cell - bins.offsets[feature[tile]]
    only_missing_right = (side == 1) & (right_count == missing[0])
    rule = Rule(
        feature=feature[tile],
        threshold=jnp.where(only_missing_right, bins.n_bins[feature[tile]], cut).astype(jnp.int32),
        missing_left=jnp.where(missing[0] > 0, side == 0, left_count >= right_count),
        subset=jnp.zeros((nodes, 0), jnp.uint32),
    )
    if bins.categorical is not None:
        rule = _with_subsets(rule, running.place, bins)
    middle = None
    if bounds is not None:
        middle = (
            _score(chosen, criterion, bounds)[1] + _score(total - chosen, criterion, bounds)[1]
        ).T / 2
    return Split(
        rule,
        jnp.where(jnp.isfinite(gain) & (gain > rounding), gain, 0),
        left_count,
        right_count,
        middle,
    )


def _children_score(
    left: Array,
    right: Array,
    valid: Array,
    criterion: Criterion,
    demands: Demands,
    direction: Array | None,
    bounds: Bounds | None,
) -> Array:
    for count, _, C in map(criterion.unpack, (left, right)):
        valid &= (count >= demands.min_count) & (sum(C) >= len(C) * demands.min_curvature)
    (left_score, left_value), (right_score, right_value) = (
        _score(left, criterion, bounds, valid),
        _score(right, criterion, bounds),
    )
    if direction is None:
        return left_score + right_score
    valid &= jnp.all(direction * (right_value - left_value) >= 0, axis=0)
    return jnp.where(valid, left_score + right_score, -jnp.inf)


def _score(
    sums: Array, criterion: Criterion, bounds: Bounds | None, valid: Array | bool = True
) -> tuple[Array, Array]:
    """Nodes' scores and values, less what they lose by keeping within the bounds."""
    _, G, C = criterion.unpack(sums)
    score, value = criterion.node_score(sums, valid), -G / criterion.regularised(C)
    if bounds is None:
        return score, value
    low, high = (jnp.expand_dims(bound.T, range(2, G.ndim)) for bound in bounds)
    bounded = jnp.clip(value, low, high)
    return score - jnp.sum(criterion.regularised(C) * (value - bounded) ** 2, axis=0), bounded


def _spare_levels(place: Array, bins: Bins) -> Array:
    """For each node and tile, the levels of the tile's feature that the node holds, beyond two."""
    in_tile = jnp.sum(place.reshape(len(place), -1, TILE) >= 0, axis=-1)
    in_feature = jax.ops.segment_sum(in_tile.T, bins.feature_of_tile, len(bins.n_bins))
    return jnp.maximum(in_feature[bins.feature_of_tile].T - 2, 0)


def _with_subsets(rule: Rule, place: Array, bins: Bins) -> Rule:
    """Turn cuts in the order of levels into sets of bins. Levels with no rows go where missing does."""
    assert bins.categorical is not None
    categorical, level = bins.categorical[rule.feature], jnp.arange(32 * bins.subset_words)
    place = jnp.take_along_axis(
        place, bins.offsets[rule.feature, None] + level, axis=1, mode="clip"
    )
    seen = (place >= 0) & (level <= bins.n_bins[rule.feature, None])
    before_cut = place <= rule.threshold[:, None]
    missing_left = jnp.where(categorical & seen[:, 0], before_cut[:, 0], rule.missing_left)
    goes_left = jnp.where(seen, before_cut, missing_left[:, None]) & categorical[:, None]
    bits = goes_left.reshape(len(place), -1, 32).astype(jnp.uint32) << jnp.arange(
        32, dtype=jnp.uint32
    )
    return Rule(
        rule.feature,
        jnp.where(categorical, -1, rule.threshold),
        missing_left,
        bits.sum(-1, jnp.uint32),
    )
