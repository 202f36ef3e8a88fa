"""The one line search: the first minimum that it meets over t ≥ 0, for many functions at once.

It assumes nothing of a function's smoothness or scale. It grows a bracket from t = 1, and then
narrows it: by a secant on the slopes where the function looks quadratic, by crossing the two
tangents where it looks kinked, and by bisection whenever those are slow. The same steps run under
`jit` for the leaves and ρ, and in NumPy for f0; `xp` is `jax.numpy` or `numpy`.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.loops import quick_to_compile, while_loop

MAX_TRIALS = 120
MARGIN = 2.0**-10  # trials keep this share of the bracket from its ends, so that both close in
STRAGGLERS = 0.1  # unfinished functions are left once they hold this · `wolfe` of all the slopes
STEEP = 2  # times the slope's size at t = 0

Probe = Callable[[Array], tuple[Array, Array]]  # t → the functions' values and slopes there


class Start(NamedTuple):
    """What is known at t = 0, and how closely the minimum is wanted."""

    value: Array
    slope: Array
    slope_size: Array  # the sum of the magnitudes that cancel in `slope`, which sets its rounding
    eps: float  # of the floats that the functions are computed in
    curved: Array | bool = True  # whether t = 1 is the minimum of a quadratic model
    # The strong Wolfe condition: the model's minimum is accepted if at most this share of the slope
    # is left there, and a later trial if at most half of it is. See also STRAGGLERS.
    wolfe: Array | float = 0.0
    tolerance: Array | float = 0.0  # on the slope's share and the bracket's width; 0 is to rounding

    @property
    def noise(self) -> tuple[Array, Array]:
        """What rounding may add to a value, and to a slope."""
        return 4 * self.eps * abs(self.value), 2 * self.eps * self.slope_size


class Point(NamedTuple):
    t: Array
    value: Array
    slope: Array


class Bracket(NamedTuple):
    """Low is the furthest point known to be still falling, and high the nearest known not to be."""

    ends: Array  # [low and high, a Point's fields, functions]; one array compiles faster than six
    trial: Array  # the next t to try; 0 for a function that is finished
    n_trials: Array


def first_minimum(probe: Probe, start: Start) -> Array:
    """Each function's first minimum over t ≥ 0, or the point where it stops falling."""
    return best_point(search(probe, start, jnp), start, jnp)


def search(probe: Probe, start: Start, xp: ModuleType) -> Bracket:
    def step(bracket: Bracket) -> Bracket:
        return advance(bracket, Point(bracket.trial, *probe(bracket.trial)), start, xp)

    return while_loop(lambda bracket: goes_on(bracket, start, xp), step, begin(start, xp), xp)


def begin(start: Start, xp: ModuleType) -> Bracket:
    """The high end is at t = ∞, and the first trial is t = 1 unless the function starts uphill."""
    zero, (_, slope_noise) = xp.zeros_like(start.value), start.noise
    ends = xp.array([(zero, start.value, start.slope), (zero + xp.inf, zero + xp.inf, zero)])
    return Bracket(ends, zero + (start.slope < -slope_noise), xp.zeros((), xp.int32))


def goes_on(bracket: Bracket, start: Start, xp: ModuleType) -> Array:
    """A trial is a pass over all the rows, which a few stragglers do not repay."""
    slopes = xp.array([xp.where(bracket.trial > 0, start.slope, 0), start.slope])
    at_stake, total = abs(slopes).reshape(2, -1).sum(axis=1)
    few_left = at_stake < start.wolfe * STRAGGLERS * total
    # A straggler's next trial goes untested, and after a steep rise or a NaN may be far too long.
    low, high = map(Point._make, bracket.ends)
    is_gentle = high.slope <= STEEP * start.slope_size
    can_be_left = xp.all((bracket.trial == 0) | (low.t > 0) | is_gentle)
    return (at_stake > 0) & ~(few_left & can_be_left & (bracket.n_trials > 0))


