"""One device against four. Rows are sorted by target, so that no shard is like the whole."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common import absolute, assert_same_model, regression, softmax, squared

import jaxboost as jb

X, Y = regression(403)
X, Y = X[np.argsort(Y)], np.sort(Y)
VALID = regression(101, seed=1)


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((4,), ("rows",))


def assert_same_on(mesh, loss, X=X, y=Y, **options):
    options = {"n_estimators": 8, "max_depth": 4} | options
    one, four = jb.fit(loss, X, y, **options), jb.fit(loss, X, y, mesh=mesh, **options)
    assert_same_model(one, four, X, options.get("base_margin"))
    return four


def charbonnier(y, f):
    return jnp.sqrt(1 + (y - f) ** 2)


@pytest.mark.parametrize("method", jb.methods.NAMED)
def test_every_method_grows_the_same_trees(mesh, method):
    loss = (
        jb.Loss(charbonnier, curvature=lambda y, f: 1 / charbonnier(y, f))
        if method == "natural"
        else charbonnier
    )
    model = assert_same_on(mesh, loss, method=method, line_search=method == "gradient")
    assert model.history["n_leaves"].mean() > 8


def test_sampling_weights_margins_and_early_stopping_are_global(mesh):
    weight, margin = np.random.default_rng(0).integers(0, 4, len(Y)), X[:, 0]
    valid = jb.Dataset(*VALID, base_margin=VALID[0][:, 0])
    options = {"sample_weight": weight, "base_margin": margin, "eval_set": valid, "subsample": 0.6}
    options |= {
        "colsample_bynode": 0.7,
        "n_estimators": 200,
        "learning_rate": 0.7,
        "early_stopping_rounds": 3,
    }
    model = assert_same_on(mesh, squared, **options, metric=lambda y, p: np.median(abs(y - p)))
    assert len(model.history["valid_metric"]) == model.n_estimators + 3


def test_a_kinked_loss_on_a_table_grown_best_first(mesh):
    frame = pd.DataFrame(
        {"x": np.where(Y > 1, np.nan, X[:, 0]), "z": X[:, 1], "band": (2 * Y).round().astype(str)}
    )
    assert_same_on(mesh, absolute, frame, max_leaves=6, n_estimators=2, backend="jax")


def test_classes_that_each_lie_in_one_or_two_shards(mesh):
    assert_same_on(mesh, softmax, y=np.arange(len(Y)) * 3 // len(Y))


def test_learnt_parameters_and_linear_learners(mesh):
    loss = jb.Loss(
        lambda y, f, log_scale: log_scale + squared(y, f) * jnp.exp(-2 * log_scale), params=0.0
    )
    model = assert_same_on(mesh, loss, base_learner="linear", method="newton")
    assert np.exp(model.loss_params) == pytest.approx(np.std(Y - model.predict(X)), rel=0.01)


def test_groups_stay_whole_and_are_sampled_alike(mesh):
    def centred(y, f, mask):
        return jnp.sum(mask * (y - f - jnp.sum(mask * (y - f)) / jnp.maximum(mask.sum(), 1)) ** 2)

    group = (
        np.random.default_rng(0).integers(0, 40, len(Y)).clip(8)
    )  # one long group, and ids in any order
    assert_same_on(
        mesh, jb.Loss(centred, over="group"), group=group, subsample=0.7, method="gradient"
    )


def test_fewer_rows_than_devices_and_a_mesh_of_two_axes_that_the_caller_has_set():
    with jax.set_mesh(square := jax.make_mesh((2, 2), ("a", "b"))):
        assert_same_on(square, charbonnier, X[::200], Y[::200], method="newton")


def test_an_estimator_takes_a_mesh_and_pickles_without_it(mesh):
    regressor = jb.JaxBoostRegressor(charbonnier, method="newton", n_estimators=3, mesh=mesh).fit(
        X, Y
    )
    copy = pickle.loads(pickle.dumps(regressor))
    assert copy.mesh is None
    assert_same_model(copy.model_, jb.fit(charbonnier, X, Y, method="newton", n_estimators=3), X)


def test_a_rule_that_sums_one_shard_alone_is_caught(mesh):
    method = jb.Method(
        jb.methods.gradient_splits, lambda r, leaves: jnp.sum(r.g) * leaves.sum(r.g)[0]
    )
    with pytest.raises(ValueError, match=r"round\.sum"):
        jb.fit(squared, X, Y, method=method, n_estimators=1, mesh=mesh)


def test_what_cannot_be_sharded_is_refused_by_name(mesh):
    def spread(y, f):
        return jnp.var(y - f)

    with pytest.raises(ValueError, match=r"'spread' has over=\"batch\".*mesh"):
        jb.fit(jb.Loss(spread, over="batch"), X, Y, mesh=mesh)
    with pytest.raises(ValueError, match=r"refresh.*mesh"):
        jb.fit(jb.losses.huber(quantile=0.9), X, Y, mesh=mesh)
    with pytest.raises(ValueError, match="out of range"):
        jb.fit(softmax, X, np.arange(len(Y)) // 134, mesh=mesh)
    with pytest.raises(TypeError, match="make_mesh"):
        jb.fit(squared, X, Y, mesh=jax.devices())
