"""Every named method against every standard loss.

Each pair compiles its own round, so the pairs are separate tests that share nothing but the data's shape.
`pytest -n auto --dist load tests/test_conformance.py` spreads them over the cores.
"""

import warnings

import numpy as np
import pytest

import jaxboost as jb

ROWS, ROUNDS = 96, 12
rng = np.random.default_rng(0)
X = rng.integers(0, 8, (ROWS, 3)).astype(float)
X[::11, 2] = np.nan
signal = (X[:, 0] - X[:, 1]) / 4
real = signal + rng.standard_t(4, ROWS) / 2
amount = rng.gamma(2, np.exp(signal) / 2)
grade = np.digitize(real, [-0.5, 0.5])

CASES = {
    "squared": (jb.losses.squared(), real),
    "absolute": (jb.losses.absolute(), real),
    "huber": (jb.losses.huber(1.0), real),
    "huber-refreshed": (jb.losses.huber(quantile=0.9), real),
    "quantile": (jb.losses.quantile(0.9), real),
    "quantile-list": (jb.losses.quantile([0.1, 0.5, 0.9]), real),
    "logistic": (jb.losses.logistic(), real > 0),
    "exponential": (jb.losses.exponential(), real > 0),
    "softmax": (jb.losses.softmax(3), grade),
    "poisson": (jb.losses.poisson(), rng.poisson(amount)),
    "gamma": (jb.losses.gamma(), amount),
    "tweedie": (jb.losses.tweedie(1.5), amount * (real > -0.5)),
    "normal": (jb.losses.normal(), real),
    "cox": (jb.losses.cox(), {"time": np.ceil(4 * amount), "event": rng.random(ROWS) < 0.7}),
    "lambdarank": (jb.losses.lambdarank(), grade),
}
PIECEWISE_LINEAR = {"absolute", "quantile", "quantile-list"}


def fit(name, method, **options):
    loss, y = CASES[name]
    group = np.arange(ROWS) // 8 if loss.over == "group" else None
    return jb.fit(
        loss, X, y, group=group, method=method, n_estimators=ROUNDS, max_depth=2, **options
    )


def test_the_battery_holds_every_standard_loss():
    assert {name.split("-")[0] for name in CASES} == set(jb.losses.__all__)


@pytest.mark.parametrize("method", jb.methods.NAMED)
@pytest.mark.parametrize("name", CASES)
def test_a_method_learns_or_gives_its_documented_error(name, method):
    if method == "natural" and CASES[name][0].curvature is None:
        with pytest.raises(ValueError, match="curvature"):
            fit(name, method)
    elif method in ("newton", "hybrid") and name in PIECEWISE_LINEAR:
        with pytest.raises(jb.TrainingError, match=r'round 1: h is 0.*method="auto"') as failure:
            fit(name, method)
        assert np.isfinite(failure.value.model.predict(X)).all()
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The training loss rose")
            model = fit(name, method)
        assert_learnt(model, CASES[name][0].n_outputs)
        if method == "auto":  # here, so that the worker which compiled the round uses it again
            assert_never_rises(model)
            for rate in (1.0, 5.0):
                assert_never_rises(fit(name, method, learning_rate=rate, reg_lambda=0))


def assert_learnt(model, n_outputs):
    losses, prediction = model.history["train_loss"], model.predict(X)
    assert prediction.shape == ((ROWS,) if n_outputs == 1 else (ROWS, n_outputs))
    assert np.isfinite(prediction).all() and np.isfinite(losses).all()
    assert len(losses) == ROUNDS and losses[-1] < losses[0]


def assert_never_rises(model):
    losses = model.history["train_loss"]
    assert np.isfinite(losses).all() and np.isfinite(model.predict(X, raw=True)).all()
    assert (np.diff(losses) <= 4 * np.finfo(float).eps * abs(losses[:-1])).all()
