"""Spares "auto" most of its searches on a smooth loss whose rows interact, which is costly to read.

Steps get shorter as a fit goes on. So once a search has confirmed Newton's leaves, later rounds
take their shrunk step first, and judge them by the loss after it, which they need anyway. They
search again whenever that loss is not what the leaves promised.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.learner import Leaves
from jaxboost.core.method import Proposal, Round, Step, finite
from jaxboost.kernels.fusion import zeros_unless
from jaxboost.methods.exact import Quadratic
from jaxboost.methods.safe import (
    WOLFE,
    newton_model,
    safe_leaves,
    safe_step,
    slack_of,
    whole_step_length,
)

SEARCHED = "auto_searched"  # in `history`: 1 if the round searched, which `replay` follows
REPLAY_LEEWAY = 2  # so that rounding cannot fail a step that passed in training


class Promise(NamedTuple):
    """What the quadratic model says of the loss along t · Newton's step."""

    slope: Array  # at t = 0
    ridge: Array  # the curvature that λ adds
    allowed: Array  # the most slope that may be left at t = 1: the strong Wolfe condition


def newton_first(round: Round, leaves: Leaves) -> Step:
    """Stands for `safe_leaves` and then `safe_step`, for one output."""
    round, one = _with_finite_g(round), jnp.ones(())
    model = newton_model(round, leaves)
    promise = _promise(round, model)

    def take_newton() -> tuple[Step, Array]:
        step = Proposal(round, leaves, model.step, one).take(one)
        return step, (_slope_left(round, promise, step) <= promise.allowed) & (step.change <= 0)

    def search() -> Step:
        length = whole_step_length(round, leaves, model.step)
        step = safe_step(Proposal(round, leaves, length * model.step, one))
        return step._replace(state=step.state._replace(step_length=length))

    rounding = jnp.finfo(round.scores.dtype).eps * abs(round.objective.total(round.losses))
    is_measurable = 2 * rounding / round.learning_rate**2 < promise.allowed
    # If λ sets the step, the loss may be straight as far as the shrunk step, and turn just after.
    follows_curvature = promise.ridge < abs(promise.slope) / 2
    is_worth_trying = (round.state.step_length == 1) & is_measurable & follows_curvature
    newton, confirmed = zeros_unless(is_worth_trying, take_newton)
    step = lax.cond(confirmed, lambda: newton, search)
    return step._replace(diagnostics={SEARCHED: (~confirmed).astype(float)})


def recorded_leaves(searched: Array, round: Round, leaves: Leaves) -> Array:
    """The leaves of a round of `newton_first` that is known to have `searched`, or not.

    New labels or a new rate can make Newton's step too long, so it is tested again.
    """
    round, one = _with_finite_g(round), jnp.ones(())
    model = newton_model(round, leaves)
    promise = _promise(round, model)
    step = Proposal(round, leaves, model.step, one).take(one)
    holds = _slope_left(round, promise, step) <= REPLAY_LEEWAY * promise.allowed
    return lax.cond((searched == 0) & holds, lambda: model.step, lambda: safe_leaves(round, leaves))


def _promise(round: Round, model: Quadratic) -> Promise:
    slope = jnp.sum(model.G * model.step)
    ridge = jnp.sum(round.lambda_h[:, None] * model.step**2)
    return Promise(slope, ridge, WOLFE * slack_of(round) * abs(slope))


def _slope_left(round: Round, promise: Promise, step: Step) -> Array:
    """Its size at t = 1, on the parabola that meets the loss's change at t = rate."""
    rate = round.learning_rate
    curvature = 2 * (step.change - rate * promise.slope) / rate**2
    return abs(promise.slope + curvature + promise.ridge)


def _with_finite_g(round: Round) -> Round:
    return dataclasses.replace(round, g=finite(round.g))
