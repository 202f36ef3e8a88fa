"""What large fits and fits of many outputs do to save time changes nothing in the model."""

import dataclasses

import jax
import numpy as np
import pytest
from common import absolute, assert_same_model, logistic, poisson, regression, squared
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.data.rows import Rows
from jaxboost.kernels import native
from jaxboost.training import initialize, rounds
from jaxboost.training.side_by_side import SideBySide

X, Y = regression()
CLASSES = np.digitize(Y, np.quantile(Y, [0.05, 0.2, 0.5, 0.9]))
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, len(Y))
SOFTMAX = jb.Loss(lambda y, f: jax.nn.logsumexp(f) - f[y], n_outputs=5)
KINKED = jb.Loss(lambda y, f: abs(y - f).sum(), n_outputs=2)


@pytest.mark.skipif(not native.load(), reason="installed without a compiler")
@pytest.mark.parametrize(
    "options",
    [
        {"subsample": 0.7, "colsample_bytree": 0.7, "monotone_constraints": {0: [1, 0, 0, 0, -1]}},
        {"grow_policy": "symmetric", "max_depth": 2, "reg_alpha": 0.1, "eval_set": (X, CLASSES)},
    ],
)
def test_trees_grown_side_by_side_have_the_same_bits(options, monkeypatch):
    calls, call = [], SideBySide.__call__
    monkeypatch.setattr(SideBySide, "__call__", lambda *x: calls.append(1) or call(*x))
    in_turn = jb.fit(SOFTMAX, X, CLASSES, n_estimators=4, **options)
    monkeypatch.setattr(rounds, "count_parts", lambda n_trees, n_rows: 3)  # so one place is spare
    side_by_side = jb.fit(SOFTMAX, X, CLASSES, n_estimators=4, **options)
    assert len(calls) == 4
    assert_same_model(side_by_side, in_turn, X)
    assert_array_equal(side_by_side.predict(X), in_turn.predict(X))


@pytest.mark.parametrize(("loss", "y"), [(SOFTMAX, CLASSES), (KINKED, np.stack([Y, -Y], 1))])
def test_one_call_of_the_split_rule_serves_all_outputs(loss, y):
    options = {"n_estimators": 3, "sample_weight": WEIGHT, "hessian": "diagonal"}
    unnamed = dataclasses.replace(jb.methods.auto, name="mine")
    one_by_one = jb.fit(loss, X, y, method=unnamed, **options)
    assert_same_model(jb.fit(loss, X, y, **options), one_by_one, X)


@pytest.fixture
def f0_by_label(monkeypatch):
    monkeypatch.setattr(initialize, "MIN_SCORES_BY_LABEL", 0)
    return lambda loss, y, **options: jb.fit(loss, X, y, n_estimators=0, **options).f0


@pytest.mark.parametrize(
    ("loss", "y", "weight", "expected"),
    [
        (poisson, 3 * CLASSES, WEIGHT, np.log(np.average(3 * CLASSES, weights=WEIGHT))),
        (logistic, CLASSES > 0, None, np.log(19)),
        (absolute, CLASSES - 10**9, WEIGHT * (1 + 9 * (CLASSES == 4)), 4 - 10**9),
        (squared, CLASSES * 10**6, None, CLASSES.mean() * 10**6),  # too wide a range to count
    ],
)
def test_f0_from_one_row_for_each_label(f0_by_label, loss, y, weight, expected):
    assert_allclose(f0_by_label(loss, y, sample_weight=weight), expected, rtol=1e-12)


def test_f0_by_label_gives_the_classes_shares(f0_by_label):
    f0 = f0_by_label(SOFTMAX, CLASSES, sample_weight=WEIGHT)
    logs = np.log(np.bincount(CLASSES, WEIGHT))
    assert_allclose(f0, logs - logs.mean(), atol=1e-6)


def test_rows_with_margins_are_not_merged_by_label(f0_by_label):
    assert_allclose(f0_by_label(squared, CLASSES, base_margin=Y), np.mean(CLASSES - Y))


def test_rows_by_label_have_their_total_weights():
    rows = Rows.of(X[:4], np.array([7, -2, 7, 7]), np.array([1, 2, 3, 0.5]))
    merged = rows.by_label(10)
    assert (merged.y.tolist(), merged.weight.tolist()) == ([-2, 7], [2, 4.5])
    assert rows.by_label(9) is None
