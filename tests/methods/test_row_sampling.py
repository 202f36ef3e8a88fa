"""`Method(sample=)`, GOSS and MVS, against their papers' formulas."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from common import assert_same_model, logistic, regression, squared
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.methods import full_step, goss, mvs

X, Y = regression(4000)
LABEL, RATE, LAMBDA = Y > 0, 0.5, 2.0


def rounds_of(method):
    """For each round: the loss's g and h, and the multipliers. It checks the leaves on the way."""

    def step(proposal):
        return full_step(proposal)._replace(diagnostics={"m": proposal.round.w[0]})

    method = dataclasses.replace(method, step=step)
    options = {"learning_rate": RATE, "reg_lambda": LAMBDA, "base_margin": X[:, 0] / 3}
    model = jb.fit(logistic, X, LABEL, method=method, n_estimators=4, max_depth=3, **options)
    f = model.f0 + X[:, 0] / 3
    stages = model.staged_predict(X, base_margin=X[:, 0] / 3)
    for m, leaf, stage in zip(model.history["m"], model.leaf_indices(X).T, stages, strict=True):
        p, m = 1 / (1 + np.exp(-f)), m[: len(X)]
        g, h = p - LABEL, p * (1 - p)
        f = f - RATE * (np.bincount(leaf, m * g) / (np.bincount(leaf, m * h) + LAMBDA))[leaf]
        assert_allclose(stage, f, atol=1e-10)
        yield g, h, m


def test_goss_keeps_the_largest_gradients_and_scales_a_sample_of_the_rest():
    for g, _, m in rounds_of(goss("newton", top_rate=0.2, other_rate=0.1)):
        rest, top = np.split(np.argsort(abs(g)), [3200])
        assert (m[top] == 1).all()
        assert_allclose(np.unique(m[rest]), [0, (1 - 0.2) / 0.1])
        assert np.count_nonzero(m[rest]) == pytest.approx(400, abs=70)


@pytest.mark.parametrize("reg_lambda", [None, 0.1])
def test_mvs_samples_in_proportion_to_the_regularised_gradient(reg_lambda):
    for g, h, m in rounds_of(mvs("newton", rate=0.6, reg_lambda=reg_lambda)):
        size = np.sqrt(g**2 + (reg_lambda or (abs(g).sum() / h.sum()) ** 2) * h**2)
        low, high = 0, size.sum()
        for _ in range(60):
            mu = (low + high) / 2
            low, high = (mu, high) if np.minimum(1, size / mu).mean() > 0.6 else (low, mu)
        chance = np.minimum(1, size / mu)
        assert_allclose(m[m > 0], 1 / chance[m > 0], rtol=2e-3)
        assert (m[size > 1.01 * mu] == 1).all()
        assert np.mean(m > 0) == pytest.approx(0.6, abs=0.03)


def test_goss_keeps_its_share_of_tied_gradients_and_follows_the_seed():
    def weights(seed):
        y, method = np.arange(len(X)) % 2.0, goss("newton")
        model = jb.fit(squared, X, y, method=method, n_estimators=1, random_state=seed)
        return model.forest.weight

    assert weights(0).sum() == pytest.approx(len(X), rel=0.12)
    assert np.array_equal(weights(0), weights(0)) and not np.array_equal(weights(0), weights(1))


def test_a_sample_rule_acts_as_weights_do():
    weight = np.arange(len(X)) % 3
    options = {"n_estimators": 3, "init": 0, "reg_lambda": 1, "min_samples_leaf": 20}
    method = dataclasses.replace(jb.methods.newton, sample=lambda round: round.row_index % 3)
    binned = np.round(X).clip(-2, 2)
    sampled = jb.fit(squared, binned, Y, method=method, **options)
    weighted = jb.fit(squared, binned, Y, method="newton", sample_weight=weight, **options)
    assert_allclose(sampled.predict(binned), weighted.predict(binned), atol=1e-12)


def test_a_sample_with_no_rows_keeps_them_all():
    method = dataclasses.replace(jb.methods.newton, sample=lambda round: jnp.zeros(()))
    models = (jb.fit(squared, X, Y, method=own, n_estimators=2) for own in (method, "newton"))
    assert_same_model(*models, X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: goss(top_rate=0.7, other_rate=0.4), "at most 1"),
        (lambda: mvs(rate=0), "rate"),
        (lambda: mvs(goss()), "no sample rule"),
        (lambda: goss("newtn"), "method must be one of"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
