"""Focal loss (Lin et al., 2017): the logistic loss times (1 − p)^γ.

Here p is the probability of the true label. At given scores, easy rows count for less than under
the logistic loss. Training answers by keeping the scores small, so its probabilities lie nearer to
½ than the true ones: use them to rank.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.metrics import roc_auc_score

import jaxboost as jb


def focal(gamma: float = 2.0) -> jb.Loss:
    def loss(y: Array, f: Array, gamma: Array) -> Array:
        margin = (2 * y - 1) * f
        return jnp.exp(gamma * jax.nn.log_sigmoid(-margin)) * jax.nn.softplus(-margin)

    return jb.Loss(loss, link="sigmoid", args={"gamma": gamma})


def demonstrate() -> dict[str, float]:
    """A rare class, where most rows are easy negatives. γ = 0 is the logistic loss."""
    rng = np.random.default_rng(0)
    X, X_test = rng.uniform(-1, 1, (2, 4000, 3))
    y, y_test = (rng.logistic(size=4000) < 4 * x[:, 0] + 2 * x[:, 1] - 5 for x in (X, X_test))
    figures = {}
    for gamma in (0.0, 2.0):
        p = jb.fit(focal(gamma), X, y, max_depth=2).predict(X_test)
        figures[f"mean distance from 1/2, gamma={gamma:g}"] = abs(p - 0.5).mean()
        figures[f"test AUC, gamma={gamma:g}"] = roc_auc_score(y_test, p)
    return figures


if __name__ == "__main__":
    for name, value in demonstrate().items():
        print(f"{name}: {np.round(value, 3)}")
