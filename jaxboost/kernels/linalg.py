"""Many small linear systems at once."""

import jax.numpy as jnp
from jax import Array, lax


def solve(C: Array, shift: Array, G: Array) -> Array:
    """(C + diag(shift))⁻¹G for C [K, K, …] and G [K, …]; NaN unless that is positive definite.

    This is Gauss-Jordan elimination. As of JAX 0.10, batched LAPACK calls wait on XLA's thread
    pool from inside it, and two of them at once can deadlock a small pool.
    """
    output = jnp.arange(len(G)).reshape(-1, *[1] * G.ndim)

    def eliminate(k: Array, system: Array) -> Array:
        row = system[k] / jnp.where(system[k, k] > 0, system[k, k], jnp.nan)
        return jnp.where(output == k, row, system - system[:, k, None] * row)

    shifted = C + jnp.where(output == output.swapaxes(0, 1), shift, 0)
    return lax.fori_loop(0, len(G), eliminate, jnp.concatenate([shifted, G[:, None]], axis=1))[
        :, -1
    ]
