"""The standard loss for censored survival times."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.losses import domains
from jaxboost.losses.loss import Loss

_COLUMNS = {
    "time": domains.non_negative("cox", 'y["time"]'),
    "event": domains.labels("cox", 2, 'y["event"]'),
    "weight": domains.positive("cox", 'y["weight"]'),
}


def cox() -> Loss:
    """Cox's negative log partial likelihood, with Breslow's ties, in O(n log n).

    It is the sum over events i of log Σ exp(fⱼ) − fᵢ, with j over the rows where timeⱼ ≥ timeᵢ.
    `y` is a dict of "time", "event" (1 if observed, 0 if censored) and, optionally, "weight".
    `predict` gives the relative hazard, so higher means an earlier event.

    Example:
        >>> import jax.numpy as jnp, jaxboost as jb
        >>> y = {"time": jnp.array([1.0, 2.0]), "event": jnp.array([1, 0])}
        >>> round(float(jb.losses.cox().fn(y, jnp.zeros(2))), 4)
        0.6931
    """
    return Loss(_partial_likelihood, link="exp", over="batch", check=_check)


def _partial_likelihood(y: Mapping[str, Array], f: Array) -> Array:
    weight, order = y.get("weight", jnp.ones_like(f)), jnp.argsort(-y["time"])
    last_at_risk = jnp.searchsorted(-y["time"][order], -y["time"], side="right") - 1
    log_risk = _cumulative_logsumexp((f + jnp.log(weight))[order])[last_at_risk]
    return jnp.sum(weight * y["event"] * (log_risk - f))


def _cumulative_logsumexp(x: Array) -> Array:
    """The derivatives of `lax.cumlogsumexp` are slow, so this keeps exp and log out of the scan.

    Each running sum is taken relative to the largest term so far, and is scaled down as that rises.
    """
    top = lax.cummax(lax.stop_gradient(x))
    decay = jnp.exp(-jnp.diff(top, prepend=top[:1]))
    return top + jnp.log(_decaying_sums(jnp.exp(x - top), decay))


def _decaying_sums(terms: Array, decay: Array) -> Array:
    """sᵢ = decayᵢ · sᵢ₋₁ + termsᵢ, in √n blocks side by side."""

    def down_columns(terms: Array, decay: Array) -> Array:
        step = lambda total, row: (row[1] * total + row[0],) * 2  # noqa: E731
        return lax.scan(step, jnp.zeros_like(terms[0]), (terms, decay))[1]

    n, side = len(terms), math.isqrt(len(terms)) + 1
    terms, decay = (jnp.pad(x, (0, side**2 - n)).reshape(side, side).T for x in (terms, decay))
    within, decay_so_far = down_columns(terms, decay), jnp.cumprod(decay, axis=0)
    at_ends = down_columns(within[-1], decay_so_far[-1])
    return (within + decay_so_far * jnp.pad(at_ends[:-1], (1, 0))).T.ravel()[:n]


def _check(y: object) -> None:
    if not isinstance(y, Mapping) or not {"time", "event"} <= y.keys():
        given = f"the keys {list(y)}" if isinstance(y, Mapping) else "an array"
        raise ValueError(
            f'The cox loss needs y = {{"time": times, "event": 1 if observed else 0}}; got {given}.'
        )
    for name, check in _COLUMNS.items():
        if name in y:
            check(y[name])
    if not y["event"].any():
        raise ValueError(
            'The cox loss needs at least one event, but y["event"] is 0 (censored) in every row.'
        )
