"""An exponential that stays finite, for losses with an exponential tail."""

import math

import jax.numpy as jnp
from jax import Array, lax


def exp(x: Array) -> Array:
    """eˣ up to x = 44 in float32 and x = 354 in float64, and its tangent line beyond."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    limit = math.log(jnp.finfo(x.dtype).max) / 2
    # The slopes agree at the limit. The stop_gradient keeps it from counting as a kink.
    beyond = lax.stop_gradient(x) > limit
    return jnp.exp(jnp.where(beyond, limit, x)) * jnp.where(beyond, 1 + x - limit, 1)
