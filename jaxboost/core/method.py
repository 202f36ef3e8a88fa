"""What a boosting method is, and what its rules get to see."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array, lax, random
from jax.typing import DTypeLike

from jaxboost.core.criterion import Criterion
from jaxboost.core.line_search import Start
from jaxboost.core.objective import Objective, PyTree
from jaxboost.core.sampling import fold_in


@dataclasses.dataclass(frozen=True)
class Round:
    """A round, as one tree sees it: its outputs are the tree's own, one unless leaves are vectors.

    Rows outside the round's sample have g = h = w = 0.
    """

    g: Array  # [outputs, rows], weighted
    h: Array  # the same, or [outputs, outputs, rows] with hessian="full"
    w: Array  # [outputs, rows]: the row weights, the same for each output
    lambda_w: Array  # [outputs]: the λ in −G/(W+λ)
    lambda_h: Array  # [outputs]: the λ in −G/(H+λ) and in ½λv²
    learning_rate: Array
    index: Array  # of the round, from 0
    state: PyTree  # the method's own
    key: Array  # a JAX random key that follows `random_state` and the round
    scores: Array  # [all outputs, rows]: where the derivatives were taken
    sampled: Array  # bool[rows]
    outputs: Array  # int32[outputs]: the tree's outputs among all
    objective: Objective  # the loss on the sample, for rules that evaluate it
    losses: Array  # [units], at `scores`
    settings: Mapping[str, Array]  # the method's
    row_index: PyTree  # int32[rows]: numbers the rows of all devices; None for a named method
    g_changed: bool = False  # whether `prepare` has replaced the loss's g

    def uniform(self, key: Array) -> Array:
        """A number in (0, 1) for each row, which does not depend on the device that holds it."""
        seeds = random.key_data(key)
        bits = fold_in(fold_in(seeds[0], self.row_index), seeds[1])
        return ((bits >> 9).astype(self.scores.dtype) + 0.5) / 2**23

    def sum(self, values: Array) -> Array:
        """Sums values [..., rows] over the sampled rows, with the same bits on any threads."""
        if jnp.shape(values)[-1:] != self.sampled.shape:
            raise ValueError(
                f"round.sum and round.mean take values whose last axis is the rows, as in g's "
                f"{self.g.shape}; got shape {jnp.shape(values)}."
            )
        return self.objective.kernels.total(jnp.where(self.sampled, values, False))

    def mean(self, values: Array) -> Array:
        """Σ values / Σ w, for values that are weighted as g and h are."""
        return self.sum(values) / self.objective.kernels.total(self.w[0])

    def for_output(self, k: Array) -> Self:
        """The same round, for the k-th of its outputs alone."""
        if len(self.g) == 1 and self.h.ndim == 2:
            return self
        names = ("g", "w", "lambda_w", "lambda_h", "outputs")
        own: PyTree = {name: lax.dynamic_slice_in_dim(getattr(self, name), k, 1) for name in names}
        h = self.h[k] if self.h.ndim == 2 else self.h[k, k]
        return dataclasses.replace(self, h=h[None], **own)

    def at(self, scores: Array) -> Self:
        """The same round, with its derivatives taken at other scores [all outputs, rows]."""
        if len(self.g) < len(scores):
            g, h = self.objective.derivatives_of_output(self.outputs[0], scores)
        else:
            g, h = self.objective.derivatives(scores, "full" if self.h.ndim == 3 else "diagonal")
        losses = self.objective.losses(scores)
        return dataclasses.replace(self, g=g, h=h, scores=scores, losses=losses)

    def pad_outputs(self, change: Array) -> Array:
        """A change [outputs, rows] to the tree's outputs, as one to all outputs."""
        change = change.astype(self.scores.dtype)
        if len(change) == len(self.scores):
            return change
        return jnp.where(jnp.arange(len(self.scores))[:, None] == self.outputs, change, 0)


class Basis(Protocol):
    """What a round's values multiply: the trees' `Leaves`, or the features of a linear learner."""

    @property
    def weight(self) -> Array | None: ...

    def of_tree(self, k: Array) -> Self: ...

    def spread(self, values: Array, dtype: DTypeLike | None = None) -> Array: ...


