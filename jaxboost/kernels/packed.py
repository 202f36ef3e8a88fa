"""A row's g and curvature rounded into one integer, which a CPU adds to a histogram faster than doubles."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_STEPS = 256  # in a typical row's value
_FEWEST_STEPS = 4
_MOST_G, _MOST_C = 2**11 - 1, 2**12 - 1  # so that 8,192 rows' sums and their count fit in 64 bits


class Packed(NamedTuple):
    words: Array  # int32[rows]: g's steps · 2¹⁶ + curvature's; 0 for a row that is left as it is
    steps: Array  # float64[2]: their sizes


def pack(g: Array, c: Array, typical_g: Array, typical_c: Array) -> Packed:
    """Rows too large for a word, or so small that rounding would blur them, are left exact.

    So no value is off by more than a seventh of itself, however unlike the others it is. If `typical_g` is 0,
    no row is packed.
    """
    # With few bits, so that the order in which the typical values were summed decides nothing.
    scales = lax.reduce_precision(
        _STEPS / jnp.stack([typical_g, typical_c]), exponent_bits=11, mantissa_bits=16
    )
    g_steps, c_steps = (
        jnp.rint(x * scale.astype(x.dtype)) for x, scale in zip((g, c), scales, strict=True)
    )
    fits = ((abs(g_steps) >= _FEWEST_STEPS) | (g == 0)) & (abs(g_steps) <= _MOST_G)
    fits &= (c_steps >= _FEWEST_STEPS) & (c_steps <= _MOST_C)
    words = (g_steps.astype(jnp.int32) << 16) + c_steps.astype(jnp.int32)
    return Packed(jnp.where(fits, words, 0), jnp.nan_to_num(1 / scales, posinf=0))


def unpack(packed: Packed, g: Array, c: Array) -> tuple[Array, Array]:
    """g and c, with the packed rows' values in place of their own."""
    words, (g_step, c_step) = packed
    return jnp.where(words == 0, g, (words >> 16) * g_step), jnp.where(
        words == 0, c, (words & 0xFFFF) * c_step
    )
