"""Functions whose values and derivatives keep their precision at any argument."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.objectives.logarithm import log, log1p, log1p_of_fraction

Pair = tuple[Array, Array]

_SAFE_POWER = 80  # eˣ is a normal float32 for |x| up to this


@jax.custom_jvp
def log_cosh(x: Array) -> Array:
    near_zero = log1p(2 * jnp.sinh(jnp.clip(x, -20, 20) / 2) ** 2)
    return jnp.where(abs(x) < 20, near_zero, abs(x) - math.log(2))


log_cosh.defjvps(lambda tangent, _, x: tangent * jnp.tanh(x))


@jax.custom_jvp
def logaddexp(a: Array, b: Array) -> Array:
    """JAX's own takes its slopes from its value, which is slower and rounds the smaller away."""
    gap = a - b
    total = jnp.maximum(a, b) + log1p_of_fraction(jnp.exp(-abs(gap)))
    # The gap is NaN if either is, or if they are the same infinity.
    return jnp.where(jnp.isnan(gap), a + b, total)


@logaddexp.defjvp
def _logaddexp_jvp(primals: Pair, tangents: Pair) -> Pair:
    a, b = primals
    share_a, share_b = _shares(a - b)
    return logaddexp(a, b), share_a * tangents[0] + share_b * tangents[1]


@jax.custom_jvp
def _shares(x: Array) -> Pair:
    """sigmoid(x) and sigmoid(−x), from one exponential."""
    small = jnp.exp(-abs(jnp.where(jnp.isnan(x), 0, x)))  # two equal infinities share alike
    larger = 1 / (1 + small)
    return jnp.where(x > 0, larger, small * larger), jnp.where(x > 0, small * larger, larger)


@_shares.defjvp
def _shares_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    p, q = _shares(*primals)
    return (p, q), (p * q * tangents[0], -p * q * tangents[0])


def softplus(x: Array) -> Array:
    return logaddexp(x, jnp.zeros_like(x))


def log_add_scaled_exp(a: Array, b: Array, x: Array) -> Array:
    """log(a + b·eˣ). Where the second term is the larger, it is x + log(b + a·e⁻ˣ)."""
    large, exponential = _smaller_exponential(a, b, x)
    inside = jnp.where(large, b + a * exponential, a + b * exponential)
    return jnp.where(large, x, 0) + log(inside)


def log1p_scaled_exp(b: Array, x: Array) -> Array:
    """log(1 + b·eˣ), likewise."""
    large, exponential = _smaller_exponential(jnp.ones_like(b), b, x)
    if_large = x + log(jnp.where(large, b + exponential, 1))
    return jnp.where(large, if_large, log1p(jnp.where(large, 0, b * exponential)))


def _smaller_exponential(a: Array, b: Array, x: Array) -> Pair:
    """Whether b·eˣ outweighs a; and e⁻ˣ if it does, or else eˣ."""
    crossing = log(abs(lax.stop_gradient(jnp.divide(a, b))))
    large = x > jnp.maximum(crossing, -_SAFE_POWER)
    return large, jnp.exp(jnp.where(large, -x, x))
