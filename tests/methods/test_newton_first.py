"""Rounds that skip the search, on a loss whose rows interact."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import absolute, poisson, regression, squared
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb

X, Y = regression()
COUNTS = np.floor(np.exp(Y / Y.std() + 1))
SMALL = {"n_estimators": 30, "max_depth": 2}
ALWAYS_SEARCHES = dataclasses.replace(
    jb.methods.auto, leaf=lambda round, leaves: jb.methods.safe_leaves(round, leaves)
)


def over_batch(loss):
    return jb.Loss(lambda y, f: loss(y, f).sum(), over="batch")


def sharp_log_cosh(y, f):
    return jnp.logaddexp(20 * (y - f), 20 * (f - y)) / 20


def pseudo_huber(y, f):
    return jnp.sqrt(1 + (y - f) ** 2)


def test_a_quadratic_loss_is_searched_only_once():
    model = jb.fit(over_batch(squared), X, Y, **SMALL)
    assert_array_equal(model.history["auto_searched"], np.arange(30) == 0)
    searched = jb.fit(over_batch(squared), X, Y, method=ALWAYS_SEARCHES, **SMALL)
    assert_allclose(model.predict(X), searched.predict(X), atol=1e-12)


@pytest.mark.parametrize(
    ("loss", "y", "options"),
    [
        (sharp_log_cosh, np.sign(X[:, 0]), {"reg_lambda": 10}),
        (pseudo_huber, 4 * np.sign(X[:, 0]), {}),
        (poisson, COUNTS, {}),
    ],
)
def test_it_keeps_the_rate_where_newton_overshoots(loss, y, options):
    options = SMALL | options | {"init": 0, "learning_rate": 0.01}
    searched = jb.fit(over_batch(loss), X, y, method=ALWAYS_SEARCHES, **options)
    assert_allclose(jb.fit(over_batch(loss), X, y, **options).predict(X), searched.predict(X))


def test_it_searches_again_when_the_loss_changes_under_it():
    def loss(y, f, steepness):
        return jnp.sum((y - f) ** 2) / 2 + steepness * jnp.mean(f - y + 1) ** 2

    def refresh(y, f, w):
        return {"steepness": jnp.where(jnp.std(f) > 0.4, 1e4, 0.0)}

    changing = jb.Loss(loss, over="batch", args={"steepness": 0.0}, refresh=refresh)
    with pytest.warns(RuntimeWarning, match="loss rose"):
        searched = jb.fit(changing, X, Y, **SMALL).history["auto_searched"]
    assert searched[1] == 0
    assert searched[2:].any()


def test_a_step_that_is_lost_in_rounding_is_searched():
    model = jb.fit(over_batch(squared), X, Y.astype(np.float32), learning_rate=1e-4, **SMALL)
    assert model.history["auto_searched"].all()


def test_a_kinked_loss_is_always_searched():
    assert "auto_searched" not in jb.fit(over_batch(absolute), X, Y, n_estimators=1).history


def test_replay_searches_in_the_same_rounds():
    loss = over_batch(poisson)
    model = jb.fit(loss, X, COUNTS, init=0, **SMALL)
    assert 1 < model.history["auto_searched"].sum() < 30
    assert_allclose(jb.replay(model, loss, X, COUNTS).predict(X), model.predict(X), atol=1e-4)

    def mean_score(reg_lambda):
        return jb.replay(model, loss, X, COUNTS, reg_lambda=reg_lambda).apply(X).mean()

    with jax.enable_x64(True):
        at = float(model.recipe.lambda_h[0])
        difference = float(mean_score(at + 1e-5) - mean_score(at - 1e-5)) / 2e-5
        assert float(jax.grad(mean_score)(at)) == pytest.approx(difference, rel=1e-4)


@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_replay_searches_where_new_labels_make_newton_overshoot(rate):
    rng, loss = np.random.default_rng(0), over_batch(poisson)
    X = rng.normal(size=(400, 5))
    log_mean = X[:, 0] + np.sin(2 * X[:, 1]) * X[:, 2]
    counts = rng.poisson(np.exp(log_mean)).astype(float)
    changed = np.where(log_mean == log_mean.min(), 1000, counts)

    def replayed_loss(method):
        model = jb.fit(loss, X, counts, method=method, n_estimators=30, max_depth=3)
        f = jb.replay(model, loss, X, changed, learning_rate=rate, method=method).predict(X)
        return np.mean(np.exp(f) - changed * f)

    assert replayed_loss(jb.methods.auto) == pytest.approx(replayed_loss(ALWAYS_SEARCHES), rel=0.05)
