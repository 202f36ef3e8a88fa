"""`autofit`, and the parts that make one ordinary model of many."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common import regression, softmax, squared
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.data.rows import Rows
from jaxboost.data.schema import Schema
from jaxboost.tools.selection.blend import average, blend_weights
from jaxboost.tools.selection.data import binned
from jaxboost.tools.selection.target_statistics import TargetStatistics
from jaxboost.training.options import Options

X, Y = regression()
X_TEST, Y_TEST = regression(2000, seed=1)


@pytest.fixture(scope="module")
def model():
    return jb.autofit(squared, X, Y)


def test_it_beats_the_defaults(model):
    default = jb.fit(squared, X, Y)
    losses = [jb.evaluate(squared, own, X_TEST, Y_TEST) for own in (model, default)]
    assert losses[0] < 0.9 * losses[1]


def test_the_model_is_an_ordinary_one_that_says_what_was_chosen(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = jb.load(tmp_path / "model")
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert loaded.chosen == model.chosen
    assert sum(choice["weight"] for choice in model.chosen) == pytest.approx(1)
    assert model.n_estimators == max(x["options"]["n_estimators"] for x in model.chosen)
    assert_allclose(model.history["train_loss"][-1], jb.evaluate(squared, model, X, Y))
    assert_allclose(model.shap_values(X[:5]).sum(1), model.predict(X[:5]), atol=1e-4)
    with pytest.raises(ValueError, match="autofit"):
        jb.replay(model, squared, X, Y)


def test_given_options_are_held_fixed():
    model = jb.autofit(squared, X, Y, n_estimators=7, max_depth=2, monotone_constraints={0: -1})
    assert model.n_estimators == 7
    assert model.forest.n_splits.max() <= 3
    assert (model.predict(X + np.array([1, 0, 0])) <= model.predict(X) + 1e-12).all()
    assert not any("max_depth" in choice["options"] for choice in model.chosen)


def test_noise_with_an_id_column_gives_about_a_constant():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "id": [f"r{i}" for i in range(len(X))]})
    noise = np.random.default_rng(1).normal(size=len(X))
    assert jb.autofit(squared, frame, noise).predict(frame).std() < 0.1


def test_a_loss_with_parameters_gets_one_refitted_model():
    loss = jb.Loss(lambda y, f, s: s + squared(y["value"], f) * jnp.exp(-2 * s), params=0.0)
    model = jb.autofit(loss, X, {"value": Y}, n_estimators=10, grow_policy="depthwise")
    (choice,) = model.chosen
    again = jb.fit(loss, X, {"value": Y}, **choice["options"])
    assert_array_equal(model.predict(X), again.predict(X))


def test_a_spent_time_limit_leaves_the_first_round_of_the_first_trial():
    model = jb.autofit(squared, X, Y, time_limit=1e-6)
    assert (model.n_estimators, model.chosen[0]["models"]) == (1, 1)


def test_the_average_of_unlike_models_is_exact_after_every_round():
    codes, weights = np.digitize(Y, [-0.5, 0.5]), [0.3, 0.7]
    models = [
        jb.fit(softmax, X, codes, n_estimators=3),
        jb.fit(softmax, X[:300], codes[:300], n_estimators=5, multi_strategy="multi_output_tree"),
    ]
    stages = list(average(models, weights).staged_predict(X, raw=True))
    assert len(stages) == 5
    for r, stage in enumerate(stages, 1):
        own = [x.predict(X, raw=True, n_estimators=min(r, x.n_estimators)) for x in models]
        assert_allclose(stage, np.average(own, 0, weights), atol=1e-12)


def test_an_average_with_a_margin_exports_its_start_once():
    models = [jb.fit(squared, X[:n], Y[:n] + 5, base_margin=0, n_estimators=2) for n in (200, 400)]
    model, margin = average(models, [0.5, 0.5]), X[:, 0]
    exported = model.to_xgboost().inplace_predict(X, base_margin=margin)
    assert_allclose(exported, model.predict(X, base_margin=margin), atol=1e-5)


def test_blend_weights_find_the_best_mixture():
    target = np.array([0.7, 0, 0.3])
    assert_allclose(blend_weights(lambda weights: np.sum((weights - target) ** 2), 3), target)


def test_target_statistics_are_out_of_fold_and_become_category_splits():
    rng = np.random.default_rng(0)
    level = rng.integers(40, size=len(Y))
    names = np.where(level == 0, None, level.astype(str))
    frame = pd.DataFrame({"many": names, "few": np.where(X[:, 0] > 0, "p", "n"), "x": X[:, 1]})
    frame["id"] = np.arange(len(Y)).astype(str)
    rows = Rows.of(frame, Y + rng.normal(size=40)[level])
    schema = Schema.of(rows.table).learn_levels(rows.table)
    statistics = TargetStatistics(jb.Loss(squared), rows, schema, Options())
    assert_array_equal(statistics.train.table[:, 3], 0)  # no row sees its own target

    inner = jb.fit(squared, binned(statistics.train, schema=statistics.matrix_schema))
    assert (inner.feature_importance()[:3] > 0).all()
    frame.loc[:9, "many"] = "unseen"
    matrix = statistics.encode(Rows.of(frame, None)).table
    assert_array_equal(statistics.decode(inner).predict(frame), inner.predict(matrix))
