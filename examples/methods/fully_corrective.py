"""Fully corrective boosting (Shalev-Shwartz, Srebro and Zhang, 2010).

After each round, the weights of all the trees so far go to the minimum of the loss. The state holds
what each round adds to each row, so it suits a few dozen rounds and a smooth convex loss.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxboost as jb
from jaxboost.methods import Past, Proposal, Step, newton_leaves, newton_splits, search_step

NEWTON_STEPS = 4


def fully_corrective(max_rounds: int = 32) -> jb.Method:
    def first_state(scores: np.ndarray) -> dict[str, np.ndarray]:
        return {"count": np.zeros((), np.int32), "parts": np.zeros((max_rounds, *scores.shape))}

    def reweight(past: Past) -> np.ndarray:
        if len(past.weights) > max_rounds:
            raise ValueError(f"n_estimators must be at most max_rounds, which is {max_rounds}.")
        return past.diagnostics["factors"].reshape(-1)[: len(past.weights)]

    return jb.Method(
        newton_splits, newton_leaves, step, state=first_state, reweight=reweight, name="corrective"
    )


def step(proposal: Proposal) -> Step:
    """Adds the trees, and tells `reweight` the best factors through the diagnostics."""
    round, scores, count = (
        proposal.round,
        proposal.scores(proposal.rho),
        proposal.round.state["count"],
    )
    parts = round.state["parts"].at[count].set(scores - round.scores)  # [rounds, outputs, rows]

    def newton_step(_: Array, factors: Array) -> Array:
        now = round.at(scores + jnp.tensordot(factors - 1, parts, 1).astype(scores.dtype))
        gradient = now.sum(parts * now.g).sum(1)
        hessian = lax.map(lambda part: now.sum(parts * part * now.h).sum(1), parts)
        change = -jnp.linalg.pinv(hessian, hermitian=True) @ gradient
        return factors + change * search_step(now, jnp.tensordot(change, parts, 1))

    factors = lax.fori_loop(0, NEWTON_STEPS, newton_step, jnp.ones(len(parts)))
    state = {"count": count + 1, "parts": parts * factors[:, None, None]}
    return proposal.take(proposal.rho)._replace(state=state, diagnostics={"factors": factors})
