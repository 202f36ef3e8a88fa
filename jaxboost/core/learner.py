"""The two halves of a base learner: a grower finds its shape, and a learner fits its values."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import GrownTree
from jaxboost.core.method import Basis, Method, Round
from jaxboost.core.objective import PyTree
from jaxboost.kernels.interface import Kernels

Rule = TypeVar("Rule", bound=Callable[..., Array])


class Grower(Protocol):
    """`grow.TreeGrower`; or for `replay`, one that looks a model's trees up."""

    def grow(self, criterion: Criterion, sampled: Array, index: Array, k: Array) -> GrownTree:
        """Tree k of round `index`."""


class Learner(Protocol):
    """`TreeLearner`, or a linear one."""

    def basis(self, round: Round, trees: GrownTree) -> Basis: ...

    def fit(self, method: Method, round: Round, basis: PyTree) -> Array:
        """The values [outputs, leaves] of one of the round's trees."""


@dataclasses.dataclass(frozen=True)
class Leaves:
    """One tree's leaves; or in a `Proposal` and for `joint_leaves`, those of all a round's trees.

    Arrays over leaves have a fixed length, `capacity`. The leaves past `count` hold no rows.
    """

    trees: GrownTree  # with a first axis over the trees
    weight: Array  # [trees, leaves]: W
    sampled: Array
    kernels: Kernels

    @property
    def capacity(self) -> int:
        return self.weight.shape[1]

    @property
    def count(self) -> Array:
        return self.trees.tree.n_splits.max() + 1

    def sum(self, *arrays: Array) -> tuple[Array, ...]:
        """For each array [..., rows], its float64 sums [..., leaves] over the sampled rows.

        With several trees, the arrays' first axis goes with them.
        """

        def one_tree(leaf: Array, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
            return tuple(self.kernels.leaf_sums(leaf, self.sampled, arrays, self.capacity))

        arrays = tuple(map(jnp.asarray, arrays))
        if len(self.weight) == 1:
            return one_tree(self.trees.leaf[0], arrays)
        return self.kernels.map_trees(one_tree, self.trees.leaf, arrays)

    def spread(self, values: Array, dtype: DTypeLike | None = None) -> Array:
        """Each row's value [outputs, rows], from the leaves' [outputs, leaves]."""
        if jnp.shape(values)[1:] != (self.capacity,):
            raise ValueError(f"leaves.spread takes [outputs, leaves]; got {jnp.shape(values)}.")
        return spread(jnp.asarray(values, dtype), self.trees.leaf)

    def of_tree(self, k: Array) -> Self:
        if len(self.weight) == 1:
            return self
        trees, weight = jax.tree.map(lambda x: x[k][None], (self.trees, self.weight))
        return dataclasses.replace(self, trees=trees, weight=weight)


def spread(values: Array, leaf: Array) -> Array:
    """values[k, leaf[k]] for each output k, where one tree's `leaf` [1, rows] serves them all."""
    first = values.shape[1] * jnp.arange(len(values), dtype=leaf.dtype)[:, None]
    return (
        values.ravel().at[first + leaf].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeLearner:
    def basis(self, round: Round, trees: GrownTree) -> Leaves:
        kernels, capacity = round.objective.kernels, trees.gain.shape[1] + 1

        def weigh_leaves(leaf: Array) -> Array:
            return kernels.leaf_sums(leaf, round.sampled, [round.objective.weight], capacity)[0]

        return Leaves(trees, kernels.map_trees(weigh_leaves, trees.leaf), round.sampled, kernels)

    def fit(self, method: Method, round: Round, leaves: Leaves) -> Array:
        in_use = jnp.arange(leaves.capacity) <= leaves.trees.tree.n_splits[:, None]
        return jnp.where(in_use, method.leaf(round, leaves), 0)


def joint_leaves(rule: Rule) -> Rule:
    """Marks a leaf rule as one that is called once a round, with every output and every tree."""
    rule.joint = True  # type: ignore[attr-defined]
    return rule
