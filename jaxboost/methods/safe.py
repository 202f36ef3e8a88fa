"""The rules of "auto", which train any loss: non-smooth, non-convex, flat in places, at any scale."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.methods.protocol import Leaves, Proposal, Round, Step
from jaxboost.methods.searched import finite, quadratic_model, search_leaves, search_step
from jaxboost.objectives.objective import RowObjective
from jaxboost.trees.criterion import Criterion, diagonal, solve

_FLOOR = 0.1  # of the mean |h|, added to every row's
_CONFIRM = 0.45  # over 1/e, the share of the slope that a Newton step leaves on an exponential tail
_TOLERANCE = 0.03
_MOST_HALVINGS = 12


def safe_splits(round: Round) -> Criterion:
    """Newton's gain on the curvature |h| + 0.1·mean|h|, or on w where that mean is 0.

    With the full Hessian, a row keeps its off-diagonal entries if its matrix is then positive definite.
    """
    size = finite(abs(diagonal(round.h)))
    mean = round.mean(size)
    curvature = size + round.w * jnp.where(mean > 0, _FLOOR * mean, 1)[:, None].astype(size.dtype)
    if round.h.ndim == 3:
        identity = jnp.eye(len(size), dtype=size.dtype)[..., None]
        cross = round.h * (1 - identity)
        definite = jnp.isfinite(solve(cross, curvature, curvature)).all(0)
        curvature = jnp.where(definite, cross, 0) + identity * curvature
    g = finite(_sensing_kinks(round, size == 0))
    return Criterion(g, curvature, jnp.where(mean > 0, round.lambda_h, round.lambda_w), exact=False)


def _sensing_kinks(round: Round, straight: Array) -> Array:
    """g, or where the loss is straight, g blended with the slopes one stride to either side.

    Shrunken steps near a kink without ever crossing it. By their slopes alone, rows that have all but
    arrived would never be told from rows with far to go, and those would stall in the same leaf.
    """
    objective = round.objective
    if not (isinstance(objective, RowObjective) and objective.program.has_kinks):
        return round.g

    def around(k: Array) -> Array:
        axis = jnp.broadcast_to(round.only(k).widen(jnp.ones((1, 1))), round.scores.shape)
        reach = axis * round.stride[k].astype(axis.dtype)
        up, down = (objective.along(round.scores + side * reach, axis)[1] for side in (1, -1))
        return round.g[k] / 2 + (up + down) / 4

    straight &= round.sampled & (round.stride > 0)[:, None]
    outputs = jnp.arange(len(round.g))
    return lax.cond(
        straight.any(),
        lambda: jnp.where(straight, lax.map(around, outputs), round.g),
        lambda: round.g,
    )


def safe_leaves(round: Round, leaves: Leaves) -> Array:
    """The Newton step where the loss confirms it, and elsewhere the first minimum of the loss plus ½λv².

    Shrinkage throws most of a step away, so the smaller the rate, the looser the search. At rate 1 it
    is exact.
    """
    round = dataclasses.replace(round, g=finite(round.g))
    slack = jnp.clip(1 - round.learning_rate, 0, 1)
    precision = {"confirm": _CONFIRM * slack, "tolerance": _TOLERANCE * slack}
    separable, vector = round.objective.separable, len(round.g) > 1
    if separable and vector and round.h.ndim == 2:
        return lax.map(lambda k: safe_leaves(round.only(k), leaves)[0], jnp.arange(len(round.g)))

    size = finite(abs(diagonal(round.h)))
    if not separable:  # one step serves all the leaves, so none may run far ahead
        size += round.w * (_FLOOR * round.mean(size))[:, None].astype(size.dtype)
    model = quadratic_model(round, leaves, size)
    if round.h.ndim == 3:
        (H,) = leaves.sum(finite(round.h))
        # Enough on the diagonal that a singular H, such as softmax's, does not magnify rounding.
        shift = round.lambda_h[:, None] + 1e3 * jnp.finfo(size.dtype).eps * abs(diagonal(H))
        newton = -solve(H, shift, model.G)
        model = model._replace(step=jnp.where(jnp.isfinite(newton).all(0), newton, model.step))
    if separable:
        return search_leaves(round, leaves, model, **precision)
    ridge = jnp.sum(round.lambda_h[:, None] * model.step**2)
    return model.step * search_step(round, leaves.spread(model.step), ridge, **precision)


def safe_step(proposal: Proposal) -> Step:
    """Halve ρ until the sample's loss does not rise, and reject the trees if it always does."""
    round, least = proposal.round, proposal.rho / 2**_MOST_HALVINGS

    def attempt(state: tuple[Step, Array]) -> tuple[Step, Array]:
        rho = jnp.where(state[1] > least, state[1], 0)
        return proposal.take(rho), rho / 2

    untried = Step(
        jnp.ones(()), jnp.empty_like(round.losses), jnp.full((), jnp.inf), round.state, {}
    )
    first = proposal.rho if len(round.g) == 1 else _without_overshoot(proposal, least)
    return lax.while_loop(
        lambda state: ~(state[0].change <= 0) & (state[0].rho > 0), attempt, (untried, first)
    )[0]


def _without_overshoot(proposal: Proposal, least: Array) -> Array:
    """Outputs that were fitted apart can overshoot together, so halve ρ for as long as that helps."""

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rho, change = state[0] / 2, state[1]
        return rho, (new := proposal.take(rho).change), (new < change) & (rho > least)

    rho, _, _ = lax.while_loop(
        lambda state: state[2], halve, (2 * proposal.rho, jnp.array(jnp.inf), jnp.array(True))
    )
    return jnp.minimum(2 * rho, proposal.rho)
