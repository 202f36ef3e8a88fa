"""`fit_cart` against scikit-learn's trees, brute force and a recursive pruner."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxboost as jb


def sample(seed, n=200):
    """The features are exact in float32, which scikit-learn casts them to."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3)).astype(np.float32).astype(float)
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(size=n) / 2


def labels(y):
    return np.array(["low", "middle", "high"])[np.digitize(y, [-0.5, 0.5])]


(X, Y), (X_NEW, Y_NEW) = sample(0), sample(1)
WEIGHT = np.random.default_rng(2).uniform(0.5, 2, len(Y))
# Small nodes have cuts that tie, among which scikit-learn chooses at random.
SHAPES = [
    {"max_depth": 3, "min_samples_leaf": 5},
    {"min_samples_leaf": 10},
    {"min_impurity_decrease": 0.02, "min_samples_leaf": 5},
]


def n_leaves(model):
    return len(model.forest.value)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_regression_gives_scikit_learns_tree(shape, weight):
    model = jb.fit_cart(X, Y, task="regression", sample_weight=weight, **shape)
    peer = DecisionTreeRegressor(random_state=0, **shape).fit(X, Y, weight)
    assert n_leaves(model) == peer.get_n_leaves()
    np.testing.assert_allclose(model.predict(X_NEW), peer.predict(X_NEW), rtol=1e-9)
    gain = model.feature_importance("gain")
    np.testing.assert_allclose(gain / gain.sum(), peer.feature_importances_)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_classification_gives_scikit_learns_tree(shape):
    model = jb.fit_cart(X, labels(Y), task="classification", sample_weight=WEIGHT, **shape)
    peer = DecisionTreeClassifier(random_state=0, **shape).fit(X, labels(Y), WEIGHT)
    assert n_leaves(model) == peer.get_n_leaves()
    np.testing.assert_allclose(model.predict(X_NEW), peer.predict_proba(X_NEW), rtol=1e-9)


def test_several_outputs_share_a_tree():
    y, shape = (
        np.column_stack([Y, X[:, 1] ** 2, X[:, 0]]),
        {"min_impurity_decrease": 0.02, "min_samples_leaf": 5},
    )
    expected = DecisionTreeRegressor(random_state=0, **shape).fit(X, y).predict(X_NEW)
    np.testing.assert_allclose(
        jb.fit_cart(X, y, task="regression", **shape).predict(X_NEW), expected, rtol=1e-9
    )


def test_best_first_growth_with_missing_values_gives_scikit_learns_tree():
    holed, new = (
        np.where(np.random.default_rng(3).random(x.shape) < 0.15, np.nan, x) for x in (X, X_NEW)
    )
    model = jb.fit_cart(holed, Y, task="regression", max_leaves=8, min_samples_leaf=8)
    peer = DecisionTreeRegressor(max_leaf_nodes=8, min_samples_leaf=8, random_state=0).fit(holed, Y)
    np.testing.assert_allclose(model.predict(new), peer.predict(new), rtol=1e-9)


def test_missing_values_that_training_never_met_go_as_in_scikit_learn():
    new = np.where(np.random.default_rng(3).random(X.shape) < 0.3, np.nan, X_NEW)
    expected = DecisionTreeRegressor(min_samples_leaf=10, random_state=0).fit(X, Y).predict(new)
    np.testing.assert_allclose(
        jb.fit_cart(X, Y, task="regression", min_samples_leaf=10).predict(new), expected
    )


def test_by_default_the_tree_grows_until_its_leaves_are_pure():
    np.testing.assert_allclose(
        jb.fit_cart(X, Y + 1e6, task="regression").predict(X) - 1e6, Y, atol=1e-9
    )
    x = X[:, [0, 0, 0]]  # with one feature, tied cuts lead to the same leaves
    model = jb.fit_cart(x, labels(Y), task="classification", sample_weight=WEIGHT)
    peer = DecisionTreeClassifier().fit(x, labels(Y), WEIGHT)
    # With weights, rounding makes scikit-learn split some pure nodes too.
    assert n_leaves(model) - 1 == np.sum(np.count_nonzero(peer.tree_.value[:, 0], axis=1) > 1)
    np.testing.assert_allclose(
        model.predict(X_NEW[:, [0, 0, 0]]), peer.predict_proba(X_NEW[:, [0, 0, 0]])
    )


def test_bins_are_exact_beyond_255_values():
    x, y = sample(4, 700)
    expected = DecisionTreeRegressor(min_samples_leaf=15, random_state=0).fit(x, y).predict(X_NEW)
    np.testing.assert_allclose(
        jb.fit_cart(x, y, task="regression", min_samples_leaf=15).predict(X_NEW), expected
    )


def test_a_categorical_split_is_the_best_subset():
    code = np.repeat(np.arange(5), [2, 60, 70, 65, 3])
    y = np.array([9, 2, 0, 1, -3.0])[code]
    subsets = (
        np.isin(code, levels)
        for size in (1, 2)
        for levels in itertools.combinations(range(5), size)
    )
    left = min(
        subsets, key=lambda left: left.sum() * y[left].var() + (~left).sum() * y[~left].var()
    )
    frame = pd.DataFrame({"level": np.array(list("abcde"))[code], "x": 0.0})
    predictions = jb.fit_cart(frame, y, task="regression", max_depth=1).predict(frame)
    np.testing.assert_allclose(predictions, np.where(left, y[left].mean(), y[~left].mean()))


