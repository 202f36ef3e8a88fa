"""Each research objective does what its file claims, on data whose truth is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxboost as jb
from losses import fairness, focal, mixture_density, newsvendor, ordinal, tobit, zero_inflated


def test_focal_is_the_logistic_loss_scaled_by_the_miss():
    y, f = np.array([0, 1, 0, 1]), np.array([-3.0, -1.0, 0.5, 2.0])
    logistic = jb.losses.logistic().fn(y, f)
    for gamma in (0, 2):
        np.testing.assert_allclose(
            focal.focal().fn(y, f, gamma), abs(y - special.expit(f)) ** gamma * logistic, 1e-5
        )


def test_focal_is_less_confident_and_ranks_as_well():
    figures = focal.demonstrate()
    assert (
        figures["mean distance from 1/2, gamma=2"]
        < figures["mean distance from 1/2, gamma=0"] - 0.05
    )
    assert figures["test AUC, gamma=2"] > figures["test AUC, gamma=0"] - 0.01 > 0.85


def test_tobit_sees_past_the_limits_and_learns_the_noise_scale():
    figures = tobit.demonstrate()
    assert figures["learnt scale"] == pytest.approx(0.7, rel=0.07)
    assert figures["error in the mean, Tobit"] < figures["error in the mean, least squares"] / 3


def test_ordinal_probabilities_are_differences_of_sigmoids():
    params = {"gaps": jnp.array([0.3, -1.0])}
    expected = np.diff([0, *special.expit(ordinal.cuts(params) - 0.8), 1])
    np.testing.assert_allclose(np.exp(ordinal.log_probabilities(0.8, params)), expected, 1e-5)
    assert np.isfinite(ordinal.log_probabilities(500.0, params)).all()


def test_ordinal_learns_uneven_cut_points():
    np.testing.assert_allclose(ordinal.demonstrate()["learnt cuts"], [0, 0.5, 2.5, 3.5], atol=0.2)


def test_zero_inflated_is_the_mixture_likelihood():
    y, f = np.arange(4), np.array([special.logit(0.3), np.log(2)])
    losses = jax.vmap(zero_inflated.zero_inflated_poisson().fn, (0, None))(y, f)
    np.testing.assert_allclose(
        np.exp(-losses), 0.3 * (y == 0) + 0.7 * stats.poisson.pmf(y, 2), 1e-5
    )


def test_zero_inflated_separates_the_excess_zeros_from_the_rate():
    figures = zero_inflated.demonstrate()
    np.testing.assert_allclose(figures["pi"], [0.2, 0.6], atol=0.04)
    np.testing.assert_allclose(figures["mu"], [2, 5], rtol=0.05)


def test_mixture_density_follows_both_branches():
    figures, entropy = mixture_density.demonstrate(), np.log(2) + stats.norm(0, 0.3).entropy()
    assert figures["error in the modes"] < 0.1
    assert figures["test loss, mixture"] < entropy + 0.1 < figures["test loss, one normal"] - 0.5


def test_newsvendor_orders_each_rows_own_quantile():
    figures = newsvendor.demonstrate()
    assert figures["demand met, staples"] == pytest.approx(0.8, abs=0.04)
    assert figures["demand met, perishables"] == pytest.approx(0.2, abs=0.04)
    assert figures["cost, newsvendor"] < 0.8 * figures["cost, ordering the forecast"]


def test_the_fairness_penalty_closes_the_gap_at_little_cost():
    figures = fairness.demonstrate()
    assert abs(figures["test gap, strength=20"]) < figures["test gap, strength=0"] / 4
    assert figures["test accuracy, strength=20"] > figures["test accuracy, strength=0"] - 0.05
