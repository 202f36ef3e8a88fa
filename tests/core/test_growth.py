"""The shape of the trees that `fit` grows, against brute force and scikit-learn."""

import itertools

import numpy as np
import pytest
from common import STUMP, absolute, leaf_of, logistic, poisson, regression, squared, table
from numpy.testing import assert_allclose
from sklearn.tree import DecisionTreeRegressor

import jaxboost as jb
from jaxboost.kernels.library import load_library

ONE_TREE = STUMP | {"max_bins": 1000}


@pytest.mark.parametrize(
    ("depth", "leaves", "least"), [(4, None, 1), (None, None, 3), (None, 17, 2), (3, 7, 10)]
)
def test_one_tree_is_scikit_learns(depth, leaves, least):
    X, y = regression(700)
    ours = jb.fit(
        squared,
        X,
        y,
        **ONE_TREE | {"max_depth": depth, "max_leaves": leaves, "min_samples_leaf": least},
    )
    theirs = DecisionTreeRegressor(
        max_depth=depth, max_leaf_nodes=leaves, min_samples_leaf=least
    ).fit(X, y)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-12)


def test_a_tree_of_thousands_of_leaves_fits_every_row():
    X, y = regression(3000)
    model = jb.fit(squared, X, y, **STUMP | {"max_depth": None, "max_bins": 65_535})
    assert_allclose(model.predict(X), y, atol=1e-9)


def test_gamma_is_compared_with_the_gain_without_a_half():
    X, y = table([0, 0, 1, 1]), [-1.0, -1, 1, 1]
    models = [
        jb.fit(squared, X, y, method="gradient", **STUMP, gamma=gamma) for gamma in (3.9, 4, 4.1)
    ]
    assert [len(model.forest.gain) for model in models] == [1, 0, 0]


def test_rounding_alone_makes_no_split():
    X, _ = regression()
    assert not len(
        jb.fit(squared, X, np.full(len(X), 0.1), init=3.3, reg_lambda=0, n_estimators=3).forest.gain
    )


@pytest.mark.parametrize(
    ("option", "value"), [("min_child_weight", 30), ("min_equivalent_samples", 60)]
)
def test_leaves_hold_the_least_curvature(option, value):
    X, y = regression()
    w = np.tile([0.25, 0.75], len(y) // 2)
    model = jb.fit(
        squared, X, y, sample_weight=w, method="gradient", **STUMP | {"max_depth": 6, option: value}
    )
    assert 30 <= np.bincount(leaf_of(model, X), w).min() < 36
    assert_allclose(np.sort(model.forest.weight), np.sort(np.bincount(leaf_of(model, X), w)))


@pytest.mark.parametrize("value_when_missing", [0.0, 1.0, 9.0])
def test_missing_values_learn_their_side(value_when_missing):
    x = np.repeat([0, 1, np.nan], 5)
    model = jb.fit(squared, table(x), np.nan_to_num(x, nan=value_when_missing), **STUMP)
    expected = [0.5, 0.5, 0.5, 9] if value_when_missing == 9 else [0, 1, 1, value_when_missing]
    assert_allclose(model.predict(table([0, 1, 1e300, np.nan])), expected, atol=1e-12)


def test_missing_values_unseen_in_training_follow_the_majority():
    for share in (2, 8):
        y = (np.arange(10) >= share).astype(float)
        assert jb.fit(squared, table(y), y, **STUMP).predict(table([np.nan])) == pytest.approx(
            np.median(y)
        )


def test_a_category_splits_into_its_best_subset():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 7, 60)
    y = rng.normal(size=7)[x] + rng.normal(size=60)
    model = jb.fit(squared, table(x), y, categorical_features=[0], **STUMP)
    sides = [
        np.isin(x, subset)
        for size in range(1, 4)
        for subset in itertools.combinations(range(7), size)
    ]
    least = min(y[side].var() * side.sum() + y[~side].var() * (~side).sum() for side in sides)
    assert np.sum((y - model.predict(table(x))) ** 2) == pytest.approx(least)


