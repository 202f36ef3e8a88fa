import numpy as np
import pytest
from common import logistic, regression, softmax, squared
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

import jaxboost as jb

X, y = regression()
LINEAR = {"base_learner": "linear", "reg_lambda": 0}


@pytest.mark.parametrize(
    "features",
    [X * [1e-6, 1, 1e6] + [0, 1e4, 0], X[:, [0, 1, 1]], np.column_stack([X[:, :2], 0 * y + 0.1])],
)
def test_it_converges_to_least_squares(features):
    model = jb.fit(squared, features, y, n_estimators=300, eval_set=(features, y), **LINEAR)
    standard = (features - features[0]) / np.maximum(np.ptp(features, axis=0), 1e-300)
    assert_allclose(
        model.predict(features), LinearRegression().fit(standard, y).predict(standard), atol=1e-6
    )
    assert_allclose(model.history["valid_loss"], model.history["train_loss"])


def test_one_newton_round_is_weighted_ridge_and_can_be_continued():
    w = np.random.default_rng(0).uniform(0.5, 2, len(y))
    options = {
        "base_learner": "linear",
        "method": "newton",
        "reg_lambda": 50,
        "learning_rate": 1,
        "sample_weight": w,
    }
    first = jb.fit(squared, X, y, n_estimators=1, **options)
    assert_allclose(first.predict(X), Ridge(alpha=50).fit(X, y, w).predict(X))
    continued = jb.fit(squared, X, y, n_estimators=1, init_model=first, **options)
    assert_allclose(
        list(continued.staged_predict(X))[1],
        jb.fit(squared, X, y, n_estimators=2, **options).predict(X),
    )


@pytest.mark.parametrize(
    ("loss", "cuts", "options"),
    [
        (jb.Loss(logistic, link="sigmoid"), [0], {"method": "gradient", "line_search": True}),
        (softmax, [-1, 1], {"hessian": "full"}),
    ],
)
def test_it_reaches_logistic_regression(loss, cuts, options):
    labels = np.digitize(y, cuts)
    model = jb.fit(loss, X, labels, learning_rate=1, **LINEAR, **options)
    expected = LogisticRegression(C=np.inf, tol=1e-10).fit(X, labels).predict_proba(X)
    assert_allclose(model.predict(X), expected[:, 1] if len(cuts) == 1 else expected, atol=1e-5)


def test_a_missing_value_counts_as_the_mean():
    gappy = np.where(X > 1.5, np.nan, X)
    filled = np.where(X > 1.5, np.nanmean(gappy, axis=0), X)
    model = jb.fit(
        squared, gappy, y, n_estimators=1, learning_rate=1, eval_set=(gappy, y), **LINEAR
    )
    assert_allclose(
        model.predict(gappy), LinearRegression().fit(filled, y).predict(filled), atol=1e-10
    )


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (X.round(), {"categorical_features": [1]}, "One-hot"),
        (np.where(X > 2, np.inf, X), {}, "infinity"),
        (X, {"monotone_constraints": {0: 1}}, "monotone_constraints"),
    ],
)
def test_what_a_line_cannot_use_is_refused(features, options, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(squared, features, y, **LINEAR, **options)
