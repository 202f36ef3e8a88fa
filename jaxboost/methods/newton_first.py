"""Spares "auto" most of its searches on a smooth loss whose rows interact, which is costly to read.

Steps get shorter as a fit goes on. So once a search has confirmed Newton's leaves, later rounds
take their shrunk step first, and judge them by the loss after it, which they need anyway. They
search again whenever that loss is not what the leaves promised.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.learner import Leaves
from jaxboost.core.method import Proposal, Round, Step, finite
from jaxboost.kernels.fusion import zeros_unless
from jaxboost.methods.safe import (
    WOLFE,
    newton_model,
    safe_leaves,
    safe_step,
    slack_of,
    whole_step_length,
)

SEARCHED = "auto_searched"  # in `history`: 1 if the round searched, which `replay` follows


def newton_first(round: Round, leaves: Leaves) -> Step:
    """Stands for `safe_leaves` and then `safe_step`, for one output."""
    round, rate, one = _with_finite_g(round), round.learning_rate, jnp.ones(())
    model = newton_model(round, leaves)
    slope = jnp.sum(model.G * model.step)
    ridge = jnp.sum(round.lambda_h[:, None] * model.step**2)
    allowed = WOLFE * slack_of(round) * abs(slope)

    def take_newton() -> tuple[Step, Array]:
        # The parabola slope·t + ½·curvature·t² that meets the loss's change at t = rate.
        step = Proposal(round, leaves, model.step, one).take(one)
        curvature = 2 * (step.change - rate * slope) / rate**2
        slope_left = slope + curvature + ridge  # at t = 1, for the strong Wolfe condition
        return step, (abs(slope_left) <= allowed) & (step.change <= 0)

    def search() -> Step:
        length = whole_step_length(round, leaves, model.step)
        step = safe_step(Proposal(round, leaves, length * model.step, one))
        return step._replace(state=step.state._replace(step_length=length))

    rounding = jnp.finfo(round.scores.dtype).eps * abs(round.objective.total(round.losses))
    is_measurable = 2 * rounding / rate**2 < allowed
    # If λ sets the step, the loss may be straight as far as the shrunk step, and turn just after.
    follows_curvature = ridge < abs(slope) / 2
    is_worth_trying = (round.state.step_length == 1) & is_measurable & follows_curvature
    newton, confirmed = zeros_unless(is_worth_trying, take_newton)
    step = lax.cond(confirmed, lambda: newton, search)
    return step._replace(diagnostics={SEARCHED: (~confirmed).astype(float)})


def recorded_leaves(searched: Array, round: Round, leaves: Leaves) -> Array:
    """The leaves of a round of `newton_first` that is known to have `searched`, or not."""
    return lax.cond(
        searched > 0,
        lambda: safe_leaves(round, leaves),
        lambda: newton_model(_with_finite_g(round), leaves).step,
    )


def _with_finite_g(round: Round) -> Round:
    return dataclasses.replace(round, g=finite(round.g))
