"""The scikit-learn estimators."""

import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from common import poisson
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.inspection import partial_dependence
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import (
    check_class_weight_classifiers,
    check_sample_weight_equivalence_on_dense_data,
    check_sample_weight_equivalence_on_sparse_data,
    parametrize_with_checks,
)

import jaxboost as jb
from jaxboost.training.options import Options

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 3))
Y = 2 * X[:, 0] + np.abs(X[:, 1]) + rng.normal(size=len(X)) / 10
BINARY, CODES = (Y > 1).astype(int), np.digitize(Y, [0, 2])
FRAME = pd.DataFrame(
    {
        "a": X[:, 0],
        "b": X[:, 1],
        "colour": pd.Categorical(np.array(["red", "green", "blue"])[CODES]),
    }
)


def expected_failures(estimator):
    reason = (
        "The default reg_lambda is one mean row's weight, so that scaling the weights changes "
        "nothing; repeating rows changes it. With a fixed reg_lambda the check passes."
    )
    return {
        "check_sample_weight_equivalence_on_dense_data": reason,
        "check_sample_weight_equivalence_on_sparse_data": reason,
        "check_class_weight_classifiers": (
            "A leaf that holds one class alone predicts it, however small its weight. The check "
            "gives scikit-learn's own trees a least leaf weight, and with one it passes here too."
        ),
    }


@parametrize_with_checks(
    [jb.JaxBoostRegressor(n_estimators=20), jb.JaxBoostClassifier(n_estimators=20)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [jb.JaxBoostRegressor, jb.JaxBoostClassifier])
@pytest.mark.parametrize(
    "check",
    [check_sample_weight_equivalence_on_dense_data, check_sample_weight_equivalence_on_sparse_data],
)
def test_weights_equal_repeated_rows_with_a_fixed_lambda(kind, check):
    check(kind.__name__, kind(n_estimators=20, reg_lambda=1))


def test_an_overwhelming_class_weight_wins_when_leaves_need_some_weight():
    classifier = jb.JaxBoostClassifier(n_estimators=20, min_child_weight=1)
    check_class_weight_classifiers("JaxBoostClassifier", classifier)


def test_importing_jaxboost_does_not_import_scikit_learn():
    subprocess.run(
        [sys.executable, "-c", "import sys, jaxboost; assert 'sklearn' not in sys.modules"],
        check=True,
    )


def test_parameters_are_the_options_of_fit_with_their_defaults():
    with_rows = {"sample_weight", "base_margin", "group", "eval_set"}
    options = {
        field.name: field.default
        for field in dataclasses.fields(Options)
        if field.name not in with_rows
    }
    own = dict.fromkeys(["loss", "validation_fraction", "scoring", "time_limit"])
    assert jb.JaxBoostRegressor().get_params() == options | own | {"autofit": False}
    assert jb.JaxBoostClassifier().get_params() == (
        jb.JaxBoostRegressor().get_params() | {"class_weight": None}
    )


def test_regressor_gives_the_model_that_fit_does():
    loss, weight = lambda y, f: jnp.abs(y - f), np.linspace(0, 2, len(Y))
    options = {"n_estimators": 7, "max_depth": 2, "subsample": 0.7, "random_state": 3}
    regressor = jb.JaxBoostRegressor(loss, **options).fit(X, Y, weight, base_margin=X[:, 2])
    model = jb.fit(loss, X, Y, sample_weight=weight, base_margin=X[:, 2], **options)
    np.testing.assert_array_equal(
        regressor.predict(X, base_margin=0), model.predict(X, base_margin=0)
    )
    assert len(list(regressor.staged_predict(X, base_margin=0))) == regressor.n_estimators_ == 7


def test_pickles_with_a_lambda():
    regressor = jb.JaxBoostRegressor(
        lambda y, f: jnp.abs(y - f), learning_rate=lambda round: 0.3
    ).fit(X, Y)
    restored = pickle.loads(pickle.dumps(regressor))
    np.testing.assert_array_equal(restored.predict(X), regressor.predict(X))
    np.testing.assert_array_equal(restored.fit(X, Y).predict(X), regressor.predict(X))


def test_regressor_takes_dict_targets():
    loss = lambda y, f: y["trust"] * (y["value"] - f) ** 2
    assert (
        jb.JaxBoostRegressor(loss).fit(X, {"value": Y, "trust": 1 + X[:, 2] ** 2}).score(X, Y)
        > 0.99
    )


def test_random_state_may_be_a_generator():
    def predictions(seed):
        return (
            jb.JaxBoostRegressor(subsample=0.5, random_state=np.random.RandomState(seed))
            .fit(X, Y)
            .predict(X)
        )

    assert (predictions(1) == predictions(1)).all() and (predictions(1) != predictions(2)).any()


@pytest.mark.parametrize(
    "labels",
    [
        ["no", "yes"],
        [False, True],
        [-1, 1],
        [3.0, 7.0],
        pd.Categorical(["a", "b"]),
        pl.Series(["a", "b"]),
    ],
)
def test_classifier_takes_labels_of_any_type(labels):
    y = np.array(labels)[BINARY] if isinstance(labels, list) else labels[BINARY]
    classifier = jb.JaxBoostClassifier().fit(X, y)
    assert classifier.classes_.tolist() == list(labels)
    assert classifier.predict(X).tolist() == list(y)
    np.testing.assert_array_equal(
        classifier.predict_proba(X)[:, 1], jb.fit(jb.losses.logistic(), X, BINARY).predict(X)
    )


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda y, f: jax.nn.softplus(f) - y * f, BINARY),
        (lambda y, f: jax.nn.logsumexp(f) - f[y], CODES),
    ],
)
def test_a_bare_loss_gets_codes_and_a_link(loss, y):
    own, default = (
        jb.JaxBoostClassifier(loss, n_estimators=2).fit(X, 10 * y + 5) for loss in (loss, None)
    )
    np.testing.assert_allclose(own.predict_proba(X), default.predict_proba(X), rtol=1e-6)
    np.testing.assert_allclose(list(own.staged_predict_proba(X))[-1], own.predict_proba(X))
    np.testing.assert_array_equal(list(own.staged_predict(X))[-1], own.predict(X))


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (jb.losses.softmax(2), BINARY),
        (jb.Loss(lambda y, f: jax.nn.softplus(f).sum() - f[y], n_outputs=3, link="sigmoid"), CODES),
    ],
)
def test_probabilities_sum_to_one_with_a_score_for_each_class(loss, y):
    classifier = jb.JaxBoostClassifier(loss).fit(X, y)
    np.testing.assert_allclose(classifier.predict_proba(X).sum(1), 1)
    np.testing.assert_array_equal(classifier.predict(X), y)
    np.testing.assert_array_equal(classifier.predict_proba(X).argmax(1), y)


