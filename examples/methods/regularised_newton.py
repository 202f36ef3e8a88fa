"""Gradient-regularised Newton boosting (arXiv 2605.00581).

Every row's h grows by λ = floor + √(strength · rms(g)), so a leaf is −G/(H + λW). Far from the
minimum that is a short gradient step, and near it a Newton step. This λ replaces `reg_lambda`.
"""

import dataclasses

import jax.numpy as jnp

import jaxboost as jb
from jaxboost.methods import Round, newton_leaves, newton_splits


def regularised_newton(strength: float = 1.0, floor: float = 1e-5) -> jb.Method:
    """`strength` and `floor` are the paper's C and λ₀."""
    state = {"strength": strength, "floor": floor}
    return jb.Method(
        newton_splits, newton_leaves, prepare=damped, state=state, name="regularised_newton"
    )


def damped(round: Round) -> Round:
    squares = jnp.where(round.w > 0, round.g**2 / round.w, 0)  # g already holds the weight once
    rms = jnp.sqrt(round.mean(squares).sum())
    damping = round.w * (round.state["floor"] + jnp.sqrt(round.state["strength"] * rms))
    if round.h.ndim == 3:
        damping = damping * jnp.eye(len(damping))[..., None]
    return dataclasses.replace(round, h=round.h + damping, lambda_h=0 * round.lambda_h)
