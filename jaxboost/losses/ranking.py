"""The standard loss for ranking within groups."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.losses import domains
from jaxboost.losses.loss import Loss


def lambdarank() -> Loss:
    """Σ |ΔNDCG|·log(1 + exp(fⱼ − fᵢ)) over a group's pairs with yᵢ > yⱼ, with gains 2ʸ − 1.

    ΔNDCG is what swapping the two rows would cost the ideal order. Burges's LambdaRank swaps them
    in the current order, which makes the loss jump whenever the order changes, and "auto" then
    stalls on noisy labels. These weights keep it smooth and convex.

    `y` is a relevance of 0 or more, and `fit` needs `group=`. `predict` gives scores to sort by,
    best highest.

    Example:
        >>> import jax.numpy as jnp, jaxboost as jb
        >>> y, mask = jnp.array([1, 0]), jnp.array([True, True])
        >>> round(float(jb.losses.lambdarank().fn(y, jnp.zeros(2), mask)), 4)
        0.2558
    """
    return Loss(_weighted_pairs, over="group", check=domains.non_negative("lambdarank"))


def _weighted_pairs(y: Array, f: Array, mask: Array) -> Array:
    y = jnp.where(mask, y, 0).astype(f.dtype)
    # NDCG is a ratio, so the gains can be scaled to avoid overflow.
    gain = jnp.exp2(y - y.max()) - jnp.exp2(-y.max())
    discount = _ideal_discounts(y, mask)
    swap = jnp.maximum(gain[:, None] - gain, 0) * (discount[:, None] - discount)
    pairs = jnp.where(mask & mask[:, None], swap * jax.nn.softplus(f - f[:, None]), 0)
    return pairs.sum() / jnp.where(y.any(), gain @ discount, 1)


def _ideal_discounts(y: Array, mask: Array) -> Array:
    """1 / log₂(1 + rank) in the ideal order, averaged over rows of equal relevance."""
    better, equal = (mask & (y > y[:, None])).sum(1), (mask & (y == y[:, None])).sum(1)
    running = jnp.cumulative_sum(
        1 / jnp.log2(jnp.arange(len(y), dtype=y.dtype) + 2), include_initial=True
    )
    return (running[better + equal] - running[better]) / jnp.maximum(equal, 1)
