import numpy as np
import pytest

from jaxboost.search import Ray, first_minimum_on_host

EPS = np.finfo(float).eps


def minimise(value, slope, **options):
    ray = Ray(np.float64(value(0.0)), slope(0.0), abs(slope(0.0)), EPS, **options)
    return first_minimum_on_host(lambda t: (value(t), slope(t)), ray)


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
    assert minimise(lambda t: (t - 1) ** 2, lambda t: 2 * (t - 1)).count == 1


def test_stops_where_a_plateau_begins():
    assert minimise(
        lambda t: max(0.3 - t, 0), lambda t: -1.0 * (t < 0.3), curved=False
    ).best == pytest.approx(0.3)


def test_does_not_leap_a_hill():
    end = minimise(
        lambda t: -np.exp(-((30 * t - 1) ** 2)),
        lambda t: 60 * (30 * t - 1) * np.exp(-((30 * t - 1) ** 2)),
    )
    assert end.best == pytest.approx(1 / 30)


def test_stops_when_the_fall_is_lost_in_rounding():
    assert 30 < minimise(lambda t: np.exp(-t), lambda t: -np.exp(-t)).best < 40


def test_stays_put_uphill():
    assert minimise(lambda t: t, lambda t: 1.0).best == 0
