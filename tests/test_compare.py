import csv
import dataclasses
import time

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from common import absolute, squared
from sklearn.metrics import mean_squared_error, r2_score

import jaxboost as jb
from jaxboost.data.rows import Rows
from jaxboost.tools.comparison.result import Trial
from jaxboost.tools.selection.splits import random_splits

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * rng.normal(size=200)
SPLIT = TRAIN, VALID, TEST = np.split(rng.permutation(200), [120, 160])
SMALL = {"n_estimators": 30, "learning_rate": 0.5, "max_depth": 3}


def absolute_error(y, prediction, sample_weight=None):
    return np.average(abs(y - prediction), weights=sample_weight)


def compare(loss=squared, X=X, y=Y, **options):
    return jb.compare(loss, X, y, **{"methods": ["newton"], "splits": [SPLIT]} | SMALL | options)


def fit(rows=TRAIN, loss=squared, **options):
    defaults = {"method": "newton", "eval_set": (X[VALID], Y[VALID])} | SMALL
    return jb.fit(loss, X[rows], Y[rows], **defaults | options)


def test_chooses_on_validation_and_scores_on_test():
    models = {rate: fit(learning_rate=rate) for rate in (0.01, 0.5, 1.0)}
    rate = min(models, key=lambda rate: models[rate].history["valid_loss"].min())
    rounds = models[rate].history["valid_loss"].argmin() + 1
    result = compare(grid={"learning_rate": list(models)})
    assert 1 < rounds < 30
    assert result.chosen == {"newton": [{"learning_rate": rate, "n_estimators": rounds}]}
    expected = squared(Y[TEST], models[rate].predict(X[TEST], n_estimators=rounds)).mean()
    assert result.scores["newton"] == pytest.approx([expected], rel=1e-12)


def test_test_rows_sway_no_choice():
    other_X, other_y, grid = X.copy(), Y.copy(), {"learning_rate": [1.0, 0.3], "max_depth": [1, 3]}
    other_X[TEST], other_y[TEST] = 0.1 * X[TEST], -Y[TEST]
    first, second = compare(grid=grid), compare(X=other_X, y=other_y, grid=grid)
    assert first.chosen == second.chosen
    np.testing.assert_array_equal(first.trials["newton"][0].curve, second.trials["newton"][0].curve)
    assert second.scores["newton"] > first.scores["newton"]


def test_ties_go_to_the_first_round_and_cell():
    result = compare(grid={"max_depth": [2, 1]}, metric=lambda y, prediction: 0.0)
    assert result.chosen["newton"] == [{"max_depth": 2, "n_estimators": 1}]


def test_every_method_gets_the_same_rows_and_every_repeat_others():
    twins = {"splits": None, "repeats": 3, "methods": {"a": "newton", "b": {"method": "newton"}}}
    scores = compare(**twins).scores
    np.testing.assert_array_equal(scores["a"], scores["b"])
    np.testing.assert_array_equal(scores["a"], compare(**twins).scores["a"])
    assert len({*scores["a"], *compare(**twins, random_state=1).scores["a"]}) == 6


def test_refit_trains_on_the_validation_rows_too():
    result = compare(refit=True)
    model = fit(np.concatenate([TRAIN, VALID]), **result.chosen["newton"][0])
    assert result.scores["newton"] == pytest.approx(
        [squared(Y[TEST], model.predict(X[TEST])).mean()], rel=1e-12
    )


@pytest.mark.parametrize("patience", [None, 5])
def test_a_metric_tunes_and_scores(patience):
    model = fit(metric=absolute_error, early_stopping_rounds=patience or 30)
    result = compare(metric=absolute_error, early_stopping_rounds=patience)
    np.testing.assert_allclose(
        result.trials["newton"][0].curve, model.history["valid_metric"], rtol=1e-12
    )
    assert result.scores["newton"] == pytest.approx(
        [absolute_error(Y[TEST], model.predict(X[TEST]))], rel=1e-12
    )
    assert "test absolute_error" in str(result)


@pytest.mark.parametrize("patience", [None, 5])
@pytest.mark.parametrize("metric", [r2_score, jb.Metric(lambda y, p: -mean_squared_error(y, p))])
def test_a_score_is_better_when_higher(metric, patience):
    methods = {"slow": {"method": "newton", "learning_rate": 0.001}, "newton": {}}
    options = {"methods": methods, "grid": {"learning_rate": [0.01, 0.5]}}
    by_loss = compare(**options, early_stopping_rounds=patience)
    by_score = compare(**options, early_stopping_rounds=patience, metric=metric)
    assert by_score.chosen == by_loss.chosen
    assert by_score.best == "newton"
    gap = by_score.scores["newton"] - by_score.scores["slow"]
    assert by_score.differences["slow"] == gap > 0
    assert "higher is better" in str(by_score)


