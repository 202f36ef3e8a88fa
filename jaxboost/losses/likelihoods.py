"""Negative log-likelihoods of a count, an amount or a normal variable."""

import math

import jax.numpy as jnp
from jax import Array

from jaxboost.losses import domains, tails
from jaxboost.losses.loss import Loss


def poisson() -> Loss:
    """eᶠ − y·f, for y ≥ 0. `predict` gives the mean. Pass log(exposure) as `base_margin`.

    Example:
        >>> import jaxboost as jb
        >>> float(jb.losses.poisson().fn(3, 0.0))
        1.0
    """
    return Loss(
        lambda y, f: tails.exp(f) - y * f, link="exp", check=domains.non_negative("poisson")
    )


def gamma() -> Loss:
    """f + y·e⁻ᶠ, for y > 0. `predict` gives the mean.

    Example:
        >>> import jaxboost as jb
        >>> float(jb.losses.gamma().fn(3.0, 0.0))
        3.0
    """
    return Loss(lambda y, f: f + y * tails.exp(-f), link="exp", check=domains.positive("gamma"))


def tweedie(power: float = 1.5) -> Loss:
    """μ²⁻ᵖ/(2 − p) + y·μ¹⁻ᵖ/(p − 1) with μ = eᶠ, for y ≥ 0. `predict` gives the mean μ.

    Args:
        power: p, where the variance grows as μᵖ. It lies between 1 (`poisson`) and 2 (`gamma`).

    Example:
        >>> import jaxboost as jb
        >>> loss = jb.losses.tweedie(power=1.5)
        >>> float(loss.fn(3.0, 0.0, **loss.args))
        8.0
    """

    def loss(y: Array, f: Array, power: Array) -> Array:
        return tails.exp((2 - power) * f) / (2 - power) + y * tails.exp((1 - power) * f) / (
            power - 1
        )

    args = {"power": domains.between("power", power, 1, 2)}
    return Loss(loss, link="exp", args=args, check=domains.non_negative("tweedie"))


def normal() -> Loss:
    """log σ + ½((y − μ)/σ)² + ½ log 2π, with f = (μ, log σ). `predict` gives the columns μ and σ.

    Its curvature is the Fisher matrix diag(1/σ², 2), so `method="natural"` is NGBoost
    (Duan et al., 2020).

    Example:
        >>> import jax.numpy as jnp, jaxboost as jb
        >>> round(float(jb.losses.normal().fn(0.0, jnp.zeros(2))), 4)
        0.9189
    """

    def loss(y: Array, f: Array) -> Array:
        return f[1] + 0.5 * (y - f[0]) ** 2 * tails.exp(-2 * f[1]) + 0.5 * math.log(2 * math.pi)

    def fisher(y: Array, f: Array) -> Array:
        return jnp.array([tails.exp(-2 * f[1]), 2])

    return Loss(
        loss, n_outputs=2, link=(None, "exp"), curvature=fisher, check=domains.real("normal")
    )
