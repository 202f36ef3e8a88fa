"""f0 as a differentiable function of the objective."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.methods.searched import finite
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.start import scores_at
from jaxboost.search import Ray, first_minimum

_MOST_STEPS = 50


def refit_constant(objective: Objective, start: Array) -> Array:
    """The minimum reached from `start`. Its derivative is −H⁻¹·dG, and 0 along directions that are flat."""
    still = lax.stop_gradient(objective)

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        constant, _, _, count = state
        return *_descend(still, constant), count + 1

    first = (
        lax.stop_gradient(start),
        jnp.zeros(start.shape * 2, start.dtype),
        jnp.array(True),
        jnp.int32(0),
    )
    constant, inverse, _, _ = lax.while_loop(
        lambda state: state[2] & (state[3] < _MOST_STEPS), step, first
    )
    G = objective.autodiff(scores_at(objective, constant), False)[0].sum(1)
    return constant - inverse @ (G - lax.stop_gradient(G))


def _descend(objective: Objective, constant: Array) -> tuple[Array, Array, Array]:
    """One search along Newton's direction, or the gradient's; H⁻¹ before it; and whether it moved."""

    def gradient(constant: Array) -> tuple[Array, tuple[Array, Array]]:
        g, h = objective.autodiff(scores_at(objective, constant), False)
        return g.sum(1), (g, h)

    def probe(t: Array) -> tuple[Array, Array]:
        scores = scores_at(objective, constant + t * direction)
        value, slope = objective.along(scores, jnp.broadcast_to(direction[:, None], scores.shape))
        return value.sum(), slope.sum()

    H, (g, h) = jax.jacfwd(gradient, has_aux=True)(constant)
    eps, loss = (
        float(jnp.finfo(g.dtype).eps),
        objective.losses(scores_at(objective, constant)).sum(),
    )
    G, size, inverse = g.sum(1), abs(g).sum(1), _inverse(finite(H), finite(abs(h)).sum(1), eps)
    direction = jnp.where(G @ inverse @ G > 0, -inverse @ G, finite(-G * abs(loss) / (size @ size)))
    # Within a coupled loss, rounding builds up across the rows.
    balanced = (abs(G) <= (16 * eps if objective.separable else eps**0.6) * size).all()
    change = (
        first_minimum(probe, Ray(loss, ~balanced * (G @ direction), size @ abs(direction), eps))
        * direction
    )
    moved = (
        abs(change) > 8 * eps * abs(constant)
    ).any()  # less than that would only take it off a kink
    return jnp.where(moved, constant + change, constant), inverse, moved


def _inverse(H: Array, scale: Array, eps: float) -> Array:
    """The pseudo-inverse of H's positive part, where `scale` says what counts as rounding for each output."""
    scale = jnp.sqrt(jnp.where(scale > 0, scale, 1))[:, None]
    sizes, axes = jnp.linalg.eigh(H / scale / scale.T)
    curved, axes = sizes > eps**0.6, axes / scale
    flat = jnp.where(curved, 0, axes)
    axes -= flat @ jnp.linalg.pinv(flat) @ axes
    return axes * jnp.where(curved, 1 / sizes, 0) @ axes.T