@pytest.mark.parametrize("pack", [lambda X, y: (X, y), jb.Dataset])
def test_eval_set_holds_the_users_labels(pack):
    y, rows = 10 * CODES + 5, CODES > 0  # the validation rows lack the first class
    classifier = jb.JaxBoostClassifier(n_estimators=5).fit(X, y, eval_set=pack(X[rows], y[rows]))
    log_loss = -np.log(classifier.predict_proba(X)[rows, CODES[rows]]).mean()
    np.testing.assert_allclose(classifier.model_.history["valid_loss"][-1], log_loss)


@pytest.mark.parametrize(
    ("loss", "y", "eval_set", "message"),
    [
        (None, BINARY, (X, CODES), r"labels that y lacks: \[2\]"),
        (None, 0 * BINARY, None, "only one class"),
        (jb.losses.logistic(), CODES, None, "3 classes, so the loss needs n_outputs=3"),
        (jb.losses.poisson(), BINARY, None, "needs link="),
    ],
)
def test_classifier_refuses(loss, y, eval_set, message):
    classifier = jb.JaxBoostClassifier(loss)
    with pytest.raises(ValueError, match=message):
        classifier.fit(X, y, eval_set=eval_set)
    with pytest.raises(NotFittedError):
        classifier.predict(X)


@pytest.mark.parametrize("labels", [["a", "bb", "ccc", "d"], [-1, 5, 7, 9]])
def test_a_continued_classifier_keeps_its_classes(labels, tmp_path):
    labels = np.array(labels)
    first = jb.JaxBoostClassifier(n_estimators=20).fit(X, labels[CODES])
    first.model_.save(tmp_path / "model")
    second = jb.JaxBoostClassifier(n_estimators=2, init_model=jb.load(tmp_path / "model"))
    with pytest.raises(ValueError, match=rf"\[{labels[3].item()!r}\], which init_model lacks"):
        second.fit(X, labels[CODES + 1])
    for rows in (CODES > 0, CODES == 1):
        second.fit(X[rows], labels[CODES[rows]], eval_set=(X, labels[CODES]))
        np.testing.assert_array_equal(second.classes_, labels[:3])
        assert second.score(X[rows], labels[CODES[rows]]) > 0.95


def test_frames_keep_their_categories_and_are_read_by_name():
    regressor = jb.JaxBoostRegressor().fit(FRAME, CODES**2.0)
    assert regressor.feature_names_in_.tolist() == ["a", "b", "colour"]
    np.testing.assert_allclose(regressor.feature_importances_, [0, 0, 1], atol=1e-12)
    expected = regressor.predict(FRAME)
    np.testing.assert_array_equal(regressor.predict(FRAME[["colour", "b", "a"]]), expected)
    np.testing.assert_array_equal(regressor.predict(pl.DataFrame(FRAME.to_dict("list"))), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(FRAME), expected)
    with pytest.raises(ValueError, match="colour"):
        regressor.predict(FRAME[["a", "b"]])


