"""Symmetric trees against an exhaustive search."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from common import regression, squared
from numpy.testing import assert_allclose

import jaxboost as jb

X, Y = regression(300, levels=8)
X[::7, 1] = np.nan
SYMMETRIC = {"grow_policy": "symmetric", "method": "newton", "reg_lambda": 1, "learning_rate": 0.5}


def best_tree(g, depth, min_rows):
    """Each row's Newton value, for h = 1 and λ = 1."""

    def score(leaf):
        count = np.bincount(leaf)
        enough = count[count > 0].min() >= min_rows
        return np.sum(np.bincount(leaf, g) ** 2 / (count + 1)) if enough else -np.inf

    tests = [
        np.where(np.isnan(x), missing_right, x > cut)
        for x in X.T
        for cut in np.unique(x[~np.isnan(x)])
        for missing_right in (False, True)
    ]
    leaf = np.zeros(len(g), int)
    for _ in range(depth):
        leaf = max([leaf, *(2 * leaf + right for right in tests)], key=score)
    return -(np.bincount(leaf, g) / (np.bincount(leaf) + 1))[leaf]


def conditions_by_depth(tree):
    level, tests = [tree["nodes"][0]], []
    while "left" in level[0]:
        tests.append({(x["feature"], x.get("threshold"), x["missing"]) for x in level})
        level = [tree["nodes"][node[side]] for node in level for side in ("left", "right")]
    return tests


@pytest.mark.parametrize(("backend", "min_rows"), [("auto", None), ("auto", 12), ("jax", None)])
def test_each_level_takes_the_best_shared_cut(backend, min_rows):
    options = {"max_depth": 4, "min_samples_leaf": min_rows, "backend": backend}
    model = jb.fit(squared, X, Y, n_estimators=4, **options, **SYMMETRIC)
    f = np.full(len(Y), model.f0)
    for stage in model.staged_predict(X):
        f += 0.5 * best_tree(f - Y, 4, min_rows or 1)
        assert_allclose(stage, f, atol=1e-10)
    assert all(len(x) == 1 for tree in model.dump()["trees"] for x in conditions_by_depth(tree))


def test_empty_leaves_explain_and_export():
    model = jb.fit(squared, X, Y, n_estimators=5, **SYMMETRIC)
    assert (model.forest.weight == 0).any()
    new = np.random.default_rng(1).normal(size=(200, 3))
    assert_allclose(model.shap_values(new).sum(1), model.predict(new), atol=1e-5)
    assert_allclose(model.to_xgboost().predict(xgboost.DMatrix(new)), model.predict(new), atol=1e-5)


def test_a_level_can_test_a_set_of_categories():
    town = np.array([*"abcdefg", None])[np.arange(len(X)) % 8]
    frame = pd.DataFrame({"town": town, "x": X[:, 0]})
    y = 4.0 * pd.Series(town).isin(["b", "e", None]).to_numpy() + (X[:, 0] > 0)
    once = {"learning_rate": 1, "reg_lambda": 0, "n_estimators": 1}
    model = jb.fit(squared, frame, y, **SYMMETRIC | once)
    assert model.history["n_leaves"] == [4]
    assert_allclose(model.predict(frame), y, atol=1e-12)


def test_interaction_constraints_and_column_samples_hold():
    def features(**options):
        trees = jb.fit(squared, X, Y, n_estimators=12, **SYMMETRIC, **options).dump()["trees"]
        return [{node["column"] for node in tree["nodes"] if "left" in node} for tree in trees]

    assert all(own == {0} or 0 not in own for own in features(interaction_constraints=[[1, 2]]))
    assert max(map(len, features(colsample_bytree=0.67))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_leaves": 8}, "max_leaves cannot go with"),
        ({"max_leaves": 8, "grow_policy": "depthwise"}, "max_leaves cannot go with"),
        ({"max_depth": None}, "max_depth"),
        ({"monotone_constraints": {0: 1}}, "monotone_constraints cannot go with"),
        ({"grow_policy": "oblivious"}, "grow_policy must be one of"),
    ],
)
def test_what_a_policy_cannot_do_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit(squared, X, Y, **SYMMETRIC | options)


def test_the_other_policies_grow_the_same_tree_when_only_the_depth_limits_it():
    one, other = (
        jb.fit(squared, X, Y, n_estimators=3, **SYMMETRIC | {"grow_policy": policy}).predict(X)
        for policy in ("depthwise", "lossguide")
    )
    assert_allclose(one, other, atol=1e-12)
