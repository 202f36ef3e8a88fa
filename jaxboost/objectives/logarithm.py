"""Logarithms that a CPU can vectorise.

For float64, older versions of XLA call the C library, one number at a time. Here x = 2ᵏ(1 + r),
with 1 + r between √½ and √2, and log(1 + r) = 2 atanh(s) with s = r / (2 + r), whose series
converges fast. The error of `log` and `log1p` is about one unit in the last place.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxboost.jax_compat import has_scalar_log

_MANTISSA_BITS = 52
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
# log 2 in two parts. The first has 32 bits, so that its product with k is exact.
_LOG_2_HIGH = 0xB17217F7 / 2**32
_LOG_2_LOW = 1.9082149292705877e-10
_SERIES: list[ArrayLike] = [2 / n for n in range(21, 1, -2)]
_FLOAT32_TERMS = 4


def log(x: Array) -> Array:
    return _log(x) if _is_slow(x) else jnp.log(x)


def log1p(x: Array) -> Array:
    return _log1p(x) if _is_slow(x) else jnp.log1p(x)


def log1p_of_fraction(x: Array) -> Array:
    """log(1 + x) for 0 ≤ x ≤ 1, to three units in the last place.

    Here k is 0 or 1 and no value is special, so it is quicker than XLA's in either precision.
    """
    k = (x > math.sqrt(2) - 1).astype(x.dtype)
    s = (x - k) * (1 / (x + 2 + k))
    return k * math.log(2) + s * (2 + _tail(s))


def _is_slow(x: Array) -> bool:
    return jnp.result_type(x) == np.float64 and has_scalar_log()


@jax.custom_jvp
@jax.jit
def _log(x: Array) -> Array:
    k, r = _reduce(x)
    return _with_special_values(x, _log_of_reduced(k, r, 0.0))


@jax.custom_jvp
@jax.jit
def _log1p(x: Array) -> Array:
    total = 1 + x
    k, r = _reduce(total)
    # What rounding took from 1 + x. The abs stops XLA from simplifying (1 + x) − 1 to x.
    lost = (x - (abs(total) - 1)) / total
    return _with_special_values(total, _log_of_reduced(k, r, lost))


_log.defjvps(lambda tangent, _, x: tangent / x)
_log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def _reduce(x: Array) -> tuple[Array, Array]:
    """k and r."""
    bits = lax.bitcast_convert_type(x, np.int64)
    k = (bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (k << _MANTISSA_BITS), np.float64)
    return k.astype(np.int32).astype(np.float64), mantissa - 1  # AVX2 cannot convert an int64


def _log_of_reduced(k: Array, r: Array, correction: Array | float) -> Array:
    s = r * (1 / (2 + r))  # XLA would end its fused loop at a quotient that is used twice
    # 2s = r − r²/2 + s·r²/2. The small terms are added first, and r, which is exact, last.
    half_square = r * r / 2
    small = s * (half_square + _tail(s)) + (k * _LOG_2_LOW + correction)
    return k * _LOG_2_HIGH + (r - (half_square - small))


def _tail(s: Array) -> Array:
    """2 atanh(s) / s − 2."""
    series = _SERIES if s.dtype == np.float64 else _SERIES[-_FLOAT32_TERMS:]
    square = s * s
    fourth = square * square
    # Horner's rule on alternate terms, since a CPU can run the two halves side by side.
    high, low = (
        functools.reduce(lambda total, coefficient: total * fourth + coefficient, half)
        for half in (series[0::2], series[1::2])
    )
    return (high * square + low) * square


def _with_special_values(x: Array, logarithm: Array) -> Array:
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x < 0, jnp.nan, x))
    return jnp.where((x > 0) & (x < jnp.inf), logarithm, special)
