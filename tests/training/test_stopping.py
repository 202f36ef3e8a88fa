"""Early stopping and `init_model` give the right model, or say why they cannot."""

import functools
import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from common import logistic, regression, squared
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import jaxboost as jb
from jaxboost.training.metrics import as_metric
from jaxboost.training.options import Options

X, Y = regression()
X_VALID, Y_VALID = regression(seed=1)


def classify(metric):
    valid = X_VALID, 1.0 * (Y_VALID > 0)
    return jb.fit(
        logistic, X, 1.0 * (Y > 0), eval_set=valid, metric=metric, early_stopping_rounds=5
    )


def test_a_score_of_scikit_learns_is_maximised():
    model = classify(metrics.roc_auc_score)
    auc = model.history["valid_metric"]
    assert model.n_estimators == auc.argmax() + 1 > 5
    assert auc.max() == pytest.approx(metrics.roc_auc_score(Y_VALID > 0, model.predict(X_VALID)))


@pytest.mark.parametrize(
    ("metric", "greater_is_better"),
    [
        (metrics.r2_score, True),
        (metrics.matthews_corrcoef, True),
        (functools.partial(metrics.d2_pinball_score, alpha=0.9), True),
        (metrics.brier_score_loss, False),
        (metrics.mean_absolute_error, False),
    ],
)
def test_the_direction_of_scikit_learns_metrics(metric, greater_is_better):
    assert as_metric(metric).greater_is_better == greater_is_better


def test_any_other_metric_that_runs_against_the_loss_is_named():
    def my_auc(y, scores):
        return metrics.roc_auc_score(y, scores)

    with pytest.warns(RuntimeWarning, match="'my_auc'.*greater_is_better=True"):
        classify(my_auc)
    assert classify(jb.Metric(my_auc)).n_estimators == classify(metrics.roc_auc_score).n_estimators


def test_a_metric_that_is_always_nan_is_an_error():
    with pytest.raises(jb.TrainingError, match=r"round 1 on.*metric"):
        classify(lambda y, scores: np.nan)


def on_log_scale(y, f):
    return squared(jnp.log(y), f)


def test_a_validation_row_outside_the_domain_is_named():
    y, weight = np.exp(Y_VALID), np.arange(len(Y_VALID)) != 3
    y[17] = -2.5
    valid = jb.Dataset(X_VALID, y, sample_weight=weight)
    with pytest.raises(ValueError, match=r"eval_set.*row 17, where y = -2.5"):
        jb.fit(on_log_scale, X, np.exp(Y), eval_set=valid, early_stopping_rounds=5)


def test_a_validation_row_that_leaves_the_domain_later_is_named_too():
    def loss(y, f):
        return squared(y["value"], f) + 0 * jnp.sqrt(y["limit"] - f)

    row, limit = X_VALID[:, 0].argmax(), np.full(len(Y), 99.0)
    y = {"value": Y_VALID, "limit": np.where(np.arange(len(Y)) == row, 0.5, limit)}
    with pytest.raises(jb.TrainingError, match=f"validation loss is NaN.*row {row},"):
        jb.fit(
            loss, X, {"value": Y, "limit": limit}, eval_set=(X_VALID, y), early_stopping_rounds=5
        )


def test_a_rejected_tree_that_is_not_finite_adds_nothing():
    def leaf(round, leaves):
        return jnp.where(round.index == 1, jnp.nan, jb.methods.newton_leaves(round, leaves))

    method = jb.Method(jb.methods.newton_splits, leaf, jb.methods.safe_step)
    model = jb.fit(squared, X, Y, method=method, n_estimators=4, eval_set=(X_VALID, Y_VALID))
    assert_array_equal(model.history["rho"], [1, 0, 1, 1])
    expected = [squared(Y_VALID, stage).mean() for stage in model.staged_predict(X_VALID)]
    assert_allclose(model.history["valid_loss"], expected)


def test_early_stopping_may_keep_no_new_round():
    first = jb.fit(squared, X, Y, n_estimators=40)
    options = {"init_model": first, "eval_set": (X_VALID, Y_VALID), "early_stopping_rounds": 3}
    for metric in (None, metrics.r2_score):
        model = jb.fit(squared, X, -Y, metric=metric, **options)
        assert (model.n_estimators, len(model.history["rho"])) == (40, 43)
        assert_array_equal(model.predict(X), first.predict(X))


