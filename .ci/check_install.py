"""Checks that an installed jaxboost trains and predicts on its native kernels."""

import sys
import warnings

import jax
import numpy as np

import jaxboost as jb

warnings.filterwarnings("error", ".*slow path")
X = np.random.default_rng(0).normal(size=(1000, 3))
y = X[:, 0] + np.sin(X[:, 1])
model = jb.fit(lambda y, f: (y - f) ** 2 / 2, X, y, backend="native", verbose=False)
error = np.sqrt(np.mean((model.predict(X) - y) ** 2))
print(f"{jb.__file__}: RMSE {error:.3f}, JAX {jax.__version__}, Python {sys.version.split()[0]}")
sys.exit(0 if error < 0.2 else 1)
