"""Losses and data that many tests share. Fits with the same loss and width share compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb

STUMP = {
    "n_estimators": 1,
    "learning_rate": 1,
    "max_depth": 1,
    "reg_lambda": 0,
    "min_samples_leaf": 1,
}


def squared(y, f):
    return 0.5 * (y - f) ** 2


def absolute(y, f):
    return jnp.abs(y - f)


def logistic(y, f):
    return jnp.maximum(f, 0) - y * f + jnp.log1p(jnp.exp(-jnp.abs(f)))


def poisson(y, f):
    return jnp.exp(f) - y * f


softmax = jb.Loss(lambda y, f: jax.nn.logsumexp(f) - f[y], n_outputs=3, link="softmax")


def table(x):
    """Three features, of which the last two are constant."""
    return np.column_stack([x, np.zeros((len(x), 2))])


def regression(n=400, seed=0, levels=None):
    rng = np.random.default_rng(seed)
    X = (
        rng.normal(size=(n, 3))
        if levels is None
        else rng.integers(0, levels, (n, 3)) * 4 / levels - 2
    )
    return X, X[:, 0] + np.sin(2 * X[:, 1]) * X[:, 2] + 0.3 * rng.normal(size=n)


def leaf_of(model, X):
    """Each row's leaf in a model of one tree, numbered by value."""
    return np.unique(model.predict(X, raw=True), return_inverse=True, axis=0)[1].ravel()


def assert_same_model(one, other, X, base_margin=None):
    """The same splits, and all else to rounding."""
    for name in ("n_splits", "parent", "feature", "threshold", "missing_left", "subset"):
        assert_array_equal(getattr(one.forest, name), getattr(other.forest, name), name)
    assert_allclose(
        *(model.predict(X, raw=True, base_margin=base_margin) for model in (one, other)), atol=1e-7
    )
    assert one.history.keys() == other.history.keys()
    for key, values in one.history.items():
        assert_allclose(other.history[key], values, rtol=1e-7, err_msg=key)
