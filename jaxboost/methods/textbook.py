"""The textbook rules, with no safeguards."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxboost.core.criterion import Criterion
from jaxboost.core.learner import Leaves
from jaxboost.core.method import Round
from jaxboost.kernels.linalg import solve


def natural_gradient(round: Round) -> Round:
    """Replaces each row's g by curvature⁻¹·g."""
    objective = round.objective
    if objective.curvature is None:
        raise ValueError(
            'method="natural" needs a loss with a Fisher matrix: jb.Loss(fn, curvature=...).'
        )
    curvature = objective.each_row(objective.curvature, round.scores)
    g = (
        round.g / curvature
        if curvature.ndim == 2
        else solve(curvature, jnp.zeros_like(round.g), round.g)
    )
    return dataclasses.replace(round, g=jnp.where(round.sampled, g, 0))


def gradient_splits(round: Round) -> Criterion:
    """Least squares on the gradient: G²/(W + λ)."""
    return Criterion(round.g, round.w, round.lambda_w)


def newton_splits(round: Round) -> Criterion:
    """G²/(H + λ), or Gᵀ(H + diag λ)⁻¹G with the full Hessian."""
    return Criterion(round.g, round.h, round.lambda_h)


def gradient_leaves(round: Round, leaves: Leaves) -> Array:
    """−G/(W + λ)."""
    G, W = leaves.sum(round.g, round.w)
    return newton_step(G, W, round.lambda_w)


def newton_leaves(round: Round, leaves: Leaves) -> Array:
    """−G/(H + λ), or −(H + diag λ)⁻¹G with the full Hessian."""
    G, H = leaves.sum(round.g, round.h)
    return newton_step(G, H, round.lambda_h)


def newton_step(G: Array, C: Array, reg_lambda: Array) -> Array:
    """−G/(C + λ) for sums over leaves: 0 where G is, and else NaN unless C + λ is positive."""
    if C.ndim == 3:
        return jnp.where(G.any(0), -solve(C, reg_lambda[:, None], G), 0)
    curvature = C + reg_lambda[:, None]
    return jnp.where(
        (curvature > 0) | (G == 0), -G / jnp.where(curvature > 0, curvature, 1), jnp.nan
    )
