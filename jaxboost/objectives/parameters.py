"""Learns a loss's own parameters, with the scores held still."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.core.objective import Objective, PyTree

FIRST_STEP_SIZE = 0.01


class LearntParams(NamedTuple):
    params: PyTree
    step_sizes: PyTree  # the optimiser's, one for each parameter
    losses: Array  # [units], at these parameters


def first_step_sizes(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.full(x.shape, FIRST_STEP_SIZE, x.dtype), params)


def learn(objective: Objective, scores: Array, step_sizes: PyTree, steps: Array) -> LearntParams:
    """The best parameters met in some steps from the objective's own, so the loss never rises."""
    import optax  # slow to import, and few losses have parameters

    # Rprop reads only the gradient's signs and finds each parameter's step size, so nothing needs
    # tuning.
    rprop = optax.scale_by_rprop(
        FIRST_STEP_SIZE, eta_minus=0.5, eta_plus=1.3, min_step_size=1e-12, max_step_size=1e12
    )
    weight = objective.weight if objective.unit_weight is None else objective.unit_weight

    def summed(params: PyTree) -> tuple[Array, Array]:
        losses = dataclasses.replace(objective, params=params).losses(scores)
        return jnp.sum(weight * losses), losses

    def step(_: Array, carry: tuple[PyTree, PyTree, LearntParams]) -> tuple[PyTree, ...]:
        params, optimiser, best = carry
        gradient, losses = jax.grad(summed, has_aux=True)(params)
        gradient = jax.tree.map(objective.kernels.psum, gradient)
        loss, least = objective.total(losses), objective.total(best.losses)
        # Outside the loss's domain, the way down is back towards the best point.
        away = optax.tree.sub(params, best.params)
        gradient = optax.tree.where(jnp.isfinite(loss), gradient, away)
        signs = jax.tree.map(lambda x: jnp.nan_to_num(jnp.sign(x)), gradient)
        # The state holds this step's update; the one that optax returns is a step behind.
        _, optimiser = rprop.update(signs, optimiser)
        better = jnp.isfinite(loss) & (loss < least)
        kept, lowest = optax.tree.where(better, (params, losses), (best.params, best.losses))
        best = LearntParams(kept, optimiser.step_sizes, lowest)
        return optax.tree.sub(params, optimiser.prev_updates), optimiser, best

    # The scores have moved, so steps that had shrunk to nothing must be long enough to follow.
    params = objective.params
    sizes = jax.tree.map(
        lambda size, x: jnp.maximum(size, 1e-3 * abs(x) + 1e-6), step_sizes, params
    )
    optimiser = rprop.init(params)._replace(step_sizes=sizes)
    start = LearntParams(params, sizes, objective.losses(scores))
    return lax.fori_loop(0, steps, step, (params, optimiser, start))[2]