@quick_to_compile
def advance(old: Bracket, new: Point, start: Start, xp: ModuleType) -> Bracket:
    """The newest trial replaces one end of the bracket; or both, to close it, if it is accepted."""
    (value_noise, slope_noise), (low, high) = start.noise, map(Point._make, old.ends)
    allowance = value_noise + 1e-3 * abs(start.value - low.value)  # a trifle of the fall so far
    lower = xp.isfinite(new.value) & xp.isfinite(new.slope) & (new.value <= low.value + allowance)
    falling = lower & (new.slope < -slope_noise)

    modelled = (old.n_trials == 0) & start.curved
    later_share = xp.maximum(start.tolerance, start.curved * start.wolfe / 2)
    small = abs(new.slope) <= xp.where(modelled, start.wolfe, later_share) * abs(start.slope)
    # A level point may lie far out on a plateau, unless a model led there or the function rises.
    level = abs(new.slope) <= slope_noise
    accepted = lower & xp.where(level, modelled | (high.slope > slope_noise), small)

    replaced = xp.array([falling | accepted, ~falling | accepted]) & (old.trial > 0)
    ends = xp.where(replaced[:, None], xp.array(new), old.ends)
    trial = _next_trial(ends, high.t - low.t, old.n_trials, start, xp)
    return Bracket(ends, xp.where(old.trial > 0, trial, 0), old.n_trials + 1)


def _next_trial(ends: Array, old_width: Array, count: Array, start: Start, xp: ModuleType) -> Array:
    """The next t to try; or 0 if the bracket is narrow, or has nothing to gain but rounding."""
    (value_noise, slope_noise), (low, high) = start.noise, map(Point._make, ends)
    width, turn = high.t - low.t, high.slope - low.slope
    narrow = width <= xp.maximum(start.tolerance, 2 * start.eps) * low.t
    least_fall = value_noise * xp.maximum(30 * start.tolerance, start.eps)
    nothing_to_gain = high.t * abs(start.slope) <= least_fall
    done = narrow | nothing_to_gain | (count >= MAX_TRIALS)

    # Both guesses are shares of the bracket. A quadratic's tangents cross halfway along it.
    secant = -low.slope / turn
    crossing = (low.value - high.value + high.slope * width) / (turn * width)
    smooth = (abs(crossing - 0.5) < 0.2) | (turn * width < 4 * value_noise)
    share = xp.where(smooth, secant, crossing)
    halved = width <= 0.6 * old_width  # at 0.5, rounding would decide
    interpolate = halved & (high.slope >= -slope_noise) & (abs(share - 0.5) < 0.5 + MARGIN)

    factor = xp.exp2(1.0 + count // 2)  # ever larger, to reach any scale within the trials
    middle = xp.where(high.t > 4 * low.t, xp.sqrt(low.t) * xp.sqrt(high.t), low.t + width / 2)
    bisection = xp.where(low.t > 0, middle, high.t / factor)
    inside = xp.where(interpolate, low.t + width * xp.clip(share, MARGIN, 1 - MARGIN), bisection)
    return xp.where(done, 0, xp.where(xp.isfinite(high.t), inside, low.t * factor))


def best_point(bracket: Bracket, start: Start, xp: ModuleType) -> Array:
    """The t of the end that has the smaller value."""
    (value_noise, slope_noise), (low, high) = start.noise, map(Point._make, bracket.ends)
    passed = xp.isfinite(high.value) & (high.slope > slope_noise)
    high_is_best = xp.isfinite(high.value) & (high.value < low.value)
    high_is_best &= passed | (high.value < start.value - value_noise)  # not a plateau's rounding
    best = xp.where(high_is_best, high.t, low.t)
    # A straggler with no lower point yet, which has passed its minimum, takes its next trial.
    return xp.where((best == 0) & passed, bracket.trial, best)
