"""The line search: in NumPy on one function, and under `jit` on many at once."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxboost.core.line_search import Start, best_point, first_minimum, search

EPS = np.finfo(float).eps


def searched(probe, start):
    with np.errstate(all="ignore"):  # both sides of every `where` are computed
        end = search(probe, start, np)
        return SimpleNamespace(best=best_point(end, start, np), n_trials=end.n_trials)


def minimise(value, slope, **options):
    zero = np.float64(0)
    initial_slope = np.float64(slope(zero))
    start = Start(np.float64(value(zero)), initial_slope, abs(initial_slope), EPS, **options)
    return searched(lambda t: (np.float64(value(t)), np.float64(slope(t))), start)


@pytest.mark.parametrize("at", [1e-100, 1e-9, 0.3, 1, 7, 1e12, 1e100])
def test_finds_smooth_and_kinked_minima_at_any_scale(at):
    smooth = minimise(
        lambda t: np.hypot(1, t / at - 1), lambda t: (t / at - 1) / np.hypot(1, t / at - 1) / at
    )
    kinked = minimise(
        lambda t: max(at - t, 9 * (t - at)), lambda t: -1.0 if t < at else 9.0, curved=False
    )
    assert [smooth.best, kinked.best] == pytest.approx([at, at], rel=1e-14)


def test_a_confirmed_model_costs_one_trial():
    assert minimise(lambda t: (t - 1) ** 2, lambda t: 2 * (t - 1)).n_trials == 1


def test_stops_where_a_plateau_begins():
    assert minimise(
        lambda t: max(0.3 - t, 0), lambda t: -1.0 * (t < 0.3), curved=False
    ).best == pytest.approx(0.3)


@pytest.mark.parametrize("rounding", [-EPS, 0, EPS])
def test_a_straggler_on_a_plateau_stays_put_whatever_the_rounding(rounding):
    def probe(t):
        return np.array([1e3 * (t[0] - 1) ** 2, 1 + rounding]), np.array([2e3 * (t[0] - 1), 0])

    slope = np.array([-2e3, -1])
    start = Start(np.array([1e3, 1]), slope, -slope, EPS, np.array([True, False]), wolfe=0.4)
    assert searched(probe, start).best.tolist() == [1, 0]


def test_does_not_leap_a_hill():
    end = minimise(
        lambda t: -np.exp(-((30 * t - 1) ** 2)),
        lambda t: 60 * (30 * t - 1) * np.exp(-((30 * t - 1) ** 2)),
    )
    assert end.best == pytest.approx(1 / 30)


def test_stops_when_the_fall_is_lost_in_rounding():
    assert 30 < minimise(lambda t: np.exp(-t), lambda t: -np.exp(-t)).best < 40


@pytest.mark.parametrize(("share", "is_finished"), [(0.01, False), (0.2, True)])
def test_a_loose_search_leaves_only_functions_with_little_at_stake(share, is_finished):
    # The first is done in one trial. The second falls to a kink at 0.3, and then rises.
    def probe(t):
        kinked = share * (0.3 - t[1] if t[1] < 0.3 else (t[1] - 0.3) ** 2 + 0.5 * (t[1] - 0.3))
        slope = share * (-1 if t[1] < 0.3 else 2 * (t[1] - 0.3) + 0.5)
        return np.array([(t[0] - 1) ** 2 / 2, kinked]), np.array([t[0] - 1, slope])

    value, slope = np.array([0.5, 0.3 * share]), np.array([-1, -share])
    end = searched(probe, Start(value, slope, abs(slope), EPS, True, 0.4, 0.03))
    assert end.best[0] == 1
    assert 0 < end.best[1] < 1
    assert (end.n_trials > 1) == is_finished == (abs(end.best[1] - 0.3) < 0.02)


def test_stays_put_uphill():
    assert minimise(lambda t: t, lambda t: 1.0).best == 0


def sums_of_losses(t, targets, is_kinked, xp):
    """Values and slopes [functions] of sums over targets: of pinball losses, or of smooth ones."""
    residual = t[:, None] - targets
    pinball_slope = xp.where(residual < 0, -0.7, 0.3)
    scale = abs(targets).mean(axis=1, keepdims=True)
    smooth = xp.hypot(scale, residual)
    value = xp.where(is_kinked[:, None], pinball_slope * residual, smooth)
    slope = xp.where(is_kinked[:, None], pinball_slope, residual / smooth)
    return value.sum(axis=1), slope.sum(axis=1)


@jax.jit
def minimise_all(targets, is_kinked):
    def probe(t):
        return sums_of_losses(t, targets, is_kinked, jnp)

    value, slope = probe(jnp.zeros(len(targets)))
    slope_size = jnp.full(len(targets), targets.shape[1], targets.dtype)
    eps = float(jnp.finfo(targets.dtype).eps)
    return first_minimum(probe, Start(value, slope, slope_size, eps, curved=~is_kinked))


def bisect(targets, is_kinked):
    """Where each slope stops being negative."""
    low, high = np.zeros(len(targets)), abs(targets).max(axis=1)
    for _ in range(200):
        middle = (low + high) / 2
        falling = sums_of_losses(middle, targets, is_kinked, np)[1] < 0
        low, high = np.where(falling, middle, low), np.where(falling, high, middle)
    return low


@pytest.mark.parametrize(("dtype", "decades", "tolerance"), [("f8", 40, 1e-13), ("f4", 8, 1e-5)])
def test_many_functions_of_every_scale_are_minimised_at_once(dtype, decades, tolerance):
    """They end after different numbers of trials, and some rise from the start."""
    rng = np.random.default_rng(0)
    scale, is_kinked = 10 ** rng.uniform(-decades, decades, 200), rng.random(200) < 0.5
    targets = (scale[:, None] * rng.normal(rng.normal(1, 1.5, (200, 1)), 1, (200, 13))).astype(
        dtype
    )
    with jax.enable_x64(dtype == "f8"):
        found = np.asarray(minimise_all(targets, is_kinked))
    expected = bisect(targets.astype(float), is_kinked)
    assert 20 < np.sum(expected == 0) < 100
    assert found.dtype == dtype
    assert not found[expected == 0].any()
    assert_allclose(found / scale, expected / scale, rtol=tolerance, atol=tolerance)