def test_feature_sampling_never_drops_a_kept_feature():
    def roots(**options):
        options |= {"task": "regression", "max_depth": 1, "colsample_bynode": 0.34}
        return {
            jb.fit_cart(X, X[:, 2], random_state=seed, **options).forest.feature[0]
            for seed in range(20)
        }

    assert roots() == {0, 1, 2} and roots(keep_features=[2]) == {2}


def pruned_by_recursion(peer, x, error):
    """Predictions for x, and the number of leaves. `error(rows, predictions)` gives a sum."""
    tree = peer.tree_

    def visit(node, rows):
        own = np.tile(tree.value[node, 0], (len(x), 1))
        if tree.children_left[node] < 0:
            return own, 1
        left = x[:, tree.feature[node]] <= tree.threshold[node]
        a, m = visit(tree.children_left[node], rows & left)
        b, n = visit(tree.children_right[node], rows & ~left)
        below = np.where(left[:, None], a, b)
        return (own, 1) if error(rows, own[rows]) <= error(rows, below[rows]) else (below, m + n)

    return visit(0, np.ones(len(x), bool))


@pytest.mark.parametrize("weighted", [False, True])
def test_regression_is_pruned_from_the_bottom_up(weighted):
    weight = WEIGHT**4 if weighted else np.ones(len(Y))
    prune_set = jb.Dataset(X_NEW, Y_NEW, sample_weight=weight) if weighted else (X_NEW, Y_NEW)
    model = jb.fit_cart(X, Y, task="regression", min_samples_leaf=10, prune_set=prune_set)
    peer = DecisionTreeRegressor(min_samples_leaf=10, random_state=0).fit(X, Y)
    expected, leaves = pruned_by_recursion(
        peer, X_NEW, lambda rows, p: weight[rows] @ (Y_NEW[rows] - p[:, 0]) ** 2
    )
    assert 1 < n_leaves(model) == leaves == model.history["n_leaves"][0] < peer.get_n_leaves()
    np.testing.assert_allclose(model.predict(X_NEW), expected[:, 0], rtol=1e-9)
    np.testing.assert_allclose(
        model.history["train_loss"], np.mean((model.predict(X) - Y) ** 2) / 2
    )
    assert model.forest.weight.sum() == len(Y)


def test_classification_is_pruned_by_wrong_labels():
    held_out = np.where(Y_NEW > 2, "unseen", labels(Y_NEW))
    options = {"min_samples_leaf": 10}
    model = jb.fit_cart(
        X,
        labels(Y),
        task="classification",
        sample_weight=WEIGHT,
        prune_set=(X_NEW, held_out),
        **options,
    )
    peer = DecisionTreeClassifier(random_state=0, **options).fit(X, labels(Y), WEIGHT)
    expected, leaves = pruned_by_recursion(
        peer, X_NEW, lambda rows, p: sum(peer.classes_[p.argmax(1)] != held_out[rows])
    )
    assert 1 < n_leaves(model) == leaves < peer.get_n_leaves()
    np.testing.assert_allclose(model.predict(X_NEW), expected, rtol=1e-9)


def test_pruning_follows_categories_and_missing_values():
    level = np.array([*(f"level {k}" for k in range(39)), None])[np.arange(200) % 40]
    frame, signal = pd.DataFrame({"level": level, "x": X[:, 0]}), 20.0 * (np.arange(200) % 40 % 3)
    model = jb.fit_cart(frame, signal + Y, task="regression", prune_set=(frame, signal))
    assert n_leaves(model) == 3
    np.testing.assert_allclose(
        model.predict(frame), pd.Series(signal + Y).groupby(signal).transform("mean")
    )


def test_a_pruned_tree_saves_and_loads(tmp_path):
    model = jb.fit_cart(X, Y, task="regression", prune_set=(X_NEW, Y_NEW))
    model.save(tmp_path / "tree")
    np.testing.assert_array_equal(jb.load(tmp_path / "tree").predict(X_NEW), model.predict(X_NEW))


def test_a_useless_tree_is_pruned_to_its_root():
    model = jb.fit_cart(X, Y, task="regression", prune_set=(X_NEW, np.full(len(Y), Y.mean())))
    assert n_leaves(model) == 1
    np.testing.assert_allclose(model.predict(X_NEW), Y.mean())


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y, {"task": "ranking"}, "task must be one of"),
        (Y, {"learning_rate": 0.1}, "no option 'learning_rate'"),
        (Y, {"min_impurity_decrease": -1}, "min_impurity_decrease"),
        (Y, {"prune_set": X}, "prune_set must be one pair"),
        (Y, {"prune_set": (X[:, :2], Y)}, "In prune_set: X has 2 columns"),
        (Y, {"prune_set": (X, X)}, "as many columns as y"),
        (Y * np.inf, {}, "finite numbers"),
        (Y, {"task": "classification"}, "not class labels"),
        (pd.array(["a", None] * 100, "string"), {"task": "classification"}, "missing labels"),
        ([1, np.nan] * 100, {"task": "classification"}, "missing labels"),
        (
            labels(Y),
            {"task": "classification", "prune_set": (X, Y > 0)},
            "None of prune_set's labels",
        ),
    ],
)
def test_refuses(y, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit_cart(X, y, **{"task": "regression"} | options)
