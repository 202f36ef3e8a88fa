"""The named methods against hand calculations and other libraries."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import xgboost
from common import STUMP, absolute, leaf_of, logistic, poisson, regression, squared, table
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from sklearn.ensemble import GradientBoostingClassifier

import jaxboost as jb

METHODS = ["gradient", "hybrid", "newton", "treeboost", "auto"]


@pytest.mark.parametrize("method", METHODS)
def test_worked_example(method):
    X, y = table(np.arange(1, 11)), [5.56, 5.7, 5.91, 6.4, 6.8, 7.05, 8.9, 8.7, 9, 9.05]
    model = jb.fit(squared, X, y, method=method, n_estimators=2, max_depth=1, reg_lambda=0)
    assert model.f0 == pytest.approx(7.307, abs=1e-12)
    assert model.forest.threshold.tolist() == [6.5, 6.5]
    assert_allclose(model.forest.value[:2, 0], [-1.070333, 1.6055], atol=1e-6)
    assert_allclose(model.predict(X), [7.103637] * 6 + [7.612045] * 4, atol=1e-6)


@pytest.mark.parametrize(
    ("reg_lambda", "gamma", "min_child_weight"), [(1, 0, 1), (5, 0.5, 3), (0.1, 2, 0)]
)
def test_newton_gives_xgboost_scores(reg_lambda, gamma, min_child_weight):
    X, z = regression(800, levels=8)
    X[np.random.default_rng(1).random(X.shape) < 0.15] = np.nan
    shared = {
        "reg_lambda": reg_lambda,
        "gamma": gamma,
        "min_child_weight": min_child_weight,
        "max_depth": 3,
    }
    ours = jb.fit(
        logistic, X, z > 0, method="newton", n_estimators=20, min_samples_leaf=1, init=0, **shared
    )
    params = {
        "objective": "binary:logistic",
        "base_score": 0.5,
        "eta": 0.1,
        "tree_method": "hist",
        "nthread": 1,
    }
    theirs = xgboost.train(params | shared, xgboost.DMatrix(X, z > 0), 20)
    assert_allclose(ours.predict(X), theirs.inplace_predict(X, predict_type="margin"), atol=1e-3)


@pytest.mark.parametrize("shape", [{"max_depth": 3}, {"max_depth": None, "max_leaves": 6}])
def test_hybrid_gives_scikit_learn_scores(shape):
    X, z = regression(800, levels=8)
    ours = jb.fit(
        logistic,
        X,
        z > 0,
        method="hybrid",
        n_estimators=20,
        min_samples_leaf=5,
        reg_lambda=0,
        **shape,
    )
    theirs = GradientBoostingClassifier(
        n_estimators=20,
        min_samples_leaf=5,
        max_depth=shape["max_depth"],
        max_leaf_nodes=shape.get("max_leaves"),
    )
    assert_allclose(ours.predict(X), theirs.fit(X, z > 0).decision_function(X), atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_rho_is_scipys_minimum(method):
    X, z = regression()
    rng = np.random.default_rng(0)
    y, w = rng.poisson(np.exp(z)), rng.uniform(0.5, 2, len(z))
    model = jb.fit(
        poisson,
        X,
        y,
        sample_weight=w,
        method=method,
        line_search=True,
        n_estimators=3,
        reg_lambda=20,
    )
    scores = [np.full(len(y), model.f0), *model.staged_predict(X)]
    for before, after, rho in zip(scores, scores[1:], model.history["rho"], strict=False):
        tree = (after - before) / (0.1 * rho)
        best = minimize_scalar(
            lambda t, F, d: w @ (np.exp(F + t * d) - y * (F + t * d)), (0, 1), args=(before, tree)
        )
        assert rho == pytest.approx(best.x, rel=1e-6)


def test_treeboost_leaves_are_weighted_medians():
    X, y = regression()
    w = np.random.default_rng(0).uniform(0.5, 2, len(y))
    model = jb.fit(absolute, X, y, sample_weight=w, method="treeboost", **STUMP | {"max_depth": 3})
    leaf = leaf_of(model, X)
    medians = [
        np.quantile(y[leaf == k], 0.5, weights=w[leaf == k], method="inverted_cdf")
        for k in range(8)
    ]
    assert_allclose(model.predict(X), np.array(medians)[leaf], atol=1e-12)


def test_default_lambda_is_one_typical_row():
    X, y, w = table([0, 0, 1, 1]), np.array([0.0, 0, 1, 1]), np.array([1.0, 5, 2, 4])
    for method in ("gradient", "newton"):
        model = jb.fit(
            squared, X, y, sample_weight=w, method=method, n_estimators=1, learning_rate=1
        )
        typical = w.mean() if method == "gradient" else np.minimum(w, np.percentile(w, 99)).mean()
        assert_allclose(model.predict(X)[-1], 0.5 + 3 / (6 + typical))


@pytest.mark.parametrize("method", ["newton", "hybrid"])
def test_a_loss_with_no_curvature_points_to_auto(method):
    with pytest.raises(jb.TrainingError, match=r'round 1: h is 0.*method="auto"') as caught:
        jb.fit(absolute, *regression(), method=method, reg_lambda=1)
    assert pickle.loads(pickle.dumps(caught.value)).model.n_estimators == 0


def test_negative_curvature_is_an_error_even_under_a_line_search():
    cauchy = lambda y, f: jnp.log1p((y - f) ** 2)
    X, y = table([0, 0, 0, 1, 1]), [0, 0, 0, 5, 5.0]
    with pytest.raises(jb.TrainingError, match=r"H \+ λ is not positive"):
        jb.fit(cauchy, X, y, method="hybrid", line_search=True, reg_lambda=0)


def test_divergence_keeps_the_completed_rounds():
    X, y = regression()
    with pytest.raises(jb.TrainingError, match="not finite") as caught:
        jb.fit(squared, X, y, method="gradient", learning_rate=1e20)
    model = caught.value.model
    assert f"round {model.n_estimators + 1}:" in str(caught.value)
    assert len(model.history["train_loss"]) == model.n_estimators > 1
    assert np.isfinite(model.predict(X)).all()


def test_a_run_that_ends_higher_warns():
    with pytest.warns(RuntimeWarning, match="training loss rose"):
        jb.fit(squared, *regression(), method="gradient", learning_rate=3, n_estimators=3)


def test_the_line_search_stops_where_a_plateau_begins():
    hinge = lambda y, f: (1 - y * f).clip(0) ** 2 * 10
    options = STUMP | {"method": "gradient", "line_search": True, "init": 0}
    model = jb.fit(hinge, table([0, 1]), [-1.0, 1], **options)
    assert_allclose(model.predict(table([0, 1])), [-1, 1], rtol=1e-4)


@pytest.mark.parametrize("one", [lambda f: 1, lambda f: jnp.exp(0 * f)], ids=["cheap", "costly"])
def test_rows_on_a_kink_get_the_middle_slope(one):
    X, y = np.arange(3.0)[:, None], np.array([-1.0, 0, 1])

    def loss(y, f):
        return one(f) * jnp.where(y > f, 3 * (y - f), f - y)

    options = {"init": 0, "learning_rate": 1, "reg_lambda": 0, "line_search": False}
    model = jb.fit(loss, X, y, method="gradient", n_estimators=1, **options)
    assert model.predict(X).tolist() == [-1, 1, 3]
