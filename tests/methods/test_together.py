"""Sampling, dropout and other trees, with stopping, files, checkpoints, `init_model` and a mesh."""

import jax
import numpy as np
import pytest
from common import assert_same_model, regression, squared
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.methods import dart, goss, mvs

X, Y = regression(403)
X[::13, 1] = np.nan
VALID = regression(101, seed=1)
CASES = {
    "goss-symmetric-penalised": {
        "method": goss("newton", 0.3, 0.3),
        "grow_policy": "symmetric",
        "reg_alpha": 0.5,
    },
    "mvs-dart-linear_tree": {
        "method": dart(mvs("newton", 0.7), 0.3, 0.2),
        "base_learner": "linear_tree",
    },
}


@pytest.fixture(params=CASES)
def fit(request):
    options = {"n_estimators": 10, "max_depth": 3, "learning_rate": 0.8, "eval_set": VALID}
    return lambda **more: jb.fit(squared, X, Y, **options | CASES[request.param] | more)


def assert_predicts_what_training_saw(model):
    for key, (rows, y) in {"train_loss": (X, Y), "valid_loss": VALID}.items():
        losses = [squared(y, stage).mean() for stage in model.staged_predict(rows)]
        assert_allclose(model.history[key][: model.n_estimators], losses)
        assert_allclose(squared(y, model.predict(rows)).mean(), losses[-1])


def test_early_stopping_keeps_the_best_round_and_the_file_keeps_the_model(fit, tmp_path):
    model = fit(n_estimators=300, early_stopping_rounds=4)
    assert model.n_estimators == model.history["valid_loss"].argmin() + 1 < 300
    assert_predicts_what_training_saw(model)
    model.save(tmp_path / "model")
    assert_array_equal(jb.load(tmp_path / "model").predict(X), model.predict(X))


def test_a_checkpoint_resumes_with_the_same_bits(fit, tmp_path):
    fit(n_estimators=7, callbacks=[jb.Checkpoint(tmp_path, every=3)])
    resumed, whole = fit(callbacks=[jb.Checkpoint(tmp_path, every=3)]), fit()
    assert_array_equal(resumed.predict(X), whole.predict(X))
    assert_array_equal(resumed.history["valid_loss"], whole.history["valid_loss"])


def test_it_continues_a_plain_model_and_a_plain_fit_continues_it(fit):
    plain = {"method": "newton", "n_estimators": 2, "eval_set": VALID}
    first = jb.fit(squared, X, Y, **plain)
    last = jb.fit(squared, X, Y, init_model=fit(init_model=first), **plain)
    assert last.n_estimators == 14
    assert_predicts_what_training_saw(last)


def test_a_mesh_gives_the_same_model(fit):
    assert_same_model(fit(), fit(mesh=jax.make_mesh((4,), ("rows",))), X)
