"""Learn the δ of a Huber loss by descending the validation error.

A tenth of the training targets are gross errors, and the validation targets are clean. It fits
trees with a large δ, follows the derivative in log δ with their splits held fixed, and fits again.

    python examples/learn_delta.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import make_friedman1

import jaxboost as jb

Rows = tuple[np.ndarray, np.ndarray]


def pseudo_huber(y: Any, f: Any, delta: Any) -> jax.Array:
    """Huber's loss, smoothed: r²/2 for a small residual r, and δ·|r| for a large one."""
    return delta**2 * (jnp.sqrt(1 + ((y - f) / delta) ** 2) - 1)


def huber(delta: Any) -> jb.Loss:
    return jb.Loss(pseudo_huber, args={"delta": delta})


def fit(delta: float, train: Rows) -> jb.Model:
    return jb.fit(huber(delta), *train, n_estimators=60, max_depth=3, reg_lambda=1)


def squared_error(model: jb.Model, rows: Rows) -> jax.Array:
    X, y = rows
    return jnp.mean((model.apply(X) - y) ** 2)


def descend(model: jb.Model, delta: float, train: Rows, valid: Rows, steps: int = 10) -> float:
    """A better δ for this model's splits."""

    @jax.jit
    @jax.grad
    def slope(log_delta: jax.Array) -> jax.Array:
        return squared_error(jb.replay(model, huber(jnp.exp(log_delta)), *train), valid)

    optimiser, log_delta = optax.adam(0.25, b1=0.5, b2=0.5), jnp.log(jnp.float32(delta))
    state = optimiser.init(log_delta)
    for _ in range(steps):
        update, state = optimiser.update(slope(log_delta), state)
        log_delta += update
    return float(jnp.exp(log_delta))


def main() -> list[tuple[float, float]]:
    """Returns δ and the test error, before and after."""
    train, valid, test = (
        make_friedman1(n, noise=1, random_state=seed) for seed, n in enumerate([800, 400, 2000])
    )
    train[1][::10] += np.random.default_rng(0).normal(30, 30, size=80)

    start = 100.0
    first = fit(start, train)
    learnt = descend(first, start, train, valid)

    results = [
        (start, float(squared_error(first, test))),
        (learnt, float(squared_error(fit(learnt, train), test))),
    ]
    for delta, error in results:
        print(f"δ = {delta:6.2f}   test squared error {error:.2f}")
    return results


if __name__ == "__main__":
    main()
