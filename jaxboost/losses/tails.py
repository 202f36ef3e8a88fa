"""An exponential that stays finite, for losses with an exponential tail."""

import math

import jax.numpy as jnp
from jax import Array, lax


def exp(x: Array) -> Array:
    """eˣ up to the square root of the largest float (x = 44 in float32, 354 in float64), then its tangent."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    limit = math.log(jnp.finfo(x.dtype).max) / 2
    beyond = (
        lax.stop_gradient(x) > limit
    )  # the slopes agree there, so the engine need not watch for a seam
    return jnp.exp(jnp.where(beyond, limit, x)) * jnp.where(beyond, 1 + x - limit, 1)
