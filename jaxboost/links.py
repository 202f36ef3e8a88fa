"""Maps from raw scores to predictions. Each works on JAX arrays inside a loss, and on NumPy arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Link = str | tuple[str | None, ...] | None


def _namespace(f: Any) -> Any:
    return jnp if isinstance(f, jax.Array) else np


def exp(f: Any) -> Any:
    return _namespace(f).exp(f)


def softplus(f: Any) -> Any:
    """log(1 + eᶠ)."""
    return _namespace(f).logaddexp(f, 0)


def sigmoid(f: Any) -> Any:
    """1 / (1 + e⁻ᶠ)."""
    return exp(-softplus(-f))


def softmax(f: Any) -> Any:
    """Shares that sum to 1 along the last axis."""
    odds = exp(f - f.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def ordered(f: Any) -> Any:
    """The running sum of f₀, softplus(f₁), softplus(f₂), … along the last axis, which never falls."""
    return _namespace(f).concatenate([f[..., :1], softplus(f[..., 1:])], axis=-1).cumsum(axis=-1)


def sort(f: Any) -> Any:
    """The scores in rising order along the last axis."""
    return _namespace(f).sort(f, axis=-1)


_EACH = {"sigmoid": sigmoid, "exp": exp, "softplus": softplus}
_JOINT = {"softmax": softmax, "ordered": ordered, "sorted": sort}


def check(link: Any, n_outputs: int) -> Link:
    """The link in its stored form, or a ValueError."""
    if link is None or (isinstance(link, str) and link in _EACH | _JOINT):
        if link == "softmax" and n_outputs == 1:
            raise ValueError(
                'link="softmax" needs n_outputs of 2 or more; for one score use "sigmoid".'
            )
        return link
    if (
        isinstance(link, tuple | list)
        and len(link) == n_outputs
        and all(n in (None, *_EACH) for n in link)
    ):
        return tuple(link)
    raise ValueError(
        f"link must be one of {[*_EACH, *_JOINT]}, or a tuple of {n_outputs} (one per output) from "
        f"{[*_EACH, None]}; got {link!r}."
    )


def apply(link: Link, f: Any) -> Any:
    """Predictions from raw scores whose last axis is the outputs."""
    if isinstance(link, tuple):
        return _namespace(f).stack([apply(name, f[..., k]) for k, name in enumerate(link)], axis=-1)
    return f if link is None else (_EACH | _JOINT)[link](f)