def test_thousands_of_levels_are_learnt_and_meaningless_ones_ignored():
    rng = np.random.default_rng(0)
    X, y = regression(24_000)
    useful, useless = rng.integers(0, 2000, (2, len(y)))
    y = y + 2.0 * (useful % 2)  # adds a variance of 1

    def error(*levels):
        table = np.column_stack([X, *levels])
        model = jb.fit(
            squared,
            table[4000:],
            y[4000:],
            categorical_features=[3, 4],
            n_estimators=30,
            learning_rate=0.2,
        )
        return np.mean((model.predict(table[:4000]) - y[:4000]) ** 2)

    assert error(useful, useless) < 0.25 * error(useless, useless)
    assert error(useless, useless) < 1.1 * (1 + 0.3**2)


@pytest.mark.parametrize(
    ("loss", "method", "line_search"),
    [(poisson, "auto", False), (absolute, "treeboost", True), (logistic, "hybrid", True)],
)
def test_monotone_constraints_hold(loss, method, line_search):
    X, z = regression()
    X[::9, 1] = np.nan
    y = (z > 0) * 1.0 if loss is logistic else np.exp(z)
    options = {
        "method": method,
        "line_search": line_search,
        "n_estimators": 30,
        "min_samples_leaf": 2,
    }
    model = jb.fit(loss, X, y, monotone_constraints={0: 1, 1: -1}, **options)
    assert model.history["train_loss"][-1] < model.history["train_loss"][0] - 0.1
    for feature, sign in ((0, 1), (1, -1)):
        grid = np.repeat(X[:50], 60, axis=0)
        grid[:, feature] = np.tile(np.linspace(-3, 3, 60), 50)
        assert (sign * np.diff(model.predict(grid).reshape(50, 60))).min() >= -1e-12


def test_features_of_different_interaction_sets_add_up():
    X, y = regression()
    model = jb.fit(
        squared, X, y + X[:, 0] * X[:, 1], interaction_constraints=[[1, 2]], n_estimators=20
    )

    def interaction(feature):
        a, b = X[:100].copy(), X[100:200].copy()
        a[:, feature], b[:, feature] = X[100:200, feature], X[:100, feature]
        return abs(
            model.predict(X[:100]) + model.predict(X[100:200]) - model.predict(a) - model.predict(b)
        ).max()

    assert interaction(0) < 1e-12
    assert interaction(1) > 0.1


def test_column_sampling_drops_features_but_never_kept_ones():
    X, y = regression()

    def used(**options):
        forest = jb.fit(squared, X, y, n_estimators=30, learning_rate=0.01, **options).forest
        return {frozenset(own) for own in np.split(forest.feature, forest.offsets[1:-1])}

    assert used(colsample_bytree=0.34) == {frozenset([j]) for j in range(3)}
    assert used(colsample_bytree=0.67, keep_features=[0]) == {frozenset([0, 1]), frozenset([0, 2])}
    assert used(colsample_bynode=0.34, max_depth=1) == {frozenset([j]) for j in range(3)}
    assert frozenset([0, 1, 2]) in used(colsample_bynode=0.34)


@pytest.mark.skipif(load_library() is None, reason="installed without a compiler")
def test_the_backends_grow_the_same_trees():
    X, y = regression()
    X[::7, 0], X[:, 2] = np.nan, np.round(3 * X[:, 2])
    options = {
        "categorical_features": [2],
        "subsample": 0.7,
        "colsample_bynode": 0.67,
        "n_estimators": 20,
    }
    ours, expected = (
        jb.fit(squared, X, y, backend=backend, **options) for backend in ("native", "jax")
    )
    assert ours.forest.feature.tolist() == expected.forest.feature.tolist()
    assert_allclose(ours.predict(X), expected.predict(X), atol=1e-10)
