"""Standard losses for the centre or the quantiles of a real target."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.checks import check_number
from jaxboost.losses import domains
from jaxboost.losses.loss import Loss


def squared() -> Loss:
    """½(y − f)². `predict` gives the mean.

    Example:
        >>> import jaxboost as jb
        >>> float(jb.losses.squared().fn(3.0, 1.0))
        2.0
    """
    return Loss(lambda y, f: 0.5 * (y - f) ** 2, check=domains.real("squared"))


def absolute() -> Loss:
    """|y − f|. `predict` gives the median.

    Example:
        >>> import jaxboost as jb
        >>> float(jb.losses.absolute().fn(3.0, 1.0))
        2.0
    """
    return Loss(lambda y, f: jnp.abs(y - f), check=domains.real("absolute"))


def huber(delta: float | None = None, *, quantile: float | None = None) -> Loss:
    """½r² where |r| ≤ δ, and δ(|r| − ½δ) beyond, with r = y − f.

    Args:
        delta: a fixed δ, in y's units. It is 1 if neither argument is given.
        quantile: set δ before each round to this weighted quantile of |r|, as in Friedman (2001).

    Example:
        >>> import jaxboost as jb
        >>> loss = jb.losses.huber(delta=2.0)
        >>> float(loss.fn(5.0, 0.0, **loss.args))
        8.0
    """
    if quantile is None:
        delta = check_number("delta", 1.0 if delta is None else delta, strict=True)
        return Loss(_huber, args={"delta": delta}, check=domains.real("huber"))
    if delta is not None:
        raise ValueError(
            "huber takes a fixed delta or a quantile that sets it each round, not both. Drop one."
        )
    # An array is captured as an argument, where a Python number would be compiled in.
    level = np.array([check_number("quantile", quantile, most=1, strict=True)])
    return Loss(
        _huber,
        refresh=lambda y, F, w: {"delta": _delta(abs(y - F), w, level)},
        check=domains.real("huber"),
    )


def _huber(y: Array, f: Array, delta: Array) -> Array:
    clipped = jnp.clip(y - f, -delta, delta)
    return clipped * (y - f - clipped / 2)


def _delta(sizes: Array, w: Array, level: np.ndarray) -> Array:
    """The weighted quantile of the sizes. It is never 0, at which the loss would vanish."""
    order = jnp.argsort(sizes)
    sizes, below = sizes[order], jnp.cumsum(w[order], dtype=float)
    enough = (below >= level * below[-1]) & (sizes > 0) & (w[order] > 0)
    return sizes[jnp.argmax(enough)]


def quantile(level: float | Sequence[float] = 0.5) -> Loss:
    """The pinball loss max(α·r, (α − 1)·r), with r = y − f. `predict` gives the α-quantile.

    Args:
        level: α, or a rising list. A list has one score per level and sums their losses. `predict`
            sorts each row's scores, so the quantiles never cross; sorting cannot raise the loss.

    Example:
        >>> import jaxboost as jb
        >>> loss = jb.losses.quantile(0.75)
        >>> float(loss.fn(4.0, 0.0, **loss.args))
        3.0
        >>> jb.losses.quantile([0.1, 0.5, 0.9]).n_outputs
        3
    """
    levels = _levels(level)
    if len(levels) == 1:
        return Loss(_pinball, args={"level": levels[0]}, check=domains.real("quantile"))
    return Loss(
        lambda y, f, level: _pinball(y, f, level).sum(),
        n_outputs=len(levels),
        link="sorted",
        args={"level": np.array(levels)},
        check=domains.real("quantile"),
    )


def _pinball(y: Array, f: Array, level: Array) -> Array:
    return jnp.maximum(level * (y - f), (level - 1) * (y - f))


def _levels(level: float | Sequence[float]) -> list[float]:
    given = np.atleast_1d(np.array(level, object))
    levels = [domains.between("quantile level", one, 0, 1) for one in given]
    if not levels or levels != sorted(set(levels)):
        raise ValueError(
            "The quantile levels must be in increasing order, as in [0.1, 0.5, 0.9]; "
            f"got {level!r}."
        )
    return levels
