"""The logistic loss, plus a penalty on the gap between two groups' mean predictions.

That is demographic parity. The gap belongs to the whole batch and to no one row.
`y["group"]` is 0 or 1, and is needed only to train.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxboost as jb


def fair_logistic(strength: float) -> jb.Loss:
    """The mean loss is the log loss plus strength · gap²."""

    def loss(y: dict[str, Array], f: Array, strength: Array) -> Array:
        log_loss = jnp.sum(jax.nn.softplus(f) - y["label"] * f)
        return log_loss + strength * len(f) * gap(jax.nn.sigmoid(f), y["group"]) ** 2

    return jb.Loss(loss, link="sigmoid", over="batch", args={"strength": strength})


def gap(p: Array, group: Array) -> Array:
    return jnp.mean(p, where=group == 1) - jnp.mean(p, where=group == 0)


def simulate(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The label depends on two features, and the first is a proxy for the group."""
    X = rng.uniform(-1, 1, (4000, 3))
    return X, {
        "label": rng.logistic(1.5 * X[:, 0] + 3 * X[:, 1]) > 0,
        "group": rng.normal(X[:, 0], 0.3) > 0,
    }


def demonstrate() -> dict[str, float]:
    rng = np.random.default_rng(0)
    (X, y), (X_test, y_test) = simulate(rng), simulate(rng)
    figures = {}
    for strength in (0.0, 20.0):
        p = jb.fit(fair_logistic(strength), X, y, max_depth=2).predict(X_test)
        figures[f"test gap, strength={strength:g}"] = gap(p, y_test["group"])
        figures[f"test accuracy, strength={strength:g}"] = np.mean((p > 0.5) == y_test["label"])
    return figures


if __name__ == "__main__":
    for name, value in demonstrate().items():
        print(f"{name}: {np.round(value, 3)}")