def test_partial_dependence_on_a_category():
    regressor = jb.JaxBoostRegressor().fit(FRAME, CODES**2.0)
    result = partial_dependence(regressor, FRAME, ["colour"], categorical_features=["colour"])
    assert result["grid_values"][0].tolist() == ["blue", "green", "red"]
    np.testing.assert_allclose(result["average"][0], [4, 1, 0], atol=1e-3)


def test_partial_dependence_of_a_classifier():
    average = partial_dependence(jb.JaxBoostClassifier().fit(X, BINARY), X, [0], grid_resolution=3)[
        "average"
    ][0]
    assert average[0] < 0.1 and average[-1] > 0.9


def test_cross_validates_in_a_pipeline():
    assert (
        cross_val_score(make_pipeline(StandardScaler(), jb.JaxBoostRegressor()), X, Y).min() > 0.8
    )


def test_grid_search_in_two_processes_with_a_lambda():
    regressor = jb.JaxBoostRegressor(lambda y, f: jnp.abs(y - f))
    searches = (
        GridSearchCV(regressor, {"n_estimators": [1, 50]}, n_jobs=n, error_score="raise")
        for n in (1, 2)
    )
    serial, parallel = (search.fit(X, Y) for search in searches)
    assert parallel.best_params_ == {"n_estimators": 50}
    np.testing.assert_array_equal(
        serial.cv_results_["mean_test_score"], parallel.cv_results_["mean_test_score"]
    )


def test_a_margin_is_routed_to_the_score_which_may_be_the_loss():
    margin, counts = X[:, 2], np.round(np.exp(X[:, 0] / 2 + X[:, 2]))
    regressor = jb.JaxBoostRegressor(poisson, n_estimators=5, scoring="loss")
    with config_context(enable_metadata_routing=True):
        scores = cross_val_score(regressor, X, counts, cv=3, params={"base_margin": margin})
    result = jb.cv(poisson, X, counts, folds=KFold(3), n_estimators=5, base_margin=margin)
    np.testing.assert_allclose(scores, -result.scores)
    regressor.set_params(scoring=None).fit(X, counts, base_margin=margin)
    expected = r2_score(counts, regressor.predict(X, base_margin=margin))
    assert regressor.score(X, counts, base_margin=margin) == expected


def test_validation_fraction_holds_rows_out_to_stop_on():
    noisy = Y + np.random.default_rng(1).normal(size=len(Y))
    regressor = jb.JaxBoostRegressor(validation_fraction=0.25, early_stopping_rounds=3)
    model = regressor.fit(X, noisy).model_
    assert model.n_estimators == model.history["valid_loss"].argmin() + 1 < 100
    assert model.dump()["trees"][0]["nodes"][0]["weight"] == 90


@pytest.mark.parametrize("class_weight", ["balanced", {"yes": 3}])
def test_class_weights_are_sample_weights_in_training_and_validation(class_weight):
    labels = np.array(["no", "yes"])[BINARY]
    weighted = jb.JaxBoostClassifier(n_estimators=3, class_weight=class_weight, scoring="loss")
    history = weighted.fit(X, labels, eval_set=(X, labels)).model_.history
    weight = compute_sample_weight(class_weight, labels)
    plain = jb.JaxBoostClassifier(n_estimators=3).fit(X, labels, weight)
    np.testing.assert_allclose(weighted.predict_proba(X), plain.predict_proba(X))
    np.testing.assert_allclose(history["valid_loss"], history["train_loss"])
    np.testing.assert_allclose(weighted.score(X, labels, weight), -history["train_loss"][-1])


@pytest.mark.parametrize("y", [BINARY, CODES])
def test_log_probabilities_and_staged_scores(y):
    classifier = jb.JaxBoostClassifier(n_estimators=3).fit(X, y)
    np.testing.assert_allclose(np.exp(classifier.predict_log_proba(X)), classifier.predict_proba(X))
    margin = 1000 * classifier.decision_function(X)
    assert np.isfinite(classifier.predict_log_proba(X, base_margin=margin)).all()
    *_, last = classifier.staged_decision_function(X)
    np.testing.assert_allclose(last, classifier.decision_function(X))


def test_autofit_holds_fixed_the_parameters_that_were_changed():
    fixed = {"n_estimators": 5, "grow_policy": "depthwise"}
    regressor = jb.JaxBoostRegressor(autofit=True, **fixed).fit(X, Y)
    model = jb.autofit(jb.losses.squared(), X, Y, **fixed)
    np.testing.assert_array_equal(regressor.predict(X), model.predict(X))
