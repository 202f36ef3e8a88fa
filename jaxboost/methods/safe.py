"""The rules of "auto", which train any loss: kinked, non-convex, flat in places, at any scale."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.core.criterion import Criterion, diagonal
from jaxboost.core.learner import Leaves
from jaxboost.core.method import Proposal, Round, Step, finite, search_step
from jaxboost.kernels.linalg import solve
from jaxboost.methods.exact import quadratic_model, search_leaves
from jaxboost.objectives.rows import TracedRowObjective

CURVATURE_FLOOR = 0.1  # of the mean |h|, added to every row's
WOLFE = 0.45  # over 1/e, the share of the slope that a Newton step leaves on an exponential tail
TOLERANCE = 0.03
MAX_HALVINGS = 12


class AutoState(NamedTuple):
    """What `safe_step` tells the next round's `safe_splits`. Without it they work, less well."""

    leaf_size: Array  # [outputs]: typical of the last round's leaves, before shrinkage


def first_state(scores: np.ndarray) -> AutoState:
    return AutoState(np.zeros(len(scores)))


def safe_splits(round: Round) -> Criterion:
    """Newton's gain on the curvature |h| + 0.1·mean|h|, or on w where that mean is 0.

    With the full Hessian, a row keeps its off-diagonal entries if its matrix is positive definite.
    """
    size = finite(abs(diagonal(round.h)))
    mean = round.mean(size)
    floor = jnp.where(mean > 0, CURVATURE_FLOOR * mean, 1)
    curvature = size + round.w * floor[:, None].astype(size.dtype)
    if round.h.ndim == 3:
        identity = jnp.eye(len(size), dtype=size.dtype)[..., None]
        cross = round.h * (1 - identity)
        definite = jnp.isfinite(solve(cross, curvature, curvature)).all(0)
        curvature = jnp.where(definite, cross, 0) + identity * curvature
    g = finite(_smoothed_gradient(round, size == 0))
    return Criterion(g, curvature, jnp.where(mean > 0, round.lambda_h, round.lambda_w), exact=False)


def _smoothed_gradient(round: Round, no_curvature: Array) -> Array:
    """g; or where a kinked loss is straight, g blended with the slopes a leaf's size to each side.

    With a learning rate under 1, predictions approach a kink but never cross it. By their slopes
    alone, rows that have all but arrived look like rows with far to go, and those would stall in
    the same leaf.
    """
    objective = round.objective
    kinked = isinstance(objective, TracedRowObjective) and objective.loss.has_kinks
    if not (kinked and isinstance(round.state, AutoState)):
        return round.g
    reach = round.state.leaf_size[round.outputs]

    def blended(k: Array) -> Array:
        axis = round.for_output(k).pad_outputs(jnp.ones((1, 1)))
        axis = jnp.broadcast_to(axis, round.scores.shape)
        move = axis * reach[k].astype(axis.dtype)
        up, down = (objective.along(round.scores + side * move, axis)[1] for side in (1, -1))
        return round.g[k] / 2 + objective.weigh(up + down) / 4

    wanted = no_curvature & (reach > 0)[:, None]
    return jnp.where(wanted, lax.map(blended, jnp.arange(len(round.g))), round.g)


def safe_leaves(round: Round, leaves: Leaves) -> Array:
    """The Newton step where the loss confirms it, and else the first minimum of the loss + ½λv².

    Shrinkage throws most of a step away, so the smaller the rate, the looser the search. At rate 1
    it is exact.
    """
    round = dataclasses.replace(round, g=finite(round.g))
    slack = jnp.clip(1 - round.learning_rate, 0, 1)
    wolfe, tolerance = WOLFE * slack, TOLERANCE * slack
    separable = round.objective.separable
    if separable and len(round.g) > 1 and round.h.ndim == 2:
        outputs = jnp.arange(len(round.g))
        return lax.map(lambda k: safe_leaves(round.for_output(k), leaves)[0], outputs)

    size = finite(abs(diagonal(round.h)))
    if not separable:  # one step serves all the leaves, so none may run far ahead
        size += round.w * (CURVATURE_FLOOR * round.mean(size))[:, None].astype(size.dtype)
    model = quadratic_model(round, leaves, size)
    if round.h.ndim == 3:
        (H,) = leaves.sum(finite(round.h))
        # Enough on the diagonal that a singular H, such as softmax's, does not magnify rounding.
        shift = round.lambda_h[:, None] + 1e3 * jnp.finfo(size.dtype).eps * abs(diagonal(H))
        newton = -solve(H, shift, model.G)
        model = model._replace(step=jnp.where(jnp.isfinite(newton).all(0), newton, model.step))
    if separable:
        return search_leaves(round, leaves, model, 0.0, wolfe, tolerance)
    ridge = jnp.sum(round.lambda_h[:, None] * model.step**2)
    return model.step * search_step(round, leaves.spread(model.step), ridge, wolfe, tolerance)


def safe_step(proposal: Proposal) -> Step:
    """Halve ρ until the sample's loss does not rise, and reject the trees if it always does."""
    round, least = proposal.round, proposal.rho / 2**MAX_HALVINGS

    def rises(carry: tuple[Step, Array]) -> Array:
        step, _ = carry
        return ~(step.change <= 0) & (step.rho > 0)

    def attempt(carry: tuple[Step, Array]) -> tuple[Step, Array]:
        _, rho = carry
        rho = jnp.where(rho > least, rho, 0)
        return proposal.take(rho), rho / 2

    one, no_losses = jnp.ones(()), jnp.empty_like(round.losses)
    untried = Step(one, proposal.values, no_losses, one * jnp.inf, round.state, {})
    first = proposal.rho if len(round.g) == 1 else _without_overshoot(proposal, least)
    step, _ = lax.while_loop(rises, attempt, (untried, first))
    return step._replace(state=next_state(proposal))


def next_state(proposal: Proposal) -> AutoState:
    state, weight = proposal.round.state, proposal.leaves.weight
    if not isinstance(state, AutoState) or weight is None:
        return state
    size = abs(proposal.values)
    return AutoState(finite(jnp.sum(weight * size**2, axis=1) / jnp.sum(weight * size, axis=1)))


def _without_overshoot(proposal: Proposal, least: Array) -> Array:
    """Outputs that were fitted apart can overshoot together, so halve ρ while that helps."""

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rho, change, _ = carry
        new = proposal.take(rho / 2).change
        return rho / 2, new, (new < change) & (rho / 2 > least)

    start = 2 * proposal.rho, jnp.array(jnp.inf), jnp.array(True)
    rho, _, _ = lax.while_loop(lambda carry: carry[-1], halve, start)
    return jnp.minimum(2 * rho, proposal.rho)
