"""What a method's `grow` rule sees, and the grower that runs such a rule."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import GrownTree, TreeGrower
from jaxboost.kernels.layout import SplitCondition, Tree


@dataclasses.dataclass(frozen=True)
class TreeTask:
    """A tree that is to be grown. It holds nothing of the loss, so growth compiles apart."""

    grower: TreeGrower  # the binned table, the kernels and the options of `fit`
    criterion: Criterion  # from the split rule
    sampled: Array  # bool[rows]
    index: Array  # of the round, from 0
    tree: Array  # its number within the round

    @property
    def n_features(self) -> int:
        return len(self.grower.feature_rank)

    def grow(
        self, features: ArrayLike | None = None, max_depth: ArrayLike | None = None
    ) -> GrownTree:
        """The usual tree, on only the features that a mask marks and to no more than a depth."""
        grower = self.grower
        if features is not None:
            mask = jnp.asarray(features)
            if mask.shape != (self.n_features,) or mask.dtype != bool:
                raise ValueError(
                    f"A grow rule must give features as a mask, bool[{self.n_features}]; got "
                    f"{mask.dtype} of shape {mask.shape}."
                )
            rank = jnp.where(mask, grower.feature_rank, self.n_features)  # which no sample reaches
            grower = dataclasses.replace(grower, feature_rank=rank)
        if max_depth is not None:
            depth = jnp.minimum(grower.max_depth, max_depth).astype(jnp.int32)
            grower = dataclasses.replace(grower, max_depth=depth)
        return grower.grow(self.criterion, self.sampled, self.index, self.tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RuleGrower:
    """A `Grower` that calls a rule. It routes the rows itself, so the rule need not."""

    grower: TreeGrower
    rule: Callable[[TreeTask], GrownTree] = dataclasses.field(metadata={"static": True})

    def grow(self, criterion: Criterion, sampled: Array, index: Array, k: Array) -> GrownTree:
        grower = self.grower
        grown = self.rule(TreeTask(grower, criterion, sampled, index, k))
        _check_shapes(grown, blank_tree(grower))
        tree = _within_bounds(grown.tree, grower)
        return GrownTree(tree, grown.gain, grower.kernels.find_leaves(tree, grower.bins.by_column))


def blank_tree(grower: TreeGrower) -> GrownTree:
    """A tree with no splits, and with room for all that it may have."""
    zeros = jnp.zeros(grower.capacity - 1, jnp.int32)
    subset = jnp.zeros((len(zeros), grower.bins.subset_words), jnp.uint32)
    tree = Tree(SplitCondition(zeros, zeros, zeros > 0, subset), zeros, jnp.int32(0))
    return GrownTree(tree, zeros.astype(float), jnp.zeros(len(grower.bins.by_row), jnp.int32))


def _check_shapes(grown: object, like: GrownTree) -> None:
    if not isinstance(grown, GrownTree):
        raise TypeError(
            f"The method's grow rule must give a GrownTree, as task.grow() does; got {grown!r}."
        )
    found, expected = (
        [f"{jnp.result_type(x)}{list(jnp.shape(x))}" for x in jax.tree.leaves((own.tree, own.gain))]
        for own in (grown, like)
    )
    if found != expected:
        raise ValueError(
            f"The method's grow rule must give a tree and gains of {', '.join(expected)}, as "
            f"task.grow() does; got {', '.join(found)}."
        )


def _within_bounds(tree: Tree, grower: TreeGrower) -> Tree:
    """The native kernels check no index."""
    bins, splits = grower.bins, len(tree.parent)
    feature = jnp.clip(tree.condition.feature, 0, len(bins.n_bins) - 1)
    threshold = jnp.clip(tree.condition.threshold, 1, bins.n_bins[feature])
    if bins.categorical is not None:
        threshold = jnp.where(bins.categorical[feature], -1, threshold)
    return Tree(
        tree.condition._replace(feature=feature, threshold=threshold),
        jnp.clip(tree.parent, 0, jnp.arange(splits, dtype=jnp.int32)),
        jnp.clip(tree.n_splits, 0, splits),
    )
