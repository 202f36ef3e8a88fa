"""Whole fits with the CUDA kernels, against the same fits on the CPU."""

import common
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.kernels import backends

FITS = {
    "default": (common.poisson, {"subsample": 0.8}),
    **{
        name: (common.poisson, {"method": name})
        for name in ("gradient", "hybrid", "newton", "treeboost")
    },
    "natural": (jb.Loss(common.poisson, curvature=lambda y, f: jnp.exp(f)), {"method": "natural"}),
    "best-first": (common.poisson, {"max_leaves": 12, "max_depth": None}),
    "deep, wide bins": (common.squared, {"max_depth": 10, "max_bins": 1000, "min_samples_leaf": 2}),
    "numbers only": (common.poisson, {"categorical_features": [], "max_depth": 8}),
    "sparse": (common.squared, {"categorical_features": []}),
    "symmetric": (common.squared, {"grow_policy": "symmetric"}),
    "float32": (common.squared, {"dtype": "float32", "method": "gradient"}),
    "classes": (common.softmax, {}),
    "vector leaves": (common.softmax, {"multi_strategy": "multi_output_tree"}),
    "full Hessian": (common.softmax, {"hessian": "full"}),
}


def table(n=1_500):
    """Counts that depend on two numbers, one of them with gaps, and on a category."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(n, 2)), rng.integers(0, 40, n)])
    y = rng.poisson(np.exp(0.5 * np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] + 0.4 * np.cos(X[:, 2])))
    X[rng.random(X.shape) < [0, 0.1, 0.05]] = np.nan
    return X, y


@pytest.mark.parametrize(
    ("kernels", "name"),
    [
        *(
            pytest.param("emulated", name, marks=[] if name == "default" else pytest.mark.thorough)
            for name in FITS
        ),
        *(pytest.param("gpu", name, marks=pytest.mark.gpu) for name in FITS),
    ],
    indirect=["kernels"],
)
def test_a_fit_matches_pure_jax_and_repeats_bit_for_bit(kernels, name, monkeypatch):
    (X, y), (loss, options) = table(), FITS[name]
    y = np.minimum(y, 2) if loss is common.softmax else y.astype(float)
    if name == "sparse":
        rare = np.where(X[:, 2:] == np.arange(6), X[:, :1], 0)
        X = scipy.sparse.csr_array(np.column_stack([X, rare]))
    # Without weights, categories with equal shares of the classes tie, and rounding orders them.
    weight = np.random.default_rng(1).uniform(0.5, 1.5, len(y))
    options = {
        "n_estimators": 3,
        "max_depth": 4,
        "categorical_features": [2],
        "sample_weight": weight,
    } | options
    with jax.default_device("cpu"):
        expected = jb.fit(loss, X, y, backend="jax", **options)
    monkeypatch.setattr(backends, "choose", lambda backend: kernels)
    ours, again = (jb.fit(loss, X, y, backend="native", **options) for _ in range(2))

    assert (ours.feature_importance()[:3] > 0).all()
    assert_allclose(
        ours.predict(X), expected.predict(X), atol=1e-5 if name == "float32" else 1e-9, rtol=0
    )
    assert_array_equal(ours.predict(X), again.predict(X))


OTHER_FITS = {
    "constraints": {"monotone_constraints": {1: 1}, "interaction_constraints": [[0, 1], [2]]},
    "sampled columns": {"colsample_bytree": 0.7, "colsample_bynode": 0.5},
    "line search": {"method": "gradient", "line_search": True},
    "linear leaves": {"base_learner": "linear_tree"},
    "dart": {"method": jb.methods.dart()},
    "mvs": {"method": jb.methods.mvs()},
    "mesh": {},
    "rounded rows": {"max_depth": 9},
    "groups": {"group": np.arange(1_500) // 30},
}


@pytest.mark.parametrize("kernels", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", OTHER_FITS)
def test_other_fits_match_the_cpu_kernels(kernels, name):
    X, y = table(70_000 if name == "rounded rows" else 1_500)
    loss = jb.losses.lambdarank() if name == "groups" else common.poisson
    options = {"n_estimators": 3, "max_depth": 4, "backend": "native"} | OTHER_FITS[name]
    if name != "groups":
        options["sample_weight"] = np.random.default_rng(1).uniform(0.5, 1.5, len(y))
    with jax.default_device("cpu"):
        expected = jb.fit(loss, X, y, **options)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows") if name == "mesh" else None
    ours = jb.fit(loss, X, y, mesh=mesh, **options)
    assert_allclose(ours.predict(X), expected.predict(X), atol=1e-9, rtol=0)
