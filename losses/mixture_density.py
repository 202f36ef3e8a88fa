"""A mixture density (Bishop, 1994): normals whose weights, means and scales all vary with x.

It suits targets with several modes, where the mean falls between them. `predict` gives the
components' logits, then their means, then their scales.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm

import jaxboost as jb


def mixture(n_components: int) -> jb.Loss:
    def loss(y: Array, f: Array) -> Array:
        logits, means, log_scales = f.reshape(3, n_components)
        return -jax.nn.logsumexp(
            jax.nn.log_softmax(logits) + norm.logpdf(y, means, jnp.exp(log_scales))
        )

    return jb.Loss(
        loss, n_outputs=3 * n_components, link=(None,) * 2 * n_components + ("exp",) * n_components
    )


def spread_start(y: np.ndarray, n_components: int) -> np.ndarray:
    """An `init` with the components apart. Equal ones get equal gradients, and would stay equal."""
    means = np.quantile(y, (np.arange(n_components) + 0.5) / n_components)
    return np.concatenate(
        [np.zeros(n_components), means, np.full(n_components, np.log(y.std() / n_components))]
    )


def demonstrate() -> dict[str, float]:
    """Two branches, at ±(2 + x), with a mean of 0 everywhere."""
    rng = np.random.default_rng(0)
    X, X_test = rng.uniform(-1, 1, (2, 4000, 3))
    y, y_test = (rng.normal(rng.choice([-1, 1], 4000) * (2 + x[:, 0]), 0.3) for x in (X, X_test))
    loss = mixture(2)
    scores = jb.fit(loss, X, y, init=spread_start(y, 2), max_depth=2).predict(X_test, raw=True)
    mean, scale = jb.fit(jb.losses.normal(), X, y, max_depth=2).predict(X_test).T
    return {
        "error in the modes": abs(scores[:, 2:4] - np.outer(2 + X_test[:, 0], [-1, 1])).mean(),
        "test loss, mixture": jax.vmap(loss.fn)(y_test, scores).mean(),
        "test loss, one normal": -norm.logpdf(y_test, mean, scale).mean(),
    }


if __name__ == "__main__":
    for name, value in demonstrate().items():
        print(f"{name}: {np.round(value, 3)}")
