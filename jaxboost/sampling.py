"""Sampling without replacement, in which each item learns its fate from its index alone."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

_SWAPS = 16


def mix(seed: ArrayLike, salt: ArrayLike) -> Array:
    """A new uint32 seed that depends on every bit of the two."""
    x = jnp.asarray(seed).astype(jnp.uint32) ^ (
        jnp.asarray(salt).astype(jnp.uint32) + 1
    ) * jnp.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def draw(index: Array, population: Array, size: Array, seed: Array) -> Array:
    """New indices for the items 0…population−1, of which those under `size` are a random sample.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway. It needs no sort, which XLA does
    slowly, and it does no work when the sample is everything. `seed` broadcasts against `index`.
    """

    def swap(step: Array, index: Array) -> Array:
        key = mix(seed, step)
        partner = (key % jnp.maximum(population, 1).astype(jnp.uint32)).astype(jnp.int32) - index
        partner = jnp.where(partner < 0, partner + population, partner)
        swaps = (
            (mix(key, jnp.maximum(index, partner)) >> 31 == 1) & (index >= 0) & (index < population)
        )
        return jnp.where(swaps, partner, index)

    index = jnp.broadcast_to(index, jnp.broadcast_shapes(index.shape, seed.shape))
    return lax.fori_loop(0, jnp.where(size < population, _SWAPS, 0), swap, index)
