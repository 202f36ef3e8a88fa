"""The rules of "auto", which train any loss: kinked, non-convex, flat in places, at any scale."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.core.criterion import Criterion, diagonal
from jaxboost.core.learner import Leaves, joint_leaves
from jaxboost.core.method import Proposal, Round, Step, finite, search_step
from jaxboost.kernels.linalg import solve
from jaxboost.kernels.loops import eager_loop
from jaxboost.methods.exact import Quadratic, quadratic_model, search_leaves
from jaxboost.methods.output_rates import DISPERSIONS, OUTPUT_SHARES, dispersion_shares
from jaxboost.methods.prepared import follows_prepared_g
from jaxboost.objectives.rows import MANY_OUTPUTS

CURVATURE_FLOOR = 0.1  # of the mean |h|, added to every row's
WOLFE = 0.45  # over 1/e, the share of the slope that a Newton step leaves on an exponential tail
TOLERANCE = 0.03
MAX_HALVINGS = 12
MAX_CUTS = 8


class AutoState(NamedTuple):
    """What one round tells the next. Without it the rules work, less well."""

    leaf_size: Array | np.ndarray  # [outputs]: typical of the last round's leaves, before shrinkage
    step_length: Array | np.ndarray  # from the last search of `newton_first`, or 0 before any


def first_state(scores: np.ndarray) -> AutoState:
    return AutoState(np.zeros(len(scores)), np.zeros(()))


def safe_splits(round: Round) -> Criterion:
    """Newton's gain on the curvature |h| + 0.1·mean|h|, or on w where that mean is 0.

    With the full Hessian, a row keeps its off-diagonal entries if its matrix is positive definite.
    For a dispersion, such as a normal's scale, every row has the mean curvature.
    """
    size = finite(abs(diagonal(round.h)))
    mean = round.mean(size)
    floor = jnp.where(mean > 0, CURVATURE_FLOOR * mean, 1)
    curvature = size + round.w * floor[:, None].astype(size.dtype)
    if DISPERSIONS in round.settings:
        # A dispersion's h grows with the residual, as its g does, and would mask the large ones.
        is_dispersion = round.settings[DISPERSIONS][round.outputs, None] > 0
        even = round.w * (mean + floor)[:, None].astype(size.dtype)
        curvature = jnp.where(is_dispersion, even, curvature)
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
    if not _smooths_kinks(round):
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


@joint_leaves
@follows_prepared_g
def safe_leaves(round: Round, leaves: Leaves) -> Array:
    """The Newton step where the loss confirms it, and else the first minimum of the loss + ½λv².

    Shrinkage throws most of a step away, so the smaller the rate, the looser the search. At rate 1
    it is exact. Many outputs of a smooth loss are checked together; see `_checked_together`.
    """
    round, slack = dataclasses.replace(round, g=finite(round.g)), slack_of(round)
    separable, outputs = round.objective.separable, len(round.g)
    if outputs > 1 and round.h.ndim == 2 and (separable or len(leaves.weight) > 1):
        if separable and outputs >= MANY_OUTPUTS and not round.objective.has_kinks:
            return _checked_together(round, leaves, 1 + slack)
        one_output = lambda k: safe_leaves(round.for_output(k), leaves.of_tree(k))[0]  # noqa: E731
        return lax.map(one_output, jnp.arange(outputs))

    model = newton_model(round, leaves)
    if not separable:
        return model.step * whole_step_length(round, leaves, model.step)
    # A kink is found only by narrowing the bracket, which takes many trials to do closely.
    tolerance = jnp.where(model.curved.all(0), TOLERANCE, WOLFE / 2) * slack
    return search_leaves(round, leaves, model, 0.0, WOLFE * slack, tolerance)


def slack_of(round: Round) -> Array:
    """The share of a step that shrinkage throws away."""
    return jnp.clip(1 - round.learning_rate, 0, 1)


def newton_model(round: Round, leaves: Leaves) -> Quadratic:
    """Its step is Newton's, on |h|. The round's g must be finite."""
    size = finite(abs(diagonal(round.h)))
    if not round.objective.separable:  # one step serves all the leaves, so none may run far ahead
        size += round.w * (CURVATURE_FLOOR * round.mean(size))[:, None].astype(size.dtype)
    model = quadratic_model(round, leaves, size)
    if round.h.ndim == 3:
        (H,) = leaves.sum(finite(round.h))
        # Enough on the diagonal that a singular H, such as softmax's, does not magnify rounding.
        shift = round.lambda_h[:, None] + 1e3 * jnp.finfo(size.dtype).eps * abs(diagonal(H))
        newton = -solve(H, shift, model.G)
        model = model._replace(step=jnp.where(jnp.isfinite(newton).all(0), newton, model.step))
    return model


def whole_step_length(round: Round, leaves: Leaves, values: Array) -> Array:
    """Where rows interact, the one factor for all the values. It is 1 if the loss confirms them."""
    ridge, slack = jnp.sum(round.lambda_h[:, None] * values**2), slack_of(round)
    return search_step(round, leaves.spread(values), ridge, WOLFE * slack, TOLERANCE * slack)


def _checked_together(round: Round, leaves: Leaves, allowance: Array) -> Array:
    """Newton leaves, cut back where they would pass the minimum by more than the `allowance`.

    A search for each of K outputs would cost K² in all. This takes one gradient after the shrunk
    step of them all, and a secant through each leaf's two slopes estimates its minimum.
    """
    objective, rate, reg_lambda = round.objective, round.learning_rate, round.lambda_h[:, None]
    G, H = leaves.sum(round.g, finite(abs(round.h)))
    # With no curvature, start from the Polyak step, loss / |g|.
    polyak = round.mean(abs(round.g)) ** 2 / abs(objective.mean(round.losses))
    curvature = jnp.where(H + reg_lambda > 0, H + reg_lambda, polyak[:, None] * leaves.weight)
    newton = finite(-G / jnp.where(curvature > 0, curvature, jnp.inf))

    def summed(scores: Array) -> tuple[Array, Array]:
        losses = objective.losses(scores)
        return losses.sum(), losses

    def cut_back(values: Array) -> tuple[Array, Array]:
        scores = round.scores + leaves.spread(rate * values, round.scores.dtype)
        g, losses = jax.grad(summed, has_aux=True)(scores)
        # Reverse mode can leak a NaN from the unused branch of a `where`, which is no overshoot.
        g = jnp.where(jnp.isfinite(g), objective.weigh(g), round.g)
        (G_after,) = leaves.sum(jnp.where(jnp.isfinite(losses), g, jnp.nan))
        G_after += reg_lambda * rate * values
        used = jnp.where(jnp.isnan(G_after), 10, 1 - finite(G_after) / jnp.where(G == 0, 1, G))
        uphill = ~(jnp.sum(G_after * values, axis=1) <= 0)
        return values * allowance * rate / jnp.maximum(used, allowance * rate), uphill.any()

    def again(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, overshoots = carry
        return lax.cond(overshoots, cut_back, lambda values: (values, overshoots), values)

    return lax.fori_loop(0, MAX_CUTS, again, (newton, rate > 0))[0]


class Halving(NamedTuple):
    best: Step
    rho: Array  # to try next
    goes_on: Array


def safe_step(proposal: Proposal) -> Step:
    """Halve ρ until the sample's loss does not rise, and reject the trees if it always does.

    Outputs that were fitted apart can overshoot together, so with several it also halves ρ for as
    long as that lowers the loss. A dispersion among them is first slowed; see `dispersion_shares`.
    """
    round, least = proposal.round, proposal.rho / 2**MAX_HALVINGS
    diagnostics = {}
    if DISPERSIONS in round.settings and isinstance(proposal.leaves, Leaves):
        shares = diagnostics[OUTPUT_SHARES] = dispersion_shares(round, proposal.leaves)
        proposal = dataclasses.replace(proposal, values=shares[:, None] * proposal.values)
    several = len(round.g) > 1
    if several:
        total = round.objective.kernels.total
        slope = round.learning_rate * total(finite(round.g), proposal.direction).sum()

    def attempt(old: Halving) -> Halving:
        rho = jnp.where(old.rho > least, old.rho, 0)
        step = proposal.take(rho)
        goes_on = ~(step.change <= 0)
        if several:
            better = ~(old.best.change <= jnp.fmin(step.change, 0))
            # On a parabola, a step that achieves half of the linear fall is not past the minimum.
            goes_on = better & (goes_on | (step.change > slope * rho / 2))
            step = jax.tree.map(lambda new, best: lax.select(better, new, best), step, old.best)
        return Halving(step, rho / 2, goes_on & (rho > 0))

    one = jnp.ones(())
    (no_losses,) = round.objective.kernels.empty([round.losses], [proposal.values])
    untried = Step(one, proposal.values, no_losses, one * jnp.inf, round.state, {})
    end = eager_loop(lambda x: x.goes_on, attempt, Halving(untried, proposal.rho, one > 0))
    return end.best._replace(state=next_state(proposal), diagnostics=diagnostics)


def next_state(proposal: Proposal) -> AutoState:
    state, weight = proposal.round.state, proposal.leaves.weight
    if weight is None or not _smooths_kinks(proposal.round):
        return state
    size = abs(proposal.values)
    first_moment, second_moment = jnp.sum(weight * jnp.stack([size, size**2]), axis=2)
    return state._replace(leaf_size=finite(second_moment / first_moment))


def _smooths_kinks(round: Round) -> bool:
    objective = round.objective
    return objective.separable and objective.has_kinks and isinstance(round.state, AutoState)
