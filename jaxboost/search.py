"""The first minimum along a ray, for many functions at once, from their values and slopes.

Nothing is assumed of a function's smoothness or scale. The search grows a bracket from t = 1, then
narrows it by a secant where the function looks quadratic, by crossing the two tangents where it
looks kinked, and by bisection whenever those are slow. The same steps run under `jit` for leaves
and ρ, and in NumPy for f0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_MOST_TRIALS = 120
_MARGIN = (
    2.0**-10
)  # trials keep this share of the bracket from its ends, so that both ends close in

Probe = Callable[[Any], tuple[Any, Any]]
"""t → the functions' values and slopes there."""


class Ray(NamedTuple):
    """What is known at t = 0, and how well the minimum is wanted."""

    value: Any
    slope: Any
    slope_size: Any  # the sum of the magnitudes that cancel in `slope`, which sets its rounding
    eps: float  # of the numbers that the functions are computed in
    curved: Any = True  # whether t = 1 is the minimum of a quadratic model
    confirm: Any = 0.0  # that minimum is taken if it leaves at most this share of the slope; a later trial, half
    tolerance: Any = (
        0.0  # the same for later trials, and the bracket's relative width; 0 is to rounding
    )


class Point(NamedTuple):
    t: Any
    value: Any
    slope: Any


class Bracket(NamedTuple):
    low: Point  # the furthest point known to be still falling
    high: Point  # the nearest point known not to be; t = ∞ until one is found
    trial: Any
    best: Any
    done: Any
    count: Any


def first_minimum(probe: Probe, ray: Ray) -> jax.Array:
    """Each function's first minimum over t ≥ 0, or the point where it stops falling."""
    return jax.lax.while_loop(
        lambda bracket: ~bracket.done.all(),
        lambda bracket: advance(bracket, Point(bracket.trial, *probe(bracket.trial)), ray, jnp),
        begin(ray, jnp),
    ).best


def first_minimum_on_host(probe: Probe, ray: Ray) -> Bracket:
    bracket = begin(ray, np)
    with np.errstate(all="ignore"):
        while not bracket.done:
            bracket = advance(bracket, Point(bracket.trial, *probe(bracket.trial)), ray, np)
    return bracket


def _slope_noise(ray: Ray) -> Any:
    return 2 * ray.eps * ray.slope_size


def begin(ray: Ray, xp: Any) -> Bracket:
    zero = xp.zeros_like(ray.value)
    descends = ray.slope < -_slope_noise(ray)
    low, high = Point(zero, ray.value, ray.slope), Point(zero + np.inf, zero + np.inf, zero)
    return Bracket(low, high, zero + descends, zero, ~descends, xp.zeros((), xp.int32))


def advance(old: Bracket, new: Point, ray: Ray, xp: Any) -> Bracket:
    def either(condition: Any, a: Point, b: Point) -> Point:
        return Point(*(xp.where(condition, x, y) for x, y in zip(a, b, strict=True)))

    value_noise, slope_noise = 4 * ray.eps * abs(ray.value), _slope_noise(ray)
    allowance = value_noise + 1e-3 * abs(ray.value - old.low.value)
    lower = (
        xp.isfinite(new.value) & xp.isfinite(new.slope) & (new.value <= old.low.value + allowance)
    )
    falling = lower & (new.slope < -slope_noise)
    low, high = either(falling, new, old.low), either(falling, old.high, new)

    # A level point may lie far out on a plateau, unless a model led there or the function rises later.
    modelled = (old.count == 0) & ray.curved
    level = abs(new.slope) <= slope_noise
    share = xp.where(modelled, ray.confirm, xp.maximum(ray.tolerance, ray.curved * ray.confirm / 2))
    small = level | (abs(new.slope) <= share * abs(ray.slope))
    accepted = lower & small & (modelled | ~level | (old.high.slope > slope_noise))

    width = high.t - low.t
    narrow = width <= xp.maximum(ray.tolerance, 2 * ray.eps) * low.t
    futile = high.t * abs(ray.slope) <= value_noise * xp.maximum(30 * ray.tolerance, ray.eps)
    high_is_best = xp.isfinite(high.value) & (high.value < low.value)
    best = xp.where(accepted, new.t, xp.where(high_is_best, high.t, low.t))
    done = old.done | accepted | narrow | futile | (old.count >= _MOST_TRIALS)

    halved = width <= 0.6 * (
        old.high.t - old.low.t
    )  # not 0.5, which rounding would decide after a bisection
    trial = _next_trial(
        low, high, halved & (high.slope >= -slope_noise), value_noise, old.count, xp
    )
    return Bracket(
        low, high, xp.where(done, 0, trial), xp.where(old.done, old.best, best), done, old.count + 1
    )


def _next_trial(
    low: Point, high: Point, interpolate: Any, value_noise: Any, count: Any, xp: Any
) -> Any:
    width, turn = high.t - low.t, high.slope - low.slope
    secant = -low.slope / turn
    crossing = (low.value - high.value + high.slope * width) / (turn * width)
    smooth = (abs(crossing - 0.5) < 0.2) | (turn * width < 4 * value_noise)
    share = xp.where(smooth, secant, crossing)
    interpolate &= (share > -_MARGIN) & (share < 1 + _MARGIN)

    stride = xp.exp2(1.0 + count // 2)  # ever longer, to reach any scale within the trials
    middle = xp.where(high.t > 4 * low.t, xp.sqrt(low.t) * xp.sqrt(high.t), low.t + width / 2)
    bisection = xp.where(low.t > 0, middle, high.t / stride)
    inside = xp.where(interpolate, low.t + width * xp.clip(share, _MARGIN, 1 - _MARGIN), bisection)
    return xp.where(xp.isfinite(high.t), inside, low.t * stride)
