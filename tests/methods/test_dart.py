"""DART, and the `drop` and `reweight` rules under it."""

import dataclasses

import jax
import numpy as np
import pytest
import xgboost
from common import regression, squared
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.methods import dart

X, Y = regression(300, levels=8)
VALID = regression(100, seed=1, levels=8)
OPTIONS = {"learning_rate": 0.7, "reg_lambda": 1, "max_depth": 3, "n_estimators": 12}


def test_dart_follows_the_paper():
    method, drops = dart("newton", drop_rate=0.4, skip_drop=0.2), []

    def drop(past):
        drops.append(method.drop(past))
        return drops[-1]

    watched = dataclasses.replace(method, drop=drop)
    model = jb.fit(squared, X, Y, method=watched, eval_set=VALID, **OPTIONS)
    assert {0, 1, 2} < {dropped.sum() for dropped in drops}
    trees = np.zeros((0, len(Y)))
    for r, (leaf, stage) in enumerate(
        zip(model.leaf_indices(X).T, model.staged_predict(X), strict=True)
    ):
        residual, k = Y - model.f0 - trees[~drops[r]].sum(0), drops[r].sum()
        new = 0.7 * (np.bincount(leaf, residual) / (np.bincount(leaf) + 1))[leaf]
        trees[drops[r]] *= k / (k + 1)
        trees = np.vstack([trees, new / (k + 1)])
        assert_allclose(stage, model.f0 + trees.sum(0), atol=1e-12)
        assert_allclose(model.predict(X, n_estimators=r + 1), stage, atol=1e-12)
        assert_allclose(model.history["train_loss"][r], squared(Y, stage).mean())


def test_explanations_and_exports_use_the_final_weights():
    model = jb.fit(squared, X, Y, method=dart("newton", 0.4), **OPTIONS)
    assert_allclose(model.shap_values(X).sum(1), model.predict(X), atol=1e-5)
    assert_allclose(model.to_xgboost().predict(xgboost.DMatrix(X)), model.predict(X), atol=1e-5)
    with jax.enable_x64(True):
        assert_allclose(model.apply(X), model.predict(X), atol=1e-12)
    with pytest.raises(ValueError, match="reweight rule"):
        jb.replay(model, squared, X, Y, method=dart("newton", 0.4))


def test_linear_learners_can_be_dropped():
    model = jb.fit(squared, X, Y, method=dart("newton", 0.4), base_learner="linear", **OPTIONS)
    losses = [squared(Y, stage).mean() for stage in model.staged_predict(X)]
    assert len(model.forest.factor)
    assert_allclose(model.history["train_loss"], losses)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"drop": lambda past: [True] * 9}, "drop rule must give a mask"),
        ({"reweight": lambda past: None}, "reweight rule must give a finite factor"),
        ({"reweight": lambda past: past.weights * np.nan}, "reweight rule"),
        ({"momentum": lambda state: 0.5}, "momentum cannot go with"),
    ],
)
def test_a_rules_misuse_is_named(rules, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(squared, X, Y, method=dataclasses.replace(dart("newton"), **rules), **OPTIONS)
