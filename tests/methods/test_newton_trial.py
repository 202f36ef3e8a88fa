"""The check of Newton's leaves by their shrunk step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import assert_same_model, poisson, regression, squared, table
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.methods import safe_leaves, safe_splits, safe_step
from jaxboost.methods.newton_trial import try_newton

X, Y = regression()
COUNTS = np.where(np.arange(len(X)) < 8, 300, np.floor(np.exp(Y / Y.std())))


def cauchy(y, f):
    return jnp.log1p((y - f) ** 2)


def over_batch(loss):
    return jb.Loss(lambda y, f: loss(y, f).sum(), over="batch")


def confirmed_rounds(loss, y, **options):
    def step(proposal):
        round = proposal.round
        _, confirmed = try_newton(round, proposal.leaves, abs(round.h), jnp.array(0.4))
        return safe_step(proposal)._replace(diagnostics={"confirmed": confirmed})

    method = jb.Method(safe_splits, safe_leaves, step)
    model = jb.fit(loss, X, y, method=method, n_estimators=30, max_depth=2, **options)
    return model.history["confirmed"].astype(bool)


@pytest.mark.parametrize("loss", [squared, over_batch(squared)], ids=["rows", "batch"])
def test_a_quadratic_loss_is_always_confirmed(loss):
    assert confirmed_rounds(loss, Y).all()


def test_rows_of_negative_curvature_do_not_prevent_it():
    outliers = np.where(np.arange(len(Y)) % 20 == 0, 3, Y / 4)
    assert confirmed_rounds(cauchy, outliers)[-10:].all()


def test_it_refuses_at_first_and_confirms_near_the_minimum():
    confirmed = confirmed_rounds(poisson, COUNTS, learning_rate=0.3, init=-3)
    assert not confirmed[0]
    assert confirmed[-1]


def test_it_does_not_judge_a_step_that_is_lost_in_rounding():
    assert not confirmed_rounds(squared, Y.astype(np.float32), learning_rate=0.01).any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rate", [0.1, 0.03, 0.001])
def test_a_leaf_that_overshoots_is_searched_although_its_shrunk_step_lowers_the_loss(rate, dtype):
    y = np.array([1, 1, 1, 6, 6, 6], dtype)
    options = {"n_estimators": 1, "learning_rate": rate, "init": 0, "reg_lambda": 0}
    model = jb.fit(poisson, table(y), y, **options)
    newton, minimum = 5, np.log(6)
    leaf = model.predict(table([6])).item() / rate
    assert abs(leaf - minimum) < (newton - minimum) / 10


@pytest.mark.parametrize("small", [0.2, 0.02, 1e-4])
def test_a_leaf_of_small_counts_is_searched_beside_one_of_huge_counts(small):
    y, mean = np.repeat([1.0, 1e9], 3), np.repeat([small, 0.8e9], 3)
    model = jb.fit(
        poisson, table(y), y, base_margin=np.log(mean), init=0, n_estimators=1, reg_lambda=0
    )
    leaf = model.predict(table([1]), base_margin=np.zeros(1)).item() / 0.1
    assert 0.5 < leaf / np.log(1 / small) < 1.5


def test_replay_has_a_gradient_where_the_trial_overflows():
    y = np.repeat([1.0, 1e6], 3)
    model = jb.fit(poisson, table(y), y, init=0, n_estimators=2, reg_lambda=0)

    def total(weight):
        return jb.replay(model, poisson, table(y), y, sample_weight=weight).apply(table(y)).sum()

    with jax.enable_x64(True):
        assert np.isfinite(jax.grad(total)(jnp.ones(6))).all()


def test_a_kinked_loss_over_a_batch_keeps_its_rate():
    y = np.array([0.0, 0, 0, 1, 1, 1])
    options = {"n_estimators": 1, "learning_rate": 0.01, "init": 0.5, "reg_lambda": 0.1}
    model = jb.fit(over_batch(lambda y, f: abs(y - f)), table(y), y, **options)
    assert_allclose(model.predict(table([0, 1])) - 0.5, [-0.005, 0.005], rtol=0.1)


@pytest.mark.parametrize("loss", [poisson, over_batch(poisson)], ids=["rows", "batch"])
def test_the_two_rules_give_the_same_apart_as_together(loss):
    apart = dataclasses.replace(jb.methods.auto, leaf=lambda *given: safe_leaves(*given))
    options = {"n_estimators": 30, "max_depth": 2, "subsample": 0.7, "init": -3}
    together = jb.fit(loss, X, COUNTS, **options)
    assert_same_model(jb.fit(loss, X, COUNTS, method=apart, **options), together, X)
