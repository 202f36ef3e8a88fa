"""Accelerated gradient boosting (Biau, Cadre and Rouvière, arXiv 1803.02042).

Each tree is fitted at Nesterov's look-ahead point Q, and added there:

    F[t+1] = Q[t] + ν·tree          Q[t+1] = F[t+1] + m[t]·(F[t+1] − F[t])
    l[t+1] = (1 + √(1 + 4·l[t]²))/2     m[t] = (l[t] − 1)/l[t+1]     l[0] = 0

It overfits within few rounds, so choose their number with `early_stopping_rounds`.
"""

import dataclasses

import jax.numpy as jnp

import jaxboost as jb
from jaxboost.methods import Proposal, Step


def accelerated(base: jb.Method = jb.methods.treeboost) -> jb.Method:
    """Adds momentum to a method with no state of its own. The paper's has Friedman's leaves."""

    def step(proposal: Proposal) -> Step:
        now = proposal.round.state["l"]
        following = (1 + jnp.sqrt(1 + 4 * now**2)) / 2
        return base.step(proposal)._replace(state={"l": following, "m": (now - 1) / following})

    return dataclasses.replace(
        base,
        step=step,
        state={"l": 0.0, "m": 0.0},
        momentum=lambda state: state["m"],
        name=f"accelerated_{base.name}",
    )
