"""The newsvendor's cost: order f units before the demand is known.

Each unit short or left over has a price. The best order is the demand's quantile at
shortage / (shortage + waste). Each row has its own two costs, so no single quantile loss gives it.
Put the costs among the features too.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxboost as jb


def newsvendor(y: dict[str, Array], f: Array) -> Array:
    return jnp.maximum(y["shortage"] * (y["demand"] - f), y["waste"] * (f - y["demand"]))


def simulate(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Staples cost 4 to run out of and 1 to waste. Perishables are the other way round."""
    X = rng.uniform(-1, 1, (4000, 3))
    X[:, 2] = staple = X[:, 2] > 0
    demand = rng.gamma(8, 10 + 4 * X[:, 0])
    return X, {
        "demand": demand,
        "shortage": np.where(staple, 4.0, 1.0),
        "waste": np.where(staple, 1.0, 4.0),
    }


def demonstrate() -> dict[str, float]:
    rng = np.random.default_rng(0)
    (X, y), (X_test, y_test) = simulate(rng), simulate(rng)
    order = jb.fit(newsvendor, X, y, max_depth=2).predict(X_test)
    forecast = jb.fit(jb.losses.squared(), X, y["demand"], max_depth=2).predict(X_test)
    met, staple = y_test["demand"] <= order, X_test[:, 2] > 0
    return {
        "demand met, staples": met[staple].mean(),
        "demand met, perishables": met[~staple].mean(),
        "cost, newsvendor": newsvendor(y_test, order).mean(),
        "cost, ordering the forecast": newsvendor(y_test, forecast).mean(),
    }


if __name__ == "__main__":
    for name, value in demonstrate().items():
        print(f"{name}: {np.round(value, 3)}")
