"""base_learner="linear_tree", against a ridge fit in each leaf."""

import jax
import numpy as np
import pandas as pd
import pytest
from common import absolute, logistic, regression, softmax, squared
from numpy.testing import assert_allclose

import jaxboost as jb

X, Y = regression(500)
X[::9, 1], X[5, 2] = np.nan, np.inf
LINES = {"base_learner": "linear_tree", "max_depth": 3, "n_estimators": 3, "learning_rate": 0.5}


def paths(nodes, node=0, above=()):
    """Each leaf's number, with the columns that its path tests."""
    own = nodes[node]
    if "leaf" in own:
        return {own["leaf"]: sorted(set(above))}
    above = (*above, own["column"])
    return paths(nodes, own["left"], above) | paths(nodes, own["right"], above)


def test_newton_leaves_are_ridge_fits_on_the_features_of_their_paths():
    label, w = Y > 0, np.linspace(0.5, 2, len(Y))
    x = np.ma.fix_invalid(X, fill_value=0)
    model = jb.fit(logistic, X, label, method="newton", reg_lambda=2, sample_weight=w, **LINES)
    variance = np.ma.average((x - np.ma.average(x, 0, w)) ** 2, 0, w)
    f = np.full(len(Y), model.f0)
    rounds = model.dump()["trees"], model.leaf_indices(X).T, model.staged_predict(X)
    for tree, leaf, stage in zip(*rounds, strict=True):
        p = 1 / (1 + np.exp(-f))
        g, h = w * (p - label), w * p * (1 - p)
        for number, columns in paths(tree["nodes"]).items():
            rows = leaf == number
            own = x[rows][:, columns]
            Z = np.column_stack(
                [np.ones(len(own)), (own - np.ma.average(own, 0, w[rows])).filled(0)]
            )
            A = Z.T @ (h[rows, None] * Z) + 2 * np.diag([1, *variance[columns]])
            f[rows] -= 0.5 * Z @ np.linalg.solve(A, Z.T @ g[rows])
        assert_allclose(stage, f, atol=1e-7)
    with jax.enable_x64(True):
        assert_allclose(model.apply(X), f, atol=1e-7)


def test_auto_never_raises_a_kinked_loss_and_ignores_the_features_units():
    options = LINES | {"learning_rate": 1, "n_estimators": 6}
    model, scaled = jb.fit(absolute, X, Y, **options), X * [1e6, 1e-6, 1] + [1e7, 0, 0]
    assert (np.diff(model.history["train_loss"]) <= 0).all()
    once = options | {"n_estimators": 1}
    other = jb.fit(absolute, scaled, Y, **once)
    assert_allclose(other.predict(scaled), model.predict(X, n_estimators=1), atol=1e-6)


def test_a_line_is_fitted_at_once_and_categories_get_no_slope():
    frame = pd.DataFrame(
        {"x": X[:, 0], "twin": X[:, 0], "town": np.array(["a", "b"])[np.arange(500) % 2]}
    )
    y = 3 * X[:, 0] + 5 * (frame["town"] == "a")
    options = LINES | {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 0}
    model = jb.fit(squared, frame, y, method="newton", **options)
    assert_allclose(model.predict(frame), y, atol=1e-6)
    leaves = [node for node in model.dump()["trees"][0]["nodes"] if "leaf" in node]
    assert_allclose(
        [sum(term["slope"][0] for term in leaf["terms"]) for leaf in leaves], 3, rtol=1e-6
    )


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "sequential", "multi_output_tree"])
def test_several_outputs_predict_what_training_saw(strategy):
    y = np.digitize(Y, [-1, 1])
    model = jb.fit(softmax, X, y, multi_strategy=strategy, **LINES)
    losses = [-np.log(p[np.arange(len(y)), y]).mean() for p in model.staged_predict(X)]
    assert_allclose(model.history["train_loss"], losses)
    assert model.forest.slope.any() and losses[-1] < 0.6 * np.log(3)


def test_what_needs_constant_leaves_is_refused():
    model = jb.fit(logistic, X, Y > 0, method="newton", **LINES)
    calls = [
        lambda: model.shap_values(X),
        model.to_xgboost,
        model.to_onnx,
        lambda: jb.replay(model, logistic, X, Y > 0),
        lambda: jb.fit(logistic, X, Y > 0, monotone_constraints={0: 1}, **LINES),
        lambda: jb.fit(logistic, X, Y > 0, monotone_constraints={0: 1}, init_model=model),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="linear_tree"):
            call()
