"""Tobit regression: a normal outcome that is only seen between limits, with its noise scale learnt.

`y["value"]` is what was recorded. `y["side"]` is −1 where the truth lies at or under it, +1 where
it lies at or over it, and 0 where it is exact. The model predicts the uncensored mean, which
least squares cannot.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm

import jaxboost as jb


def tobit() -> jb.Loss:
    def loss(y: dict[str, Array], f: Array, params: dict[str, Array]) -> Array:
        z = (y["value"] - f) * jnp.exp(-params["log_scale"])
        return jnp.where(
            y["side"] == 0, params["log_scale"] - norm.logpdf(z), -norm.logcdf(-y["side"] * z)
        )

    return jb.Loss(loss, params={"log_scale": 0.0})


def demonstrate() -> dict[str, float]:
    """An instrument that reads from −1 to 1, with a noise scale of 0.7."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (4000, 3))
    mean = 1.5 * X[:, 0] + 0.5 * np.sign(X[:, 1])
    truth = rng.normal(mean, 0.7)
    value = np.clip(truth, -1, 1)
    model = jb.fit(tobit(), X, {"value": value, "side": np.sign(truth - value)}, max_depth=2)
    naive = jb.fit(jb.losses.squared(), X, value, max_depth=2)
    return {
        "learnt scale": np.exp(model.loss_params["log_scale"]),
        "error in the mean, Tobit": abs(model.predict(X) - mean).mean(),
        "error in the mean, least squares": abs(naive.predict(X) - mean).mean(),
    }


if __name__ == "__main__":
    for name, value in demonstrate().items():
        print(f"{name}: {np.round(value, 3)}")
