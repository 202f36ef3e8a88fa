"""What a boosting method is, and what its rules get to see."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.backends import Kernels
from jaxboost.methods.design import Design
from jaxboost.objectives.objective import Objective
from jaxboost.search import Probe, Ray
from jaxboost.trees.criterion import Criterion


@dataclasses.dataclass(frozen=True)
class Round:
    """One tree's view of a round. Its outputs are the tree's own: one, unless the leaves are vectors.

    Rows outside the round's sample have g = h = w = 0.
    """

    g: Array  # [outputs, rows]
    h: Array  # [outputs, rows], or [outputs, outputs, rows] with hessian="full"
    w: Array  # [outputs, rows]: the row weights, the same for each output
    lambda_w: Array  # [outputs]: λ as it stands beside W
    lambda_h: Array  # [outputs]: λ as it stands beside H, and in ½λv²
    learning_rate: Array
    stride: Array  # [outputs]: the typical size of the last round's leaves, before shrinkage
    index: Array  # of the round, from 0
    state: Any  # the method's own

    kernels: Kernels
    objective: Objective
    scores: Array  # [all outputs, rows]: where the derivatives were taken
    losses: Array  # [units], at those scores
    outputs: Array  # int32[outputs]: the tree's outputs among all
    sampled: Array  # bool[rows]
    sampled_units: Array  # bool[units]
    first_minimum: Callable[[Probe, Ray], Array]

    def sum(self, values: Array) -> Array:
        """Sums over the rows of values [outputs, rows], with the same bits on any number of threads."""
        return self.kernels.total(values)

    def mean(self, values: Array) -> Array:
        """Σ values / Σ w for each output, from values [outputs, rows] that are weighted as g and h are."""
        return self.sum(values) / self.sum(self.w[:1])

    def total(self, losses: Array) -> Array:
        """The sum of values [units] over the sample."""
        return self.kernels.total(jnp.where(self.sampled_units, losses, 0)[None])[0]

    def widen(self, change: Array) -> Array:
        """A change to the tree's outputs, as one to all outputs."""
        change = change.astype(self.scores.dtype)
        if len(change) == len(self.scores):
            return change
        return jnp.where(jnp.arange(len(self.scores))[:, None] == self.outputs, change, 0)

    def only(self, k: Array) -> Self:
        """The same round, for the k-th of its outputs alone."""
        if len(self.g) == 1 and self.h.ndim == 2:
            return self
        names = ("g", "w", "lambda_w", "lambda_h", "stride", "outputs")
        own: dict[str, Any] = {
            name: lax.dynamic_slice_in_dim(getattr(self, name), k, 1) for name in names
        }
        return dataclasses.replace(
            self, **own, h=(self.h[k] if self.h.ndim == 2 else self.h[k, k])[None]
        )

    def moved_to(self, scores: Array) -> Self:
        """The same round with its derivatives taken at other scores [all outputs, rows]."""
        objective = self.objective
        if len(self.g) < len(scores):
            derivatives = objective.derivatives_in(self.outputs[0], scores)
        else:
            derivatives = objective.derivatives(scores, self.h.ndim == 3)
        g, h = (jnp.where(self.sampled, part, 0) for part in derivatives)
        return dataclasses.replace(self, g=g, h=h, scores=scores, losses=objective.losses(scores))


@dataclasses.dataclass(frozen=True)
class Leaves:
    """A grown tree's leaves. Arrays over them have a fixed length; those past `count` hold no rows."""

    kernels: Kernels
    index: Array  # int32[rows]: each row's leaf
    sampled_index: Array  # the same, with −1 for rows outside the sample
    count: Array
    capacity: int

    def sum(self, *arrays: Array) -> tuple[Array, ...]:
        """For each array [..., rows], its float64 sums [..., leaves] over the sampled rows."""
        dtype = jnp.result_type(*arrays, jnp.float32)
        flat = [array.reshape(-1, array.shape[-1]).astype(dtype) for array in arrays]
        sums, parts = self.kernels.leaf_sums(self.sampled_index, flat, self.capacity), []
        for array, channels in zip(arrays, flat, strict=True):
            parts.append(sums[: len(channels)].reshape(*array.shape[:-1], -1))
            sums = sums[len(channels) :]
        return tuple(parts)

    def spread(self, values: Array) -> Array:
        """Each row's value [outputs, rows], from the leaves' [outputs, leaves]."""
        return values.at[:, self.index].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Step(NamedTuple):
    """The outcome of a round. Get one from `Proposal.take`; a rule may `_replace` its last two fields."""

    rho: Array  # 0 rejects the tree
    losses: Array  # [units]
    change: Array  # in the sample's summed loss; NaN if any row's loss is not finite
    state: Any  # the method's, for the next round
    diagnostics: Mapping[str, Array]  # scalars for `history`


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A round's trees, before they are added."""

    round: Round  # with all the outputs
    direction: Array  # [outputs, rows]: the trees' values, not yet shrunk
    rho: Array  # from the line search, or 1

    def scores(self, rho: Array) -> Array:
        size = (self.round.learning_rate * rho).astype(self.direction.dtype)
        return self.round.scores + jnp.where(rho == 0, 0, size * self.direction)

    def take(self, rho: Array | float) -> Step:
        """What adding learning_rate · ρ · trees would do."""
        round, rho = self.round, jnp.asarray(rho, float)
        losses = jnp.where(rho == 0, round.losses, round.objective.losses(self.scores(rho)))
        # Rows outside the sample count 0 · difference, so that they still pass on a NaN or an infinity.
        change = round.kernels.total((round.sampled_units * (losses - round.losses))[None])[0]
        return Step(rho, losses, jnp.where(jnp.isfinite(change), change, jnp.nan), round.state, {})


def full_step(proposal: Proposal) -> Step:
    """Add the trees as proposed, whatever that does."""
    return proposal.take(proposal.rho)


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to boost. The rules are pure JAX functions, which run inside the jitted round.

    Args:
        split: gives the rows' statistics that a tree is grown on.
        leaf: gives the leaves' values, as [outputs, leaves].
        step: chooses ρ, and the method's next state.
        state: a pytree of numbers, which rules read as `round.state`. It is traced, so it also suits
            settings that are to be swept without compiling again.
        momentum: gives m from the state. The round then starts from F + m·(F − the previous round's F).
        line: gives a linear learner's coefficients [outputs, terms]; None solves the split rule's system.
        prepare: sees the round with all its outputs, and returns the round that `split` and `leaf` see.
        needs_curvature: whether to refuse a loss whose h is 0 in every row at the start.
    """

    split: Callable[[Round], Criterion]
    leaf: Callable[[Round, Leaves], Array]
    step: Callable[[Proposal], Step] = full_step
    _: dataclasses.KW_ONLY
    state: Any = None
    momentum: Callable[[Any], Array] | None = None
    line: Callable[[Round, Design], Array] | None = None
    prepare: Callable[[Round], Round] | None = None
    needs_curvature: bool = False
    name: str = "custom"
