"""Learns a loss's own parameters, with the scores held still.

optax is imported only where it is used, because that is slow and few losses have parameters.
"""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.core.objective import Objective, PyTree

if TYPE_CHECKING:
    import optax

FIRST_STEP_SIZE = 0.01
SUM_ROUNDING = 2.0**-46  # of the loss; a smaller fall would depend on the order of the sum
NOISE_MARGIN = 8  # a fall in the loss counts if it is this many times the rounding that it adds


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A user's optax optimiser, or by default Rprop.

    Rprop reads only the gradient's signs and finds each parameter's step size, so it needs no
    tuning. Only those sizes are kept from round to round.
    """

    given: "optax.GradientTransformation | None" = None

    def first_state(self, params: PyTree) -> PyTree:
        if self.given is None:
            return jax.tree.map(lambda x: np.full(x.shape, FIRST_STEP_SIZE, x.dtype), params)
        return jax.tree.map(np.asarray, self.given.init(params))

    def resume(self, kept: PyTree, params: PyTree) -> PyTree:
        """The state for a round's first step, from what `keep` gave in the last round."""
        if self.given is not None:
            return kept
        # The scores have moved, so steps that had shrunk to nothing must be long enough to follow.
        sizes = jax.tree.map(lambda size, x: jnp.maximum(size, 1e-3 * abs(x) + 1e-6), kept, params)
        return _rprop().init(params)._replace(step_sizes=sizes)

    def keep(self, state: PyTree) -> PyTree:
        return state.step_sizes if self.given is None else state

    def step(
        self, gradient: PyTree, state: PyTree, params: PyTree, **line_search: PyTree
    ) -> tuple[PyTree, PyTree]:
        """The new parameters and state."""
        import optax

        if self.given is None:
            signs = jax.tree.map(lambda x: jnp.nan_to_num(jnp.sign(x)), gradient)
            # The state holds this step's update; the one that optax returns is a step behind.
            _, state = _rprop().update(signs, state)
            return optax.tree.sub(params, state.prev_updates), state
        given = optax.with_extra_args_support(self.given)
        updates, new = given.update(gradient, state, params, grad=gradient, **line_search)
        return optax.apply_updates(params, updates), optax.tree.cast_like(new, state)


def _rprop() -> "optax.GradientTransformation":
    import optax

    return optax.scale_by_rprop(
        FIRST_STEP_SIZE, eta_minus=0.5, eta_plus=1.3, min_step_size=1e-12, max_step_size=1e12
    )


class LearntParams(NamedTuple):
    params: PyTree
    optimizer_state: PyTree
    losses: Array  # [units], at these parameters


def learn(
    objective: Objective, scores: Array, optimizer: Optimizer, state: PyTree, steps: Array
) -> LearntParams:
    """The best parameters met in some steps from the objective's own, so the loss never rises.

    Where a parameter's best value is infinite, a formula's terms grow until they cancel to noise,
    as in gammaln(y + r) − gammaln(r). So each point's rounding is measured, and one that adds more
    than it gains counts as outside the loss's domain.
    """
    import optax

    weight = objective.weight if objective.unit_weight is None else objective.unit_weight
    nudge = 1 + 4 * jnp.finfo(scores.dtype).eps

    def losses_at(params: PyTree) -> Array:
        return dataclasses.replace(objective, params=params).losses(scores)

    def evaluate(params: PyTree) -> tuple[Array, PyTree]:
        """Each unit's loss, and the gradient of their mean."""
        losses, pull_back = jax.vjp(losses_at, params)
        share = weight / objective.kernels.total(weight)
        (gradient,) = pull_back(share.astype(losses.dtype))
        return losses, jax.tree.map(objective.kernels.psum, gradient)

    def mean(losses: Array) -> Array:
        return (objective.total(losses) / objective.kernels.total(weight)).astype(losses.dtype)

    @jax.custom_jvp
    def mean_loss(params: PyTree) -> Array:
        """For optimisers with a line search. Autodiff cannot pass the sum over the devices."""
        return mean(losses_at(params))

    @mean_loss.defjvp
    def _(point: tuple[PyTree], direction: tuple[PyTree]) -> tuple[Array, Array]:
        losses, gradient = evaluate(*point)
        return mean(losses), optax.tree.vdot(gradient, *direction)

    def rounding(params: PyTree, losses: Array) -> Array:
        return objective.total(abs(losses_at(optax.tree.scale(nudge, params)) - losses))

    def step(index: Array, carry: tuple[PyTree, PyTree, LearntParams, Array]) -> tuple[PyTree, ...]:
        params, state, best, best_noise = carry
        losses, gradient = evaluate(params)
        noise = rounding(params, losses)
        best_noise = jnp.where(index == 0, noise, best_noise)
        fall = objective.total(best.losses) - objective.total(losses)
        least_fall = SUM_ROUNDING * abs(objective.total(best.losses))
        least_fall += NOISE_MARGIN * jnp.maximum(noise - best_noise, 0)
        better = jnp.isfinite(fall) & (fall > least_fall)
        # Outside the loss's domain, the way down is back towards the best point.
        inside = better | (jnp.isfinite(fall) & ((noise <= 4 * best_noise) | (-fall > 100 * noise)))
        gradient = optax.tree.where(inside, gradient, optax.tree.sub(params, best.params))
        moved, state = optimizer.step(
            gradient, state, params, value=mean(losses), value_fn=mean_loss
        )
        kept = optax.tree.where(better, (params, losses), (best.params, best.losses))
        best = LearntParams(kept[0], state, kept[1])
        return moved, state, best, jnp.where(better, noise, best_noise)

    params = objective.params
    state = optimizer.resume(state, params)
    start = LearntParams(params, state, objective.losses(scores))
    best = lax.fori_loop(0, steps, step, (params, state, start, jnp.zeros(())))[2]
    return best._replace(optimizer_state=optimizer.keep(best.optimizer_state))
