"""The default method on losses and scales that break other boosters."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from common import STUMP, absolute, logistic, poisson, regression, squared, table
from numpy.testing import assert_allclose

import jaxboost as jb


@pytest.mark.parametrize(
    "y", [[1, 10, 99, 200, 500, 900], [10, 10, 500, 500, 500, 500], [10, 10, 10, 10, 500, 500]]
)
def test_absolute_loss_gives_group_medians(y):
    X = table(np.array(y) > 100)
    model = jb.fit(absolute, X, np.array(y, float), n_estimators=1, learning_rate=1, max_depth=1)
    assert_allclose(model.predict(table([0, 1])), [10, 500])


def test_pseudo_huber_finds_a_far_centre():
    model = jb.fit(lambda y, f: jnp.sqrt(1 + (y - f) ** 2), table([1, 1, 1]), [50.0, 400, 3000])
    assert model.predict(table([1])) == pytest.approx(400, abs=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logistic_in_its_stable_form_on_balanced_classes(dtype):
    X, y = table([0] * 4 + [1] * 4), np.array([0, 0, 0, 1, 0, 1, 1, 1], dtype)
    model = jb.fit(logistic, X, y, **STUMP)
    assert model.f0 == 0
    assert model.predict(X).dtype == dtype
    assert_allclose(model.predict(table([0, 1])), np.log([1 / 3, 3]), rtol=1e-6)


def test_poisson_with_rare_huge_counts_never_rises():
    X, _ = regression()
    y = np.where(np.arange(len(X)) < 4, 1e6, 0)
    losses = jb.fit(poisson, X, y, learning_rate=1).history["train_loss"]
    assert np.isfinite(losses).all()
    assert (np.diff(losses) <= 0).all()
    assert losses[-1] < 0.99 * np.mean(y - y * np.log(np.maximum(y, 1)))


@pytest.mark.parametrize("small", [0.2, 0.02, 1e-4])
def test_a_leaf_of_small_counts_is_searched_beside_one_of_huge_counts(small):
    y, margin = np.repeat([1.0, 1e9], 3), np.log(np.repeat([small, 0.8e9], 3))
    model = jb.fit(poisson, table(y), y, base_margin=margin, init=0, n_estimators=1, reg_lambda=0)
    leaf = model.predict(table([1]), base_margin=np.zeros(1)).item() / 0.1
    assert 0.5 < leaf / np.log(1 / small) < 1.5


@pytest.mark.parametrize("loss", [squared, absolute])
@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e12, 0), (1, 1e9), (1e-100, 0)])
def test_the_fit_scales_and_shifts_with_the_target(loss, scale, shift):
    X, _ = regression(401, levels=16)
    y = np.floor(X[:, 0]).clip(-2, 1)
    expected = jb.fit(loss, X, y).predict(X)
    assert_allclose(expected, y, atol=0.01)
    assert_allclose(
        (jb.fit(loss, X, y * scale + shift).predict(X) - shift) / scale, expected, atol=1e-5
    )


@pytest.mark.parametrize("loss", [squared, absolute])
def test_scaling_the_weights_changes_nothing(loss):
    X, y = regression()
    w = np.random.default_rng(0).uniform(0.5, 2, len(y))
    first, second = (
        jb.fit(loss, X, y, sample_weight=w * s, n_estimators=10).predict(X) for s in (1, 2.0**-40)
    )
    assert_allclose(first, second, atol=1e-9)


def test_one_huge_gradient_does_not_blind_the_splits():
    X, _ = regression()
    y = (X[:, 1] > 0) + 1e9 * (X[:, 0] == X[:, 0].max())
    X[:, 0] = y > 1
    model = jb.fit(squared, X, y, **STUMP | {"max_depth": 3}, init=0, max_bins=500)
    assert_allclose(model.predict(X), y, atol=1e-9)


@pytest.mark.parametrize("reg_lambda", [0, 1e-12])
def test_packing_neither_blinds_the_splits_nor_makes_any_up(reg_lambda):
    X, _ = regression(70_000, levels=200)
    X[:, 0] = np.arange(len(X)) == 0
    y, weight = 1.0 * (X[:, 1] > 0), np.random.default_rng(0).uniform(0.5, 2, len(X))
    options = STUMP | {"max_depth": 3, "reg_lambda": reg_lambda, "init": 0}
    assert_allclose(
        jb.fit(squared, X, y + 1e9 * X[:, 0], **options).predict(X)[1:], y[1:], atol=1e-9
    )
    options["reg_lambda"] = reg_lambda and None
    assert jb.fit(squared, X, y, sample_weight=weight, **options).history["n_leaves"] == [2]


def test_packed_rows_fit_as_well_as_exact_ones():
    X, y = regression(70_000)
    y *= np.where(X[:, 2] > 1, 1, 1e-4)  # most rows are too small for the grid that the others set
    unrounded = dataclasses.replace(
        jb.methods.auto, split=lambda r: jb.methods.safe_splits(r)._replace(exact=True)
    )
    packed, exact = (
        jb.fit(squared, X, y, method=method, n_estimators=20) for method in ("auto", unrounded)
    )
    assert 0 < abs(packed.forest.gain[0] / exact.forest.gain[0] - 1) < 0.01
    for rows in (X[:, 2] > 1, X[:, 2] <= 1):
        errors = [np.mean((model.predict(X) - y)[rows] ** 2) for model in (packed, exact)]
        assert errors[0] == pytest.approx(errors[1], rel=0.01)


def test_a_redescending_loss_starts_among_the_data():
    X, y = regression()
    dirty = np.where(np.arange(len(y)) % 5, y + 1e6, -1e8)
    model = jb.fit(lambda y, f: 1 - jnp.exp(-((y - f) ** 2) / 2), X, dirty)
    assert model.f0 == pytest.approx(1e6, abs=1)
    assert np.median(abs(model.predict(X) - 1e6 - y)) < 0.3


def test_an_infinite_h_does_not_stop_training():
    y = np.repeat([-1.0, 0, 1], 30)
    model = jb.fit(lambda y, f: jnp.abs(y - f) ** 1.5, table(y), y)
    assert model.f0 == 0
    assert_allclose(model.predict(table(y)), y, atol=0.01)


def test_too_large_a_rate_is_cut_back():
    model = jb.fit(squared, *regression(), learning_rate=50, n_estimators=10)
    assert (np.diff(model.history["train_loss"]) < 0).all()
    assert (model.history["rho"] < 0.1).all()


def test_one_class_gives_finite_scores():
    X, _ = regression()
    scores = jb.fit(logistic, X, np.ones(len(X))).predict(X)
    assert ((scores > 20) & (scores < 1e4)).all()
