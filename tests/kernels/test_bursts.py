"""On a GPU many rounds run as one program. The model is the one that the CPU makes."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import absolute, assert_same_model, regression, squared

import jaxboost as jb
from jaxboost.kernels import backends, native
from jaxboost.training import bursts, devices
from jaxboost.training.rounds import Rounds

pytestmark = pytest.mark.skipif(not native.load(), reason="installed without a compiler")
X, Y = regression()
VALID = regression(200, seed=1)
LEARNT_SCALE = jb.Loss(
    lambda y, f, log_scale: log_scale + squared(y, f) * jnp.exp(-2 * log_scale), params=0.0
)
REFRESHED = jb.Loss(
    lambda y, f, scale: squared(y, f) / scale,
    refresh=lambda y, f, weight: {"scale": jnp.mean(abs(y - f))},
)
FITS = {
    "kinked": (absolute, {"subsample": 0.7, "learning_rate": lambda r: 0.5 / (1 + r)}),
    "learnt parameter": (LEARNT_SCALE, {"eval_set": VALID, "method": "newton"}),
    "refresh": (REFRESHED, {"method": "gradient", "base_learner": "linear"}),
    "metric": (squared, {"eval_set": VALID, "metric": lambda y, f: np.max(abs(y - f))}),
}


@pytest.fixture
def lengths(monkeypatch):
    """Of each burst."""
    seen, burst = [], Rounds.burst

    def noting(rounds, rates):
        records = burst(rounds, rates)
        seen.append(len(records))
        return records

    monkeypatch.setattr(Rounds, "burst", noting)
    return seen


def fit_on(gpu, loss, **options):
    kernels = backends.choose("native") if gpu.platform == "gpu" else native
    with mock.patch.object(backends, "choose", lambda backend: kernels):
        return jb.fit(loss, X, Y, backend="native", **options)


def fit_on_cpu(loss, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        return jb.fit(loss, X, Y, **options)


@pytest.mark.parametrize("name", FITS)
def test_bursts_give_the_model_of_single_rounds(gpu, lengths, name, monkeypatch):
    monkeypatch.setattr(devices, "MIN_ROWS_PADDED_ON_DEVICE", 0)
    monkeypatch.setattr(bursts, "MAX_RECORDED", 2**12)
    loss, options = FITS[name]
    weight = np.random.default_rng(0).uniform(0.5, 1.5, len(Y))  # which breaks ties
    options = {"n_estimators": 7, "max_depth": 3, "sample_weight": weight} | options
    assert_same_model(fit_on(gpu, loss, **options), fit_on_cpu(loss, **options), X)
    assert sum(lengths) == 7
    assert (max(lengths) == 1) == (name == "metric")


def test_early_stopping_wastes_no_round(gpu, lengths):
    options = {"eval_set": VALID, "early_stopping_rounds": 5, "learning_rate": 0.9}
    model = fit_on(gpu, squared, **options)
    assert sum(lengths) == model.n_estimators + 5 < 100
    assert_same_model(model, fit_on_cpu(squared, **options), X)


def test_a_fit_resumes_from_a_checkpoint_bit_for_bit(gpu, tmp_path):
    callbacks = [jb.Checkpoint(tmp_path, every=3)]
    fit_on(gpu, squared, n_estimators=4, eval_set=VALID, callbacks=callbacks)
    resumed = fit_on(gpu, squared, n_estimators=8, eval_set=VALID, callbacks=callbacks)
    whole = fit_on(gpu, squared, n_estimators=8, eval_set=VALID)
    np.testing.assert_array_equal(resumed.predict(X), whole.predict(X))
