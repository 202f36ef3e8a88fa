"""TRBoost, trust-region boosting (arXiv 2209.13791). It has no shrinkage: pass `learning_rate=1`.

A leaf of n rows is −G/(H + αn + β). α and β grow whenever the loss falls by more or less than its
quadratic model predicts, and a tree that achieves at most `eta` of the predicted fall is dropped.
"""

import jax.numpy as jnp
from jax import Array

import jaxboost as jb
from jaxboost.methods import Criterion, Leaves, Proposal, Round, Step


def trboost(
    alpha: float = 0.1, beta: float = 10.0, eta: float = 0.01, growth: float = 1.01
) -> jb.Method:
    state = {"alpha": alpha, "beta": beta, "eta": eta, "growth": growth}
    return jb.Method(split, leaf, step, state=state, name="trboost")


def split(round: Round) -> Criterion:
    alpha, beta = round.state["alpha"], round.state["beta"]

    def predicted_fall(G: Array, C: Array, n: Array) -> Array:
        value, H = -G / (C + beta), C - alpha * n
        return -jnp.sum(G * value + H * value**2 / 2, axis=0)

    # α goes into the curvature because the grower refuses a leaf whose C is negative, as H may be.
    return Criterion(round.g, round.h + alpha * round.sampled, beta, predicted_fall)


def leaf(round: Round, leaves: Leaves) -> Array:
    G, H, n = leaves.sum(round.g, round.h, round.sampled)
    return -G / (H + round.state["alpha"] * n + round.state["beta"])


def step(proposal: Proposal) -> Step:
    round, state = proposal.round, proposal.round.state
    move = proposal.scores(proposal.rho) - round.scores
    ratio = (
        proposal.take(proposal.rho).change / round.sum(round.g * move + round.h * move**2 / 2).sum()
    )
    factor = jnp.where((ratio > 0.9) & (ratio < 1.1), 1, state["growth"])
    state = state | {"alpha": factor * state["alpha"], "beta": factor * state["beta"]}
    taken = proposal.take(jnp.where(ratio > state["eta"], proposal.rho, 0))
    return taken._replace(state=state, diagnostics={"ratio": ratio, "alpha": state["alpha"]})
