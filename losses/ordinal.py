"""Ordinal regression by proportional odds, P(y ≤ k) = sigmoid(cₖ − f), with learnt cuts c.

One tree a round serves every grade. The first cut is 0, since f can absorb any shift.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxboost as jb


def ordinal(n_grades: int) -> jb.Loss:
    """For labels 0…n_grades − 1."""

    def loss(y: Array, f: Array, params: dict[str, Array]) -> Array:
        return -log_probabilities(f, params)[y]

    return jb.Loss(loss, params={"gaps": np.zeros(n_grades - 2)})


def cuts(params: dict[str, Array]) -> Array:
    return jb.links.ordered(jnp.append(0.0, params["gaps"]))


def log_probabilities(f: Array, params: dict[str, Array]) -> Array:
    """Of each grade, for one score. sigmoid(b) − sigmoid(a) cancels, so it is factored."""
    c = cuts(params)
    over_lower, under_upper = jax.nn.log_sigmoid(f - c), jax.nn.log_sigmoid(c - f)
    width = jnp.log(-jnp.expm1(-jnp.diff(c)))
    return jnp.pad(over_lower, (1, 0)) + jnp.pad(under_upper, (0, 1)) + jnp.pad(width, 1)


def demonstrate() -> dict[str, Array]:
    """Five grades, cut unevenly at 0, 0.5, 2.5 and 3.5."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (4000, 3))
    y = np.digitize(rng.logistic(2 + 2 * X[:, 0] + np.sign(X[:, 1])), [0, 0.5, 2.5, 3.5])
    model = jb.fit(ordinal(5), X, y, max_depth=2)
    return {"learnt cuts": cuts(model.loss_params)}


if __name__ == "__main__":
    for name, value in demonstrate().items():
        print(f"{name}: {np.round(value, 3)}")