class Step(NamedTuple):
    """A round's outcome, from `Proposal.take`. A rule may `_replace` its last two fields."""

    rho: Array  # 0 rejects the trees
    values: Array  # those of the proposal that was taken
    losses: Array  # [units], after the step
    change: Array  # in the sample's summed loss; NaN if any row's loss is not finite
    state: PyTree  # the method's, for the next round
    diagnostics: Mapping[str, Array]  # for `model.history`


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A round's trees, before they are added."""

    round: Round  # with all the outputs
    leaves: Basis
    values: Array  # [outputs, leaves], not yet shrunk
    rho: Array  # from the line search, or 1

    @property
    def direction(self) -> Array:
        """The trees' values by row, as [outputs, rows]."""
        return self.leaves.spread(self.values, self.round.scores.dtype)

    def scores(self, rho: Array | float) -> Array:
        """F + learning_rate · ρ · trees."""
        steps = increments(self.values, self.round.learning_rate, jnp.asarray(rho))
        return self.round.scores + self.leaves.spread(steps, self.round.scores.dtype)

    def take(self, rho: Array | float) -> Step:
        """What a step of ρ would do to the loss. ρ is one number, or one for each output."""
        round, rho = self.round, jnp.asarray(rho, float)
        losses = jnp.where(rho.any(), round.objective.losses(self.scores(rho)), round.losses)
        change = round.objective.total(losses) - round.objective.total(round.losses)
        change = jnp.where(jnp.isfinite(change), change, jnp.nan)
        return Step(rho, self.values, losses, change, round.state, {})


def increments(values: Array, rate: Array, rho: Array) -> Array:
    """What each leaf adds to the scores. A rejected tree adds 0, even if its values are NaN."""
    if rho.size not in (1, len(values)):
        raise ValueError(f"A step rule's rho must be one number or {len(values)}; got {rho.shape}.")
    rho = rho.reshape(-1, 1) if rho.ndim else rho
    return jnp.where(rho == 0, 0, rate * rho * values)


def full_step(proposal: Proposal) -> Step:
    """Add the trees as proposed, whatever that does."""
    return proposal.take(proposal.rho)


def search_step(
    round: Round,
    direction: Array,
    ridge: Array | float = 0.0,
    wolfe: Array | float = 0.0,
    tolerance: Array | float = 0.0,
) -> Array:
    """The line search: the first minimum over ρ ≥ 0 of Σ w·L(y, F + ρ · direction) + ½·ridge·ρ².

    `direction` is [outputs, rows], and ρ is NaN if it is not finite. By default the minimum is
    found to rounding; `line_search.Start` explains the last two arguments.
    """
    objective, wide = round.objective, round.pad_outputs(direction)

    def probe(rho: Array) -> tuple[Array, Array]:
        losses, slopes = objective.along(round.scores + rho.astype(wide.dtype) * wide, wide)
        return objective.total(losses) + ridge * rho**2 / 2, objective.total(slopes) + ridge * rho

    slopes = finite(round.g) * direction.astype(wide.dtype)
    slope, size = round.sum(slopes).sum(), round.sum(abs(slopes)).sum()
    eps = float(jnp.finfo(wide.dtype).eps)
    curved = jnp.asarray(wolfe) > 0  # an exact search has no model to trust at ρ = 1
    start = Start(objective.total(round.losses), slope, size, eps, curved, wolfe, tolerance)
    return jnp.where(jnp.isfinite(size), objective.first_minimum(probe, start), jnp.nan)


def finite(values: Array) -> Array:
    """With 0 in place of NaN and infinity."""
    return jnp.where(jnp.isfinite(values), values, 0)


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to boost, as a few pure functions. docs/write-a-method.md has examples.

    Args:
        split: `split(round)` gives the rows' statistics that a tree is grown on.
        leaf: `leaf(round, leaves)` gives the leaves' values, as [outputs, leaves].
        step: `step(proposal)` chooses ρ, and the method's next state.
        state: a pytree of numbers, which rules read as `round.state`; or a function that makes one
            from zeros of the scores' shape, [outputs, rows].
        settings: named numbers, which rules read as `round.settings` and `past.settings`. Like the
            state they are traced, so they can be swept without compiling again.
        sample: `sample(round)` gives a multiplier for each row's weight; 0 leaves the row out.
        grow: `grow(task)` gives a tree; see `TreeTask`. None follows `grow_policy`.
        drop: `drop(past)` says which earlier rounds a round does not see; see `Past`.
        reweight: `reweight(past)` gives a factor for each round so far, after each round.
        momentum: gives m from the state. A round then starts from F + m·(F − the last round's F).
        line: `line(round, design)` gives a linear learner's coefficients [outputs, terms]. None
            solves the split rule's system.
        prepare: sees the round with all its outputs, and returns the one for `split` and `leaf`.
        needs_curvature: whether to refuse a loss whose h is 0 in every row at the start.
        exact_h: if False, h may be an unbiased estimate where the outputs are many.
    """

    split: Callable[[Round], Criterion]
    leaf: Callable[..., Array]
    step: Callable[[Proposal], Step] = full_step
    _: dataclasses.KW_ONLY
    state: PyTree = None
    settings: Mapping[str, float] | None = None
    sample: Callable[[Round], Array] | None = None
    grow: Callable[..., PyTree] | None = None
    drop: Callable[..., PyTree] | None = None
    reweight: Callable[..., PyTree] | None = None
    momentum: Callable[[PyTree], Array] | None = None
    line: Callable[..., Array] | None = None
    prepare: Callable[[Round], Round] | None = None
    needs_curvature: bool = False
    exact_h: bool = True
    name: str = "custom"