def test_named_and_custom_methods_are_timed_without_tracing(monkeypatch):
    clock = {"seconds": 0.0}
    monkeypatch.setattr(time, "perf_counter", lambda: clock["seconds"])

    def slow_to_trace(round, leaves):
        clock["seconds"] += 1000
        return jb.methods.newton_leaves(round, leaves)

    def one_second(info):
        clock["seconds"] += 1

    mine = dataclasses.replace(jb.methods.newton, leaf=slow_to_trace, name="mine")
    result = compare(methods=["newton", mine], callbacks=[one_second])
    assert clock["seconds"] > 1000
    assert [trials[0].seconds_per_round for trials in result.trials.values()] == [1, 1]


@pytest.mark.parametrize("metric", [None, absolute_error])
def test_weights_and_margins_follow_their_rows(metric):
    weight, margin = np.where(np.arange(200) % 25, 1 + X[:, 0] ** 2, 0), X[:, 1]
    result = compare(
        y=np.where(weight, Y, np.nan), sample_weight=weight, base_margin=margin, metric=metric
    )
    valid = jb.Dataset(X[VALID], Y[VALID], sample_weight=weight[VALID], base_margin=margin[VALID])
    model = fit(
        sample_weight=weight[TRAIN],
        base_margin=margin[TRAIN],
        eval_set=valid,
        metric=metric,
        early_stopping_rounds=30,
    )
    prediction = model.predict(X[TEST], base_margin=margin[TEST])
    errors = abs(Y[TEST] - prediction) if metric else squared(Y[TEST], prediction)
    assert result.scores["newton"] == pytest.approx(
        [np.average(errors, weights=weight[TEST])], rel=1e-12
    )


def test_frames_datasets_and_dict_targets_match_arrays():
    expected = compare(max_bins=100).scores["newton"]
    assert expected != compare().scores["newton"]
    shuffled_index = pd.DataFrame(X, columns=list("abc"), index=rng.permutation(200))
    for result in (
        compare(X=shuffled_index, y=pd.Series(Y, index=shuffled_index.index), max_bins=100),
        compare(X=pl.DataFrame(X), y=pl.Series(Y), max_bins=100),
        compare(X=jb.Dataset(X, Y, max_bins=100), y=None),
        compare(lambda y, f: squared(y["value"], f), y={"value": Y}, max_bins=100),
        compare(grid={"max_bins": [100]}),
    ):
        np.testing.assert_array_equal(result.scores["newton"], expected)


def test_a_label_has_its_own_options_and_grid():
    methods = {
        "newton": {},
        "fixed": {"method": "newton", "learning_rate": 0.2},
        "own": {"method": "newton", "grid": {"max_depth": [2]}},
    }
    result = compare(methods=methods, grid={"learning_rate": [0.7]})
    for label, options in {
        "newton": {"learning_rate": 0.7},
        "fixed": {"learning_rate": 0.2},
        "own": {"max_depth": 2},
    }.items():
        np.testing.assert_array_equal(
            result.trials[label][0].curve, fit(**options).history["valid_loss"]
        )


def test_the_shared_loss_scores_a_label_with_its_own():
    tenfold = lambda y, f: 10 * squared(y, f)
    result = compare(methods={"newton": {}, "tenfold": {"method": "newton", "loss": tenfold}})
    assert result.chosen["tenfold"] == result.chosen["newton"]
    assert result.scores["tenfold"] == pytest.approx(result.scores["newton"], rel=1e-9)


def test_learnt_parameters_are_those_of_the_chosen_round():
    normal = lambda y, f, log_sd: log_sd + (y - f) ** 2 * jnp.exp(-2 * log_sd) / 2
    loss = jb.Loss(normal, params=0.0)
    model, result = fit(loss=loss, early_stopping_rounds=30), compare(loss)
    assert model.n_estimators < 30
    log_sd, residuals = model.loss_params, Y[TEST] - model.predict(X[TEST])
    assert result.scores["newton"] == pytest.approx(
        [np.mean(log_sd + residuals**2 * np.exp(-2 * log_sd) / 2)]
    )


def test_rounds_are_counted_from_an_init_model():
    start = fit(n_estimators=2)
    model, result = fit(init_model=start, early_stopping_rounds=30), compare(init_model=start)
    assert result.chosen["newton"] == [{"n_estimators": model.n_estimators - 2}]
    assert result.scores["newton"] == pytest.approx(
        [squared(Y[TEST], model.predict(X[TEST])).mean()], rel=1e-12
    )


def test_a_group_loss_is_averaged_over_whole_groups():
    def spread(y, f, mask):
        residuals = jnp.where(mask, y - f, 0)
        return jnp.sum(residuals**2) - residuals.sum() ** 2 / mask.sum()

    loss, group = jb.Loss(spread, over="group"), np.arange(200) // 4
    split = np.split(np.arange(200), [120, 160])
    result = compare(loss, group=group, splits=[split])
    valid = jb.Dataset(X[120:160], Y[120:160], group=group[120:160])
    model = fit(split[0], loss, group=group[:120], eval_set=valid, early_stopping_rounds=30)
    residuals = (Y[160:] - model.predict(X[160:])).reshape(-1, 4)
    assert result.scores["newton"] == pytest.approx([4 * residuals.var(axis=1).mean()], rel=1e-12)


