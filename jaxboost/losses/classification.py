"""Standard losses for class labels."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.checks import check_integer
from jaxboost.losses import domains, tails
from jaxboost.losses.loss import Loss


def logistic() -> Loss:
    """log(1 + eᶠ) − y·f, for y from 0 to 1. `predict` gives the probability of 1.

    Example:
        >>> import jaxboost as jb
        >>> round(float(jb.losses.logistic().fn(1, 0.0)), 4)
        0.6931
    """

    def loss(y: Array, f: Array) -> Array:
        # Written from the nearer label, the small loss of a well-fitted row does not cancel to 0.
        against = jnp.where(y > 0.5, -f, f)
        return jax.nn.softplus(against) - jnp.minimum(y, 1 - y) * against

    return Loss(loss, link="sigmoid", check=domains.share("logistic"))


def exponential() -> Loss:
    """AdaBoost's exp(−(2y − 1)·f / 2), for y of 0 or 1. `predict` gives the probability of 1.

    The half makes f the log-odds, as in `logistic`; it is twice the F of Friedman, Hastie and
    Tibshirani (2000).

    Example:
        >>> import jaxboost as jb
        >>> round(float(jb.losses.exponential().fn(0, 2.0)), 4)
        2.7183
    """

    def loss(y: Array, f: Array) -> Array:
        return tails.exp((1 - 2 * y) * f / 2)

    return Loss(loss, link="sigmoid", check=domains.labels("exponential", 2))


def softmax(n_classes: int) -> Loss:
    """log Σ exp(f) − f[y], for labels 0…n_classes − 1. `predict` gives each class's probability.

    Example:
        >>> import jax.numpy as jnp, jaxboost as jb
        >>> round(float(jb.losses.softmax(3).fn(2, jnp.zeros(3))), 4)
        1.0986
    """
    n_classes = check_integer("n_classes", n_classes, 2)

    def loss(y: Array, f: Array) -> Array:
        f = f - lax.stop_gradient(f).max()
        return jnp.log(jnp.exp(f).sum()) - jnp.where(jnp.arange(n_classes) == y, f, 0).sum()

    return Loss(
        loss, n_outputs=n_classes, link="softmax", check=domains.labels("softmax", n_classes)
    )
