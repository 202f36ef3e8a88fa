"""The options of `fit`: weights, margins, validation, stopping and continuing."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from common import STUMP, regression, squared, table
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb

X, y = regression()
X_valid, y_valid = regression(seed=1)


def test_weights_reach_f0():
    model = jb.fit(squared, table([0, 0]), [0, 10.0], sample_weight=[9, 1])
    assert model.predict(table([0])) == pytest.approx(1)


def test_a_weight_is_that_many_rows_in_splits_leaves_rho_and_validation():
    w = np.random.default_rng(0).integers(1, 3, len(y))
    options = {
        "reg_lambda": 9,
        "min_samples_leaf": 1,
        "line_search": True,
        "n_estimators": 5,
        "max_bins": 500,
    }
    weighted = jb.fit(
        squared,
        X,
        y,
        sample_weight=w,
        eval_set=jb.Dataset(X_valid, y_valid, sample_weight=w),
        **options,
    )
    repeated = jb.fit(
        squared,
        X.repeat(w, 0),
        y.repeat(w),
        eval_set=(X_valid.repeat(w, 0), y_valid.repeat(w)),
        **options,
    )
    assert_allclose(weighted.predict(X_valid), repeated.predict(X_valid), atol=1e-10)
    for key in ("train_loss", "valid_loss", "rho"):
        assert_allclose(weighted.history[key], repeated.history[key])


def test_rows_of_weight_zero_count_for_nothing():
    more = np.vstack([X, X_valid]), np.append(y, np.nan * y)
    model = jb.fit(squared, *more, sample_weight=np.repeat([1, 0], len(y)), subsample=0.5)
    assert_array_equal(
        model.predict(X_valid), jb.fit(squared, X, y, subsample=0.5).predict(X_valid)
    )


def test_a_dict_of_targets():
    loss = jb.Loss(lambda y, f: y["exposure"] * jnp.exp(f) - y["claims"] * f, link="exp")
    model = jb.fit(loss, table([0, 0, 1]), {"claims": [1, 2, 8], "exposure": [2.0, 4, 2]}, **STUMP)
    assert_allclose(model.predict(table([0, 1])), [0.5, 4])


def test_a_margin_is_an_offset_that_cannot_be_forgotten():
    margin = 5 * X[:, 1]
    model = jb.fit(squared, X, y + margin, base_margin=margin, n_estimators=5)
    expected = jb.fit(squared, X, y, n_estimators=5).predict(X)
    assert_allclose(model.predict(X, base_margin=margin), expected + margin, atol=1e-10)
    assert_allclose(model.predict(X, base_margin=0), expected, atol=1e-10)
    for forgetful in (
        lambda: model.predict(X),
        lambda: model.staged_predict(X),
        lambda: jb.fit(squared, X, y, base_margin=margin, eval_set=(X, y)),
        lambda: jb.fit(squared, X, y, init_model=model),
    ):
        with pytest.raises(ValueError, match="base_margin"):
            forgetful()


def test_early_stopping_keeps_the_round_with_the_lowest_validation_loss():
    model = jb.fit(
        squared, X, y, eval_set=(X_valid, y_valid), early_stopping_rounds=7, n_estimators=1000
    )
    logged = model.history["valid_loss"]
    assert model.n_estimators == logged.argmin() + 1 == len(logged) - 7
    assert np.mean(squared(y_valid, model.predict(X_valid))) == pytest.approx(
        logged.min(), rel=1e-12
    )
    staged = [np.mean(squared(y_valid, f)) for f in model.staged_predict(X_valid)]
    assert_allclose(staged, logged[: model.n_estimators])
    assert np.mean(squared(y_valid, model.predict(X_valid, n_estimators=3))) == pytest.approx(
        logged[2]
    )


def test_a_metric_sees_linked_predictions_and_weights_and_ties_go_to_the_earliest():
    scores, seen = iter([3, 1, 2, 1, 1, 0]), []

    def metric(y, prediction, sample_weight):
        seen.append((y, prediction, sample_weight))
        return next(scores)

    valid = jb.Dataset(X_valid, y_valid, sample_weight=np.full(len(y), 2))
    model = jb.fit(
        jb.Loss(squared, link="exp"), X, y, eval_set=valid, metric=metric, early_stopping_rounds=3
    )
    assert (model.n_estimators, model.history["valid_metric"].tolist()) == (2, [3, 1, 2, 1, 1])
    assert_allclose(
        seen[1], [y_valid, np.exp(model.predict(X_valid, raw=True)), np.full(len(y), 2)]
    )


def test_target_loss_stops_at_the_first_round_under_it():
    losses = jb.fit(squared, X, y, target_loss=0.1).history["train_loss"]
    assert losses[-1] <= 0.1 < losses[-2]


def test_callbacks_see_each_round_and_can_stop_the_fit():
    seen = []
    model = jb.fit(squared, X, y, callbacks=[seen.append, lambda info: info.round == 4])
    assert [(info.round, info.model.n_estimators, len(info.history["rho"])) for info in seen] == [
        (r, r, r) for r in (1, 2, 3, 4)
    ]
    assert_array_equal(seen[1].model.predict(X), model.predict(X, n_estimators=2))


def test_a_schedule_sets_each_rounds_rate():
    options = STUMP | {"n_estimators": 2, "learning_rate": optax.linear_schedule(0.5, 0.25, 1)}
    model = jb.fit(squared, table([0, 1]), [-1.0, 1], **options)
    assert_allclose(list(model.staged_predict(table([1]))), [[0.5], [0.625]])


def test_subsampling_takes_an_exact_share_that_follows_the_seed():
    first, again, other = (
        jb.fit(squared, X, y, subsample=0.3, n_estimators=2, random_state=s) for s in (1, 1, 2)
    )
    assert first.forest.weight.sum() == 2 * 120
    assert_array_equal(first.predict(X), again.predict(X))
    assert (first.predict(X) != other.predict(X)).any()


def test_the_progress_bar_shows_only_when_asked(capsys):
    jb.fit(squared, X, y, n_estimators=3)
    assert not capsys.readouterr().err
    jb.fit(squared, X, y, n_estimators=3, verbose=True)
    assert "3/3" in capsys.readouterr().err


def test_a_dataset_trains_and_validates_as_its_arrays_do():
    expected = jb.fit(squared, X, y, eval_set=(X_valid, y_valid), n_estimators=5)
    model = jb.fit(
        squared, jb.Dataset(X, y), eval_set=jb.Dataset(X_valid, y_valid, max_bins=2), n_estimators=5
    )
    assert_array_equal(model.history["valid_loss"], expected.history["valid_loss"])
    with pytest.raises(ValueError, match="sample_weight"):
        jb.fit(squared, jb.Dataset(X, y), sample_weight=abs(y))


def test_continuing_a_model_equals_one_longer_fit():
    options = {"subsample": 0.8, "learning_rate": optax.linear_schedule(0.3, 0.1, 10)}
    first = jb.fit(squared, X, y, n_estimators=4, **options)
    continued = jb.fit(squared, X, y, n_estimators=6, init_model=first, **options)
    whole = jb.fit(squared, X, y, n_estimators=10, **options)
    assert (first.n_estimators, continued.n_estimators) == (4, 10)
    assert_allclose(continued.predict(X_valid), whole.predict(X_valid), atol=1e-10)
    assert_allclose(continued.history["train_loss"], whole.history["train_loss"])


def test_continuing_on_new_levels_leaves_the_old_rounds_as_they_were():
    old = pd.DataFrame({"c": list("mnmnn"), "a": 0, "b": 0})
    new = pd.DataFrame({"b": 0, "a": 0, "c": ["m", "n", *map(str, range(40))]})
    first = jb.fit(squared, old, [0, 1, 0, 1, 1.0], **STUMP)
    target = np.append([0, 1], np.arange(40) % 2 * 4.0)
    continued = jb.fit(squared, new, target, init_model=first, **STUMP | {"max_depth": 3})
    assert_array_equal(continued.predict(new, n_estimators=1), first.predict(new))
    assert_allclose(continued.predict(new), target, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("y", np.where(np.arange(400) == 3, np.nan, y)),
        ("y", y[1:]),
        ("y", y.astype(str)),
        ("y", {"claims": y[1:]}),
        ("y", pd.Series([None, *range(399)], dtype="Int64")),
        ("X", X[:0]),
        ("sample_weight", -abs(y)),
        ("sample_weight", 0 * y),
        ("sample_weight", abs(y[1:])),
        ("base_margin", np.nan * y),
        ("base_margin", X),
        ("n_estimator", 5),
        ("n_estimators", -1),
        ("n_estimators", 2.5),
        ("learning_rate", 0),
        ("learning_rate", np.nan),
        ("max_depth", 0),
        ("max_leaves", 1),
        ("max_bins", 65_536),
        ("min_samples_leaf", 0),
        ("reg_lambda", -1),
        ("subsample", 1.5),
        ("colsample_bynode", 0),
        ("method", "newtom"),
        ("backend", "gpu"),
        ("dtype", "float16"),
        ("init", [0, 1]),
        ("keep_features", [3]),
        ("categorical_features", "street"),
        ("monotone_constraints", {0: 2}),
        ("interaction_constraints", [0, 1]),
        ("early_stopping_rounds", 5),
        ("eval_set", [(X, y)]),
        ("eval_set", (X[:, :2], y)),
        ("callbacks", print),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        jb.fit(squared, **{"X": X, "y": y, name: value})
