"""`reg_alpha` and `max_delta_step`."""

import jax
import numpy as np
import pytest
import xgboost
from common import absolute, logistic, regression, softmax, squared
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.training import compiling

X, Y = regression(1000, levels=12)
AS_XGBOOST = {"method": "newton", "reg_lambda": 1, "min_child_weight": 1, "min_samples_leaf": 1}


@pytest.mark.parametrize(("alpha", "limit"), [(3, 0), (0, 0.7), (3, 0.7)])
def test_scores_match_xgboost(alpha, limit):
    options = {"reg_alpha": alpha, "max_delta_step": limit, "max_depth": 3, "learning_rate": 0.3}
    params = options | {"objective": "reg:squarederror", "base_score": 0, "nthread": 1}
    theirs = xgboost.train(params, xgboost.DMatrix(X, Y), 10).predict(xgboost.DMatrix(X))
    ours = jb.fit(squared, X, Y, init=0, n_estimators=10, **AS_XGBOOST, **options)
    assert_allclose(ours.predict(X), theirs, atol=1e-3)


def test_searched_leaves_are_limited_too_and_a_large_alpha_leaves_nothing():
    model = jb.fit(absolute, X, Y, max_delta_step=0.25, n_estimators=3)
    assert abs(model.forest.value).max() == 0.25
    model = jb.fit(absolute, X, Y, reg_alpha=len(Y), n_estimators=3)
    assert not model.forest.value.any() and not model.forest.n_splits.any()


def test_other_values_compile_nothing_and_another_loss_does_not_compile_growth():
    def stages():
        return [key[0].__name__ for key in compiling._compiled if callable(key[0])]

    compiling._compiled.clear()
    jb.fit(squared, X, Y, reg_alpha=1, n_estimators=1, **AS_XGBOOST)
    first = stages()
    jb.fit(squared, X, Y, max_delta_step=2, n_estimators=1, **AS_XGBOOST)
    assert sorted(stages()) == sorted(first)
    jb.fit(logistic, X, Y > 0, reg_alpha=1, n_estimators=1, **AS_XGBOOST)
    assert stages().count("grow_trees") == 1


def test_a_saved_model_replays_with_its_penalties(tmp_path):
    model = jb.fit(squared, X, Y, reg_alpha=3, max_delta_step=0.7, n_estimators=3, **AS_XGBOOST)
    model.save(tmp_path / "model")
    with jax.enable_x64(True):
        again = jb.replay(jb.load(tmp_path / "model"), squared, X, Y)
    assert_allclose(again.predict(X), model.predict(X), atol=1e-12)


@pytest.mark.parametrize("options", [{"hessian": "full"}, {"base_learner": "linear"}])
def test_what_has_no_such_formula_is_refused(options):
    with pytest.raises(ValueError, match=f"reg_alpha.*{next(iter(options))}"):
        jb.fit(softmax, X, np.digitize(Y, [-1, 1]), reg_alpha=1, **options)
