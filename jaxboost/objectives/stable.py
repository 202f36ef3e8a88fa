"""Functions whose values and derivatives keep their precision at any argument."""

import math

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def log_cosh(x: Array) -> Array:
    near = jnp.log1p(2 * jnp.sinh(jnp.clip(x, -20, 20) / 2) ** 2)
    return jnp.where(abs(x) < 20, near, abs(x) - math.log(2))


log_cosh.defjvps(lambda tangent, _, x: tangent * jnp.tanh(x))


@jax.custom_jvp
def logaddexp(a: Array, b: Array) -> Array:
    """JAX's own takes its slopes from its value, which costs a logarithm and loses the smaller one to rounding."""
    return jnp.logaddexp(a, b)


@logaddexp.defjvp
def _logaddexp_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, b = primals
    share_a, share_b = _shares(a - b)
    return logaddexp(a, b), share_a * tangents[0] + share_b * tangents[1]


@jax.custom_jvp
def _shares(x: Array) -> tuple[Array, Array]:
    """sigmoid(x) and sigmoid(−x), from one exponential."""
    small = jnp.exp(-abs(jnp.where(jnp.isnan(x), 0, x)))  # two equal infinities share alike
    larger = 1 / (1 + small)
    return jnp.where(x > 0, larger, small * larger), jnp.where(x > 0, small * larger, larger)


@_shares.defjvp
def _shares_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    p, q = _shares(*primals)
    return (p, q), (p * q * tangents[0], -p * q * tangents[0])


def softplus(x: Array) -> Array:
    return logaddexp(x, jnp.zeros_like(x))
