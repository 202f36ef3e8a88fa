"""Models that the tests share, since each kind of fit compiles anew."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxboost as jb


class Case(NamedTuple):
    model: jb.Model
    loss: Any
    X: Any
    y: Any
    margin: Any = None

    def raw(self, X=None):
        """Raw scores with a margin of 0."""
        return self.model.predict(self.X if X is None else X, raw=True, base_margin=0)


def squared(y, f):
    return (y - f) ** 2 / 2


def logistic(y, f):
    return jnp.logaddexp(0, f) - y * f


softmax = jb.Loss(lambda y, f: jax.nn.logsumexp(f) - f[y], n_outputs=3, link="softmax")


@pytest.fixture(scope="session")
def table():
    """Columns of each kind, with gaps, and a signal that depends on all but the last."""
    rng, n = np.random.default_rng(0), 600
    size, steps, town, code = (
        rng.normal(size=n),
        rng.integers(-3, 4, n),
        rng.integers(70, size=n),
        rng.integers(6, size=n),
    )
    gaps = rng.random((3, n)) < 0.1
    signal = np.sin(2 * size) + steps * (code % 2) / 2 + np.cos(town) + gaps.T @ [1, -1, 2]
    X = pd.DataFrame(
        {
            "size": np.where(gaps[0], np.nan, size),
            "steps": np.where(gaps[1], np.nan, steps),
            "town": pd.Categorical(np.where(gaps[2], None, [f"town {t}" for t in town])),
            "code": pd.Categorical(np.array([0, 2, 7, 10, 33, 100])[code]),
            "constant": np.ones(n),
        }
    )
    return X, signal + rng.normal(size=n) / 4


def fitted(loss, X, y, base_margin=None, **options):
    options = {"n_estimators": 12, "max_depth": 4, "learning_rate": 0.3} | options
    return Case(jb.fit(loss, X, y, base_margin=base_margin, **options), loss, X, y, base_margin)


@pytest.fixture(scope="session")
def regression(table):
    return fitted(squared, *table)


@pytest.fixture(scope="session")
def with_margin(table):
    return fitted(squared, *table, base_margin=np.linspace(0, 1, len(table[1])))


@pytest.fixture(scope="session")
def no_rounds(table):
    return fitted(squared, *table, n_estimators=0)


@pytest.fixture(scope="session")
def no_splits(table):
    return fitted(squared, *table, gamma=1e9, init=5.0)


@pytest.fixture(scope="session")
def binary(table):
    """Imbalanced, so that some leaves refuse the Newton step and are searched."""
    return fitted(jb.Loss(logistic, link="sigmoid"), table[0], table[1] > 2)


@pytest.fixture(scope="session")
def classes(table):
    return fitted(softmax, table[0], np.digitize(table[1], [-0.5, 1]))


@pytest.fixture(scope="session")
def vector_leaves(table):
    return fitted(softmax, table[0], np.digitize(table[1], [-0.5, 1]), hessian="full")


@pytest.fixture(scope="session")
def momentum(regression):
    forest = regression.model.forest
    forest = dataclasses.replace(forest, momentum=np.linspace(0, 0.8, len(forest.rho)))
    return regression._replace(model=dataclasses.replace(regression.model, forest=forest))


@pytest.fixture(scope="session")
def linear(table):
    return fitted(squared, table[0][["size", "steps", "constant"]], table[1], base_learner="linear")


@pytest.fixture(scope="session")
def fit_like(table):
    """Fits the table with columns replaced, which reuses the compiled code of `regression`."""
    return lambda y=table[1], options=None, **columns: fitted(
        squared, table[0].assign(**columns), y, **options or {}
    )


@pytest.fixture(scope="session")
def too_fine(table, fit_like):
    """Its "size" holds two values that are the same in float32."""
    return fit_like(size=2.0**24 + (table[1] > 0))


TREES = [
    "regression",
    "with_margin",
    "no_rounds",
    "no_splits",
    "binary",
    "classes",
    "vector_leaves",
    "momentum",
]


@pytest.fixture(params=TREES)
def trees(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[*TREES, "linear"])
def case(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def awkward_rows():
    """Gives a frame of float32 values on and beside each threshold, with gaps and new levels."""

    def rows(case):
        rng, n, forest = np.random.default_rng(1), 1000, case.model.forest
        X = case.X.iloc[rng.integers(len(case.X), size=n)].reset_index(drop=True)
        for j, name in enumerate(["size", "steps"]):
            cuts = forest.threshold[(forest.feature == j) & np.isfinite(forest.threshold)].astype(
                np.float32
            )
            values = np.concatenate(
                [cuts, np.nextafter(cuts, np.inf), np.nextafter(cuts, -np.inf), [np.nan, 3]]
            )
            X[name] = rng.choice(
                values[~(abs(values) < 1e-30) | (values == 0)], n
            )  # XLA reads subnormals as 0
        if "town" in X:
            X["town"] = X["town"].astype(object).mask(rng.random(n) < 0.1, "nowhere")
            X["code"] = X["code"].astype(float).mask(rng.random(n) < 0.1, 5.0)
        return X

    return rows
