"""Rules for linear learners: a weighted ridge step on g, with each method's curvature."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.method import Round, finite, search_step
from jaxboost.methods.design import Terms
from jaxboost.methods.safe import safe_splits


def newton_line(round: Round, design: Terms) -> Array:
    """The minimum of the loss's quadratic model."""
    return design.solve(round.g, round.h, round.lambda_h)


def exact_line(round: Round, design: Terms) -> Array:
    """The least-squares fit to the gradient, scaled to the minimum of the true loss."""
    return _to_minimum(round, design, design.solve(round.g, round.w, round.lambda_w))


def safe_line(round: Round, design: Terms) -> Array:
    """The fit under the safe curvature, scaled to the first minimum of the true loss."""
    if len(round.g) > 1 and round.h.ndim == 2:
        return lax.map(
            lambda k: safe_line(round.for_output(k), design)[0], jnp.arange(len(round.g))
        )
    g, curvature, reg_lambda, *_ = safe_splits(round)
    return _to_minimum(
        dataclasses.replace(round, g=g), design, finite(design.solve(g, curvature, reg_lambda))
    )


def _to_minimum(round: Round, design: Terms, coefficients: Array) -> Array:
    ridge = jnp.sum(round.lambda_h[:, None] * design.penalty * coefficients**2)
    return coefficients * search_step(round, design.spread(coefficients), ridge)
