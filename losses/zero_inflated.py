"""Zero-inflated Poisson counts (Lambert, 1992): 0 with probability π, else Poisson with rate μ.

Each has its own trees, so the model tells rows that never produce a count from rows that rarely do.
`predict` gives the columns π and μ.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

import jaxboost as jb


def zero_inflated_poisson() -> jb.Loss:
    def loss(y: Array, f: Array) -> Array:
        counted = jax.nn.log_sigmoid(-f[0]) + y * f[1] - jnp.exp(f[1]) - gammaln(y + 1.0)
        return -jnp.where(y == 0, jnp.logaddexp(jax.nn.log_sigmoid(f[0]), counted), counted)

    return jb.Loss(loss, n_outputs=2, link=("sigmoid", "exp"))


def demonstrate() -> dict[str, np.ndarray]:
    """One feature sets π to 0.2 or 0.6, and another sets μ to 2 or 5."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (4000, 3))
    idle, busy = X[:, 0] > 0, X[:, 1] > 0
    y = rng.poisson(np.where(busy, 5, 2)) * (rng.random(4000) > np.where(idle, 0.6, 0.2))
    pi, mu = jb.fit(zero_inflated_poisson(), X, y, max_depth=2).predict(X).T
    return {
        "pi": np.array([pi[~idle].mean(), pi[idle].mean()]),
        "mu": np.array([mu[~busy].mean(), mu[busy].mean()]),
    }


if __name__ == "__main__":
    for name, value in demonstrate().items():
        print(f"{name}: {np.round(value, 3)}")
