"""Gradient quantisation: a histogram adds small integers faster than doubles."""

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.layout import Quantized

TYPICAL_STEPS = 256  # in a typical row's value
MIN_STEPS = 4
# With these, the sums of 8,192 rows and their count fit in 64 bits.
MAX_G_STEPS = 2**11 - 1
MAX_CURVATURE_STEPS = 2**12 - 1


def quantize(
    g: Array, c: Array, typical_g: Array, typical_c: Array, typical_steps: int = TYPICAL_STEPS
) -> Quantized:
    """Rounds g and the curvature c [rows] to whole steps.

    Rows that are too large for a word, or so small that rounding would blur them, stay exact. So
    no value is off by more than a seventh of itself, however unlike the others it is. If
    `typical_g` is 0, every row stays exact.
    """
    scales = typical_steps / jnp.stack([typical_g, typical_c])
    # With few bits, the order in which the typical values were summed decides nothing.
    scales = lax.reduce_precision(scales, exponent_bits=11, mantissa_bits=16)
    g_steps = jnp.rint(g * scales[0].astype(g.dtype))
    c_steps = jnp.rint(c * scales[1].astype(c.dtype))
    fits = ((abs(g_steps) >= MIN_STEPS) | (g == 0)) & (abs(g_steps) <= MAX_G_STEPS)
    fits &= (c_steps >= MIN_STEPS) & (c_steps <= MAX_CURVATURE_STEPS)
    words = (g_steps.astype(jnp.int32) << 16) + c_steps.astype(jnp.int32)
    return Quantized(jnp.where(fits, words, 0), jnp.nan_to_num(1 / scales, posinf=0))


def dequantize(quantized: Quantized, g: Array, c: Array) -> tuple[Array, Array]:
    """g and c, with the rounded rows' values in place of their own."""
    words, (g_step, c_step) = quantized
    exact = words == 0
    return jnp.where(exact, g, (words >> 16) * g_step), jnp.where(
        exact, c, (words & 0xFFFF) * c_step
    )
