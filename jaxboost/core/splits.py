"""The split finder: scores every cut of some nodes at once, and picks each node's best."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxboost.core.criterion import Criterion
from jaxboost.core.monotone import Bounds, bounded_score
from jaxboost.kernels.fusion import unfused
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.layout import MISSING_LEFT, MISSING_UNSEEN, TILE, Bins, Cuts, SplitCondition
from jaxboost.kernels.subsets import with_subsets

BLOCK_TILES = 512  # scored in one trip of a loop, so that the time follows the number of cuts
WIDE_FEATURES = 256  # from here there are cuts enough for larger blocks
TIE = 1e-12  # scores this close, relative to their size, differ only by rounding


class SplitConstraints(NamedTuple):
    min_curvature: Array  # of each child
    gamma: Array
    rounding_gain: Array  # what a node with no gradient can seem to gain, from rounding
    category_cost: Array  # counted against a feature for each category past two, when they compete
    monotone: Array | None  # [outputs or 1, features]: +1, −1 or 0


class Splits(NamedTuple):
    """One for each node."""

    condition: SplitCondition
    gain: Array  # 0 where the node has no split worth taking
    left_count: Array
    right_count: Array
    middle: Array | None  # [nodes, outputs]: between the children's values, if monotone

    @classmethod
    def blank(cls, bins: Bins, bounds: Bounds | None) -> Self:
        """One split of zeros, which shows each field's shape and type."""
        index, number = jnp.zeros(1, jnp.int32), jnp.zeros(1)
        subset = jnp.zeros((1, bins.subset_words), jnp.uint32)
        condition = SplitCondition(index, index, index > 0, subset)
        return cls(condition, number, number, number, None if bounds is None else bounds.low)


def best_splits(
    kernels: Kernels,
    cuts: Cuts,
    bins: Bins,
    criterion: Criterion,
    constraints: SplitConstraints,
    bounds: Bounds | None,
) -> Splits:
    """For each node, the cut with the largest gain.

        gain = G_L²/(C_L + λ) + G_R²/(C_R + λ) − G²/(C + λ) − γ

    G and C are the sums of g and of the curvature over the left child, the right child and the
    node. With C = H this is twice the fall in the loss's quadratic model, as in XGBoost (Chen and
    Guestrin, 2016, equation 7). Ties go to the first feature and the lowest threshold. When
    features are compared, one with many categories pays for the gain that it would find by chance.
    """
    scores = score_cuts(kernels, cuts, criterion, constraints, bounds)
    best, index = kernels.best_cuts(cuts, scores, TIE)  # for each node and feature

    merit = best - constraints.category_cost * jnp.maximum(cuts.n_categories - 2, 0)
    top = merit.max(1, keepdims=True)
    rounding = TIE * abs(top) + constraints.rounding_gain
    feature = jnp.argmax(merit >= top - rounding, axis=1).astype(jnp.int32)
    node = jnp.arange(len(feature))
    tile, offset = jnp.divmod(index[node, feature], TILE)

    left, total = cuts.left[:, tile, offset], cuts.total[:, tile]
    right = total - left
    gain = best[node, feature] - bounded_score(criterion, total, bounds)[0] - constraints.gamma
    gain = jnp.where(jnp.isfinite(gain) & (gain > rounding[:, 0]), gain, 0)

    threshold, missing = jnp.divmod(cuts.label[tile, offset], 3)
    missing_left = jnp.where(
        missing == MISSING_UNSEEN, left[0] >= right[0], missing == MISSING_LEFT
    )
    no_subsets = jnp.zeros((len(node), 0), jnp.uint32)
    condition = SplitCondition(feature, threshold, missing_left, no_subsets)
    if bins.categorical is not None:
        condition = with_subsets(condition, cuts.rank, bins, gain > 0, kernels.lists_every_cell)
    middle = None
    if bounds is not None:
        values = [bounded_score(criterion, child, bounds)[1] for child in (left, right)]
        middle = (values[0] + values[1]).T / 2
    return Splits(condition, gain, left[0], right[0], middle)


def score_cuts(
    kernels: Kernels,
    cuts: Cuts,
    criterion: Criterion,
    constraints: SplitConstraints,
    bounds: Bounds | None,
) -> Array:
    """score(left) + score(right) for every cut, in tiles of TILE cuts; −∞ if it is not allowed."""

    def score_block(first: Array | int, size: int) -> Array:
        left = lax.dynamic_slice_in_dim(cuts.left, first, size, axis=1)
        right = lax.dynamic_slice_in_dim(cuts.total, first, size, axis=1)[..., None] - left
        owner = lax.dynamic_slice_in_dim(cuts.owner, first, size)[:, None]
        node, feature = jnp.divmod(owner, cuts.n_categories.shape[1])
        own_bounds = None if bounds is None else Bounds(bounds.low[node], bounds.high[node])
        left_score, left_value = bounded_score(criterion, left, own_bounds)
        right_score, right_value = bounded_score(criterion, right, own_bounds)

        allowed = jnp.isfinite(left_score + right_score)
        for _, _, C in map(criterion.unpack, (left, right)):
            allowed &= sum(C) >= len(C) * constraints.min_curvature
        if constraints.monotone is not None:
            rise = right_value - left_value
            allowed &= jnp.all(constraints.monotone[:, feature] * rise >= 0, 0)
        return jnp.where(allowed, left_score + right_score, -jnp.inf)

    if kernels.lists_every_cell:  # blocks would save nothing, and cost a GPU many launches
        return score_block(0, len(cuts.label))

    # A last block that would pass the end is moved back, both to be read and to be written.
    is_wide = cuts.n_categories.shape[1] >= WIDE_FEATURES
    size = min(4 * BLOCK_TILES if is_wide else BLOCK_TILES, len(cuts.label))

    def write_block(block: Array, scores: Array) -> Array:
        own = unfused(lambda: score_block(block * size, size), block)
        return lax.dynamic_update_slice_in_dim(scores, own, block * size, axis=0)

    (scores,) = kernels.empty([ShapeDtypeStruct(cuts.label.shape, jnp.float64)], [cuts.n_tiles])
    return lax.fori_loop(0, -(-cuts.n_tiles // size), write_block, scores)
