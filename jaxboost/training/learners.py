"""What a round fits: trees, or linear functions. Each knows its training and its validation rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.data.dataset import Bins
from jaxboost.kernels.backends import Kernels
from jaxboost.kernels.layout import Tree
from jaxboost.methods import Criterion, Design, Leaves, Method, Round
from jaxboost.trees import monotone
from jaxboost.trees.growth import grow
from jaxboost.trees.limits import Limits

# Growth knows nothing of the loss or the method, so all of them share its trace.
_grow_traced_once = jax.jit(grow, static_argnums=0)


class Grown(NamedTuple):
    tree: Tree
    gain: Array  # [splits]
    values: Array  # [outputs, leaves], before shrinkage and ρ
    weight: Array  # [leaves]: W


class Line(NamedTuple):
    values: Array  # [outputs, terms], before shrinkage and ρ


Fit = Callable[[Round, Array], tuple[Any, Array]]
"""(round, seed) → one learner, and its values [outputs, rows]."""


class TreeLearner(NamedTuple):
    bins: Bins
    limits: Limits
    valid: Any  # bins [features, rows], or None

    @property
    def size(self) -> int:
        return self.limits.capacity

    def fitter(self, kernels: Kernels, method: Method, sampled: Array) -> Fit:
        order, count = kernels.select_rows(sampled)
        limits = self.limits

        def fit(round: Round, seed: Array) -> tuple[Grown, Array]:
            criterion = _criterion(method, round)
            grower = grow if criterion.score else _grow_traced_once
            own = dataclasses.replace(limits, packs=limits.packs and not criterion.exact)
            tree, gain = grower(kernels, self.bins, criterion, own, order, count, seed)
            index = kernels.find_leaves(tree, self.bins.by_column)
            leaves = Leaves(
                kernels, index, jnp.where(sampled, index, -1), tree.n_splits + 1, limits.capacity
            )
            (weight,) = leaves.sum(round.w[0])
            values = jnp.where(
                jnp.arange(limits.capacity) < leaves.count, method.leaf(round, leaves), 0
            )
            if limits.monotone is not None:
                values = monotone.enforce(tree, values.astype(jnp.float64), weight, limits.monotone)
            return Grown(tree, gain, values, weight), leaves.spread(
                values.astype(round.scores.dtype)
            )

        return fit

    def validate(self, kernels: Kernels, grown: Grown, dtype: Any) -> Array:
        """The values [outputs, rows] of a round's trees."""
        values = lax.map(
            lambda one: one.values.astype(dtype)[:, kernels.find_leaves(one.tree, self.valid)],
            grown,
        )
        return values.reshape(-1, self.valid.shape[1])

    def stride(self, grown: Grown) -> Array:
        weight = grown.weight[:, None] * abs(grown.values)
        return jnp.nan_to_num(
            jnp.sum(weight * abs(grown.values), -1) / weight.sum(-1), posinf=0
        ).ravel()

    def diagnostics(self, grown: Grown) -> dict[str, Array]:
        return {"n_leaves": (grown.tree.n_splits + 1).mean(dtype=jnp.float64)}


class LinearLearner(NamedTuple):
    design: Design
    valid: Any  # a Design, or None

    @property
    def size(self) -> int:
        return len(self.design.penalty)

    def fitter(self, kernels: Kernels, method: Method, sampled: Array) -> Fit:
        def fit(round: Round, seed: Array) -> tuple[Line, Array]:
            line = method.line
            values = (
                line(round, self.design)
                if line
                else self.design.solve(*_criterion(method, round)[:3])
            )
            return Line(values), self.design.spread(values).astype(round.scores.dtype)

        return fit

    def validate(self, kernels: Kernels, line: Line, dtype: Any) -> Array:
        return self.valid.spread(line.values.reshape(-1, self.size)).astype(dtype)

    def stride(self, line: Line) -> Array:
        return jnp.zeros(line.values.size // self.size)

    def diagnostics(self, line: Line) -> dict[str, Array]:
        return {}


Learner = TreeLearner | LinearLearner


def _criterion(method: Method, round: Round) -> Criterion:
    g, curvature, reg_lambda, score, exact = method.split(round)
    reg_lambda = jnp.broadcast_to(jnp.asarray(reg_lambda, jnp.float64), len(round.g))
    return Criterion(
        g.astype(round.scores.dtype), curvature.astype(round.scores.dtype), reg_lambda, score, exact
    )
