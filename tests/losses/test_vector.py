"""Losses with several outputs, and with parameters of their own."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from common import STUMP, regression, softmax, table
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.methods import exact
from jaxboost.training import compiling

squares = jb.Loss(lambda y, f: 0.5 * jnp.sum((y - f) ** 2), n_outputs=3)


def gaussian(y, f):
    return f[1] + 0.5 * ((y - f[0]) * jnp.exp(-f[1])) ** 2


def classes():
    X, z = regression()
    return X, np.digitize(z, [-0.5, 0.8])


def test_f0_reproduces_class_shares_and_stays_centred():
    model = jb.fit(softmax, table(np.zeros(100)), np.repeat([0, 1, 2], [90, 9, 1]))
    assert_allclose(scipy.special.softmax(model.f0), [0.9, 0.09, 0.01], rtol=1e-9)
    assert_allclose(model.predict(table([0])), [[0.9, 0.09, 0.01]], rtol=1e-9)
    assert model.f0.sum() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_f0_is_found_jointly_when_outputs_differ_in_scale(scale):
    X, y = regression()
    model = jb.fit(
        jb.Loss(gaussian, n_outputs=2, link=(None, "exp")), X, (y + 100) * scale, n_estimators=30
    )
    assert_allclose(
        [model.f0[0] / scale, np.exp(model.f0[1]) / scale], [y.mean() + 100, y.std()], rtol=1e-7
    )
    assert np.median(model.predict(X)[:, 1]) < 0.5 * y.std() * scale


def test_a_full_hessian_stump_is_the_linear_solve():
    X, y = classes()
    X = table(X[:, 0] > 0)
    model = jb.fit(softmax, X, y, method="newton", hessian="full", **STUMP | {"reg_lambda": 2})
    p = scipy.special.softmax(model.f0)
    for side in (0, 1):
        own = y[X[:, 0] == side]
        G, H = len(own) * p - np.bincount(own), len(own) * (np.diag(p) - np.outer(p, p))
        assert_allclose(
            model.predict(table([side]), raw=True)[0],
            model.f0 - np.linalg.solve(H + 2 * np.eye(3), G),
        )


def test_auto_is_safe_with_a_singular_or_indefinite_hessian():
    X, y = regression()
    for loss, target in ((softmax, classes()[1]), (jb.Loss(gaussian, n_outputs=2), y)):
        model = jb.fit(
            loss, X, target, hessian="full", reg_lambda=0, n_estimators=20, min_samples_leaf=20
        )
        assert (np.diff(model.history["train_loss"]) < -1e-3).all()
        assert abs(model.predict(X, raw=True)).max() < 500


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_three_rows_with_three_outputs_are_not_transposed(strategy):
    y, margin = np.arange(9.0).reshape(3, 3) ** 2, np.triu(np.ones((3, 3)))
    model = jb.fit(
        squares,
        np.eye(3),
        y,
        base_margin=margin,
        multi_strategy=strategy,
        **STUMP | {"max_depth": 2},
    )
    assert_allclose(model.predict(np.eye(3), base_margin=margin), y, atol=1e-12)
    assert len(model.forest.n_splits) == (1 if strategy == "multi_output_tree" else 3)


def test_sequential_outputs_see_the_ones_before():
    X, y = table([0, 1]), np.array([-1.0, 1])
    loss = jb.Loss(lambda y, f: 0.5 * (y - f.sum()) ** 2, n_outputs=2)
    model = jb.fit(
        loss, X, y, method="newton", multi_strategy="sequential", **STUMP | {"learning_rate": 0.5}
    )
    assert_allclose(model.predict(X)[1], [0.5, 0.25])


def test_auto_checks_the_joint_step():
    loss = jb.Loss(lambda y, f: 0.5 * (y - f.sum()) ** 2, n_outputs=4)
    model = jb.fit(loss, table([0, 1]), [-1.0, 1], **STUMP)
    assert_allclose(model.predict(table([0, 1])).sum(1), [-1, 1])


def test_treeboost_vector_leaves_are_the_joint_minimum():
    X, y = classes()
    X = table(X[:, 1] > 0)
    model = jb.fit(softmax, X, y, method="treeboost", multi_strategy="multi_output_tree", **STUMP)
    own = y[X[:, 0] == 1]
    assert_allclose(model.predict(table([1]))[0], np.bincount(own) / len(own), atol=1e-6)


def test_natural_fits_each_rows_natural_gradient():
    X, y = regression()
    X, fisher = table(X[:, 0] > 0), lambda y, f: jnp.diag(jnp.array([jnp.exp(-2 * f[1]), 2]))
    model = jb.fit(
        jb.Loss(gaussian, n_outputs=2, curvature=fisher), X, y, method="natural", **STUMP
    )
    r = y[X[:, 0] == 1] - y.mean()
    assert_allclose(
        model.predict(table([1]))[0] - model.f0,
        [r.mean(), np.mean(r**2 / y.var() - 1) / 2],
        atol=1e-7,
    )
    with pytest.raises(ValueError, match="curvature"):
        jb.fit(softmax, *classes(), method="natural")


@pytest.mark.parametrize("shift", [1, -1])
def test_labels_out_of_range_are_an_error(shift):
    X, y = classes()
    with pytest.raises(ValueError, match="0…2"):
        jb.fit(softmax, X, y + shift)
    with pytest.raises(ValueError, match=r"eval_set.*0…2"):
        jb.fit(softmax, X, y, eval_set=(X, y + shift))


def test_learnt_parameters_are_cut_back_with_the_model():
    X, y = regression()
    loss = jb.Loss(
        lambda y, f, p: gaussian(y, jnp.stack([f, p["log_scale"]])), params={"log_scale": 0}
    )
    X_valid, y_valid = regression(seed=1)
    model = jb.fit(loss, X, 1000 * y, eval_set=(X_valid, 1000 * y_valid), early_stopping_rounds=5)
    assert model.n_estimators < len(model.history["rho"])
    residuals = 1000 * y - model.predict(X)
    assert np.exp(model.loss_params["log_scale"]) == pytest.approx(
        np.sqrt(np.mean(residuals**2)), rel=0.05
    )
    assert (np.diff(model.history["train_loss"]) <= 0).all()


def test_a_full_hessian_over_many_candidates_trains():
    """Large batches of small solves, which LAPACK would spread over the pool that it runs in."""
    X, z = regression(5000)
    loss = jb.Loss(softmax.fn, n_outputs=6)
    model = jb.fit(
        loss, X, np.digitize(z, [-2, -1, 0, 1, 2]), hessian="full", n_estimators=5, max_bins=2000
    )
    assert (np.diff(model.history["train_loss"]) < -0.01).all()


def test_reading_only_the_unfinished_leaves_rows_changes_nothing(monkeypatch):
    X, y = regression()
    y, options = (
        np.digitize(y, [-2, 0]),
        {"n_estimators": 5, "subsample": 0.8, "learning_rate": 0.7},
    )
    expected = jb.fit(softmax, X, y, **options).predict(X)
    monkeypatch.setattr(compiling, "_compiled", type(compiling._compiled)())
    monkeypatch.setattr(exact, "COSTLY_OUTPUTS", 2)
    monkeypatch.setattr(exact, "COSTLY_SCORES", 1)
    assert_allclose(jb.fit(softmax, X, y, **options).predict(X), expected, atol=1e-9)
