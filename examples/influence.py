"""Find flipped labels by each training row's effect on the validation loss.

The effect is the derivative of the validation loss in the row's weight, through all the rounds of
boosting. A row whose label is wrong raises that loss, so it ranks first.

    python examples/influence.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import jaxboost as jb


def logistic(y: Any, f: Any) -> jax.Array:
    return jnp.logaddexp(0, f) - y * f


def influence(
    model: jb.Model, X: np.ndarray, y: np.ndarray, X_valid: np.ndarray, y_valid: np.ndarray
) -> np.ndarray:
    """For each training row, d(validation loss) / d(its weight)."""

    def valid_loss(weight: jax.Array) -> jax.Array:
        refitted = jb.replay(model, logistic, X, y, sample_weight=weight)
        return logistic(y_valid, refitted.apply(X_valid)).mean()

    return np.asarray(jax.jit(jax.grad(valid_loss))(jnp.ones(len(y))))


def main(seed: int = 0) -> float:
    """Flips a tenth of the training labels, and returns the AUC with which influence finds them."""
    X, X_valid, y, y_valid = train_test_split(
        *load_breast_cancer(return_X_y=True), test_size=0.3, random_state=seed
    )
    flipped = np.random.default_rng(seed).permutation(len(y)) < len(y) // 10
    y = np.where(flipped, 1 - y, y)

    model = jb.fit(logistic, X, y, n_estimators=40, max_depth=3)
    harm = influence(model, X, y, X_valid, y_valid)

    auc, found = roc_auc_score(flipped, harm), flipped[np.argsort(-harm)[: flipped.sum()]].sum()
    print(
        f"{flipped.sum()} of {len(y)} labels flipped; "
        f"{found} are among the {flipped.sum()} most harmful rows"
    )
    print(f"AUC {auc:.3f}")
    return auc


if __name__ == "__main__":
    main()