@pytest.mark.parametrize(
    "constraint",
    [
        {"monotone_constraints": {1: 1}},
        {"interaction_constraints": [[0], [1], [2]]},
        {"categorical_features": [2]},
    ],
)
def test_an_init_model_must_obey_the_new_fits_constraints(constraint):
    X, y = regression(levels=8)
    free, obeying = (jb.fit(squared, X, y, n_estimators=3, **given) for given in ({}, constraint))
    assert jb.fit(squared, X, y, n_estimators=2, init_model=obeying, **constraint).n_estimators == 5
    with pytest.raises(ValueError, match=next(iter(constraint))):
        jb.fit(squared, X, y, init_model=free, **constraint)


def test_a_dataset_may_not_have_categories_that_the_init_model_lacks():
    X, y = regression(levels=8)
    first = jb.fit(squared, X, y, n_estimators=1)
    with pytest.raises(ValueError, match=r"categorical_features.*'x2'"):
        jb.fit(squared, jb.Dataset(X, y, categorical_features=[2]), init_model=first)


def test_only_true_from_a_callback_stops_a_fit():
    answers = [jnp.array(3.0), jnp.ones(2), np.float64(1), 1, "yes", jnp.array(True)]
    callbacks = [lambda info: answers[info.round - 1]]
    assert jb.fit(squared, X, Y, callbacks=callbacks).n_estimators == len(answers)


def test_the_signature_and_the_help_of_fit_show_every_option():
    parameters = inspect.signature(jb.fit).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert defaults == vars(Options())
    assert [name for name in defaults if f" {name}: " not in jb.fit.__doc__] == []


@pytest.mark.parametrize("method", ["auto", jb.methods.dart("newton")])
def test_several_sets_and_metrics_are_logged_and_the_first_of_each_stops(method):
    sets = {"z": (X_VALID, Y_VALID), "train": (X, Y), "a": (X_VALID[:50], -Y_VALID[:50])}
    named = {"r2": "r2", "mae": metrics.mean_absolute_error}
    options = {"method": method, "learning_rate": 0.5, "early_stopping_rounds": 3}
    model = jb.fit(squared, X, Y, eval_set=sets, metric=named, **options)
    assert model.n_estimators == model.history["z_r2"].argmax() + 1 > 1
    for name, (rows, y) in sets.items():
        prediction, last = model.predict(rows), model.n_estimators - 1
        assert_allclose(model.history[f"{name}_loss"][last], squared(y, prediction).mean())
        assert_allclose(model.history[f"{name}_r2"][last], metrics.r2_score(y, prediction))
        assert_allclose(model.history[f"{name}_mae"][last], abs(y - prediction).mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_set": {"train": (X_VALID, Y_VALID)}}, "another name"),
        ({"eval_set": {"late": (X_VALID[:, :2], Y_VALID)}}, r"eval_set\['late'\]"),
        ({"eval_set": (X, Y), "metric": {"loss": "r2"}}, "two meanings"),
        ({"eval_set": (X, Y), "metric": "auc_roc"}, "not the name of a scikit-learn scorer"),
    ],
)
def test_names_that_cannot_be_used(options, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(squared, X, Y, **options)


def test_a_scorers_name_reads_predictions_through_the_link():
    y, weight = 1.0 * (Y > 0), np.linspace(1, 2, len(Y))
    shares = 1 / (1 + np.exp(-X[:, 0]))
    expected = {
        "accuracy": metrics.accuracy_score(y, shares > 0.5, sample_weight=weight),
        "roc_auc": metrics.roc_auc_score(y, shares, sample_weight=weight),
        "neg_log_loss": -metrics.log_loss(y, shares, sample_weight=weight),
    }
    for name, value in expected.items():
        assert as_metric(name, "sigmoid")(y, shares, weight) == pytest.approx(value)
        assert as_metric(name, None)(y, X[:, 0], weight) == pytest.approx(value)
    codes = np.digitize(Y, [-0.5, 0.5])
    assert as_metric("accuracy", None)(codes, X) == np.mean(X.argmax(1) == codes)
    with pytest.raises(ValueError, match="scores a classifier"):
        as_metric("accuracy", "exp")
