"""Judges Newton's leaves by the loss after their shrunk step, which a round needs anyway.

The line search would read the loss and its slope at the full step, in passes of its own. Here that
slope is extrapolated instead: along the step, the loss is taken to be the polynomial in t that has
its derivatives at t = 0 and its value at t = learning rate.
"""

import jax.numpy as jnp
from jax import Array

from jaxboost.core.learner import Leaves
from jaxboost.core.line_search import STRAGGLERS
from jaxboost.core.method import Proposal, Round, Step, finite
from jaxboost.kernels.fusion import zeros_unless
from jaxboost.methods.exact import rounding_unit

# Extrapolation magnifies rounding by 1/rate³, so that rate³ must be this many times the floats' ε.
LEAST_CUBED_RATE = 200


def suits_newton_trial(round: Round) -> bool:
    """It needs one output, a smooth loss, and that loss's own h."""
    objective, one_output = round.objective, len(round.scores) == 1 and round.h.ndim == 2
    return one_output and not objective.has_kinks and objective.curvature is None


def try_newton(round: Round, leaves: Leaves, curvature: Array, wolfe: Array) -> tuple[Step, Array]:
    """The step of the leaves −G/(C + λ), and whether they meet the strong Wolfe condition.

    They do not if a derivative or a loss is not finite, or if the rate is too small to tell.
    """
    can_tell = (round.learning_rate**3 > LEAST_CUBED_RATE * rounding_unit(round)) & (wolfe > 0)
    return zeros_unless(can_tell, lambda: _trial(round, leaves, curvature, wolfe))


def _trial(round: Round, leaves: Leaves, curvature: Array, wolfe: Array) -> tuple[Step, Array]:
    objective, rate, reg_lambda = round.objective, round.learning_rate, round.lambda_h[:, None]
    if objective.separable:
        G, C, H, loss = leaves.sum(round.g, curvature, round.h, objective.weigh(round.losses))
    else:
        G, C = leaves.sum(round.g, curvature)
    divisor = finite(C) + reg_lambda
    values = -finite(G) / jnp.where(divisor > 0, divisor, 1)
    has_minimum = jnp.all(jnp.isfinite(C) & ((divisor > 0) | (G == 0)))
    step = Proposal(round, leaves, values, jnp.ones(())).take(1)

    slope, ridge = G * values, reg_lambda * values**2
    if objective.separable:  # a cubic for each leaf
        (new_loss,) = leaves.sum(objective.weigh(step.losses))
        quadratic = H * values**2 / 2
        cubic = (new_loss - loss - rate * slope - rate**2 * quadratic) / rate**3
        slope_left = slope + 2 * quadratic + 3 * cubic + ridge
        noise = 3 * rounding_unit(round) * abs(loss) / rate**3
    else:  # h lacks the terms between rows, so one parabola for the whole tree
        slope = slope.sum()
        quadratic = (step.change - rate * slope) / rate**2
        slope_left, noise = slope + 2 * quadratic + ridge.sum(), jnp.zeros(())

    # As in the search, stragglers may miss the condition. But none may overshoot twofold.
    excess = jnp.maximum(abs(slope_left) - wolfe * abs(slope), 0).sum()
    is_flat_enough = excess <= STRAGGLERS * wolfe * abs(slope).sum()
    stays_near = jnp.all(slope_left <= abs(slope) + noise)
    return step, has_minimum & is_flat_enough & stays_near & (step.change <= 0)