def test_a_method_that_cannot_start_is_a_row_with_its_cause():
    result = compare(absolute, methods=["hybrid", "newton"], refit=True)
    assert np.isnan(result.scores["newton"]).all()
    assert result.best is None
    assert "failed" in str(result).splitlines()[1]
    assert "h is 0 in every row" in str(result)


def test_a_run_that_diverges_competes_with_the_rounds_it_completed():
    result = compare(learning_rate=lambda round: 0.1 if round < 3 else 1e200)
    assert result.chosen["newton"] == [{"n_estimators": 3}]
    assert result.scores["newton"] == pytest.approx(
        compare(n_estimators=3, learning_rate=0.1).scores["newton"]
    )
    assert "failed in round 4" in str(result)


def test_the_progress_bar_counts_fits(capsys):
    compare(grid={"max_depth": [1, 2, 3]}, verbose=True)
    assert "3/3" in capsys.readouterr().err
    compare()
    assert capsys.readouterr().err == ""


def test_splits_are_60_20_20_and_stratified():
    y = np.repeat([0, 1, 2], [185, 10, 5])
    for split in random_splits(Rows.of(X, y), 20, 0):
        assert sorted(np.concatenate(split)) == list(range(200))
        counts = [np.bincount(y[part]).tolist() for part in split]
        assert counts == [[111, 6, 3], [37, 2, 1], [37, 2, 1]]


def test_splits_of_real_targets_favour_no_row():
    splits = random_splits(Rows.of(X, Y), 500, 0)
    tested = np.bincount(np.concatenate([split.test for split in splits])) / 500
    assert tested.min() > 0.1 and tested.max() < 0.3


def test_splits_keep_groups_whole():
    group = rng.permutation(np.arange(200) % 25)
    for split in random_splits(Rows.of(X, Y, group=group), 5, 0):
        assert [len(set(group[part])) for part in split] == [15, 5, 5]


def test_reusing_test_rows_warns():
    with pytest.warns(UserWarning, match="test rows"):
        compare(splits=[(TRAIN, VALID, VALID)])


def made_up(**scores):
    trial = lambda score: Trial(score, {"n_estimators": 4}, np.ones(8), 0.5, ())
    return jb.Comparison(
        {label: [trial(score) for score in own] for label, own in scores.items()}, "loss"
    )


def test_differences_are_paired():
    result = made_up(slow=[2.0, 12.0, 25.0], quick=[1.0, 10.0, 22.0], broken=[0.0, np.nan, 0.0])
    assert result.best == "quick"
    assert result.summary["slow"].behind == pytest.approx((2, 1 / np.sqrt(3)))
    assert result.summary["quick"].score == pytest.approx((11, np.sqrt(37)))
    assert " ".join(str(result).splitlines()[1].split()) == "slow 13.000 ± 6.7 +2 ± 0.58 4 2.000"


def test_the_csv_keeps_labels_as_text_and_numbers_as_numbers(tmp_path):
    labels = ["=1+1", "+ρ", "-x", "@a", " =a", "\tb", 'plain, "quoted"']
    made_up(**{label: [-0.25] for label in labels}).to_csv(tmp_path / "scores.csv")
    with open(tmp_path / "scores.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == [f"'{label}" for label in labels[:-1]] + labels[-1:]
    assert {(row["score"], row["n_estimators"]) for row in rows} == {("-0.25", "4")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "newton"}, "methods must be a list"),
        ({"methods": []}, "one or more methods"),
        ({"methods": ["newton", "newton"]}, "distinct labels"),
        ({"methods": ["newton", "nweton"]}, "method must be one of"),
        ({"methods": ["newton", "natural"]}, "curvature="),
        ({"methods": {"a": 3}}, "a method or a dict"),
        ({"methods": {"a": {"sample_weight": Y**2}}}, "same for every method"),
        ({"methods": {"a": {"loss": jb.losses.poisson()}}}, "Pass metric="),
        ({"method": "newton"}, "methods="),
        ({"grid": {"learning_rate": 0.1}}, "list of one or more values"),
        ({"grid": {"learning_rat": [0.1]}}, "Did you mean 'learning_rate'"),
        ({"grid": {"learning_rate": [0.1, -1]}}, "learning_rate must be"),
        ({"eval_set": (X, Y)}, "splits="),
        ({"metric": 3}, "metric must be a function"),
        ({"n_estimators": 0}, "1 or more"),
        ({"splits": None, "repeats": 0}, "repeats"),
        ({"splits": None, "group": np.arange(200) % 2}, "at least 3 groups"),
        ({"splits": SPLIT}, "triples"),
        ({"splits": [(TRAIN, VALID, [200])]}, r"splits\[0\]\[2\] must lie in 0…199"),
        ({"splits": [(Y > 0, VALID, TEST)]}, "flatnonzero"),
        ({"X": jb.Dataset(X, Y)}, "holds its own y"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(options, message):
    rounds = []
    with pytest.raises((TypeError, ValueError), match=message):
        compare(callbacks=[rounds.append], **options)
    assert not rounds
