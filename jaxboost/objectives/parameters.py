"""Learns a loss's own parameters, with the scores held still."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxboost.kernels.backends import Kernels
from jaxboost.objectives.objective import Objective
from jaxboost.sharding.sums import across

# Rprop reads only the gradient's signs and finds each parameter's own step size, so nothing needs tuning.
_RPROP = optax.scale_by_rprop(
    0.01, eta_minus=0.5, eta_plus=1.3, min_step_size=1e-12, max_step_size=1e12
)


class Learnt(NamedTuple):
    params: Any
    losses: Array  # [units], at these parameters
    step_sizes: Any


def begin(params: Any, losses: Any) -> Learnt:
    return Learnt(params, losses, _RPROP.init(params).step_sizes)


def learn(
    kernels: Kernels, objective: Objective, scores: Array, start: Learnt, steps: int
) -> Learnt:
    """The best parameters met in some steps from `start`, so that the loss never rises."""

    def summed(params: Any) -> tuple[Array, Array]:
        losses = objective.replace(params=params).losses(scores)
        return losses.sum(), losses

    def step(_: Array, state: tuple[Any, Any, Learnt]) -> tuple[Any, Any, Learnt]:
        params, optimiser, best = state
        gradient, losses = jax.grad(summed, has_aux=True)(params)
        gradient = across(gradient)
        now, least = kernels.total(jnp.stack([losses, best.losses]))
        # Outside the loss's domain, the way down is back towards the best point.
        gradient = optax.tree.where(
            jnp.isfinite(now), gradient, optax.tree.sub(params, best.params)
        )
        # The state holds this step's update; the one that optax returns is a step behind.
        _, optimiser = _RPROP.update(
            jax.tree.map(lambda x: jnp.nan_to_num(jnp.sign(x)), gradient), optimiser
        )
        kept, lowest = optax.tree.where(
            jnp.isfinite(now) & (now < least), (params, losses), best[:2]
        )
        return (
            optax.tree.sub(params, optimiser.prev_updates),
            optimiser,
            Learnt(kept, lowest, optimiser.step_sizes),
        )

    # The scores have moved, so steps that had shrunk to nothing must be long enough to follow.
    sizes = jax.tree.map(
        lambda size, x: jnp.maximum(size, 1e-3 * abs(x) + 1e-6), start.step_sizes, start.params
    )
    optimiser = _RPROP.init(start.params)._replace(step_sizes=sizes)
    return lax.fori_loop(0, steps, step, (start.params, optimiser, start))[2]
