"""`reg_alpha` and `max_delta_step`, as in XGBoost, on top of any method's rules."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxboost.core.criterion import Criterion
from jaxboost.core.learner import Leaves
from jaxboost.core.method import Method, Round, finite


def penalty_settings(reg_alpha: float, max_delta_step: float) -> dict[str, np.ndarray]:
    """What `penalised` reads from `round.settings`; nothing if neither option is in use."""
    if not (reg_alpha or max_delta_step):
        return {}
    return {"reg_alpha": np.array(reg_alpha), "max_delta_step": np.array(max_delta_step or np.inf)}


def penalised(method: Method) -> Method:
    """Adds α|v| to each leaf's loss, and keeps |v| within a limit.

    A leaf −G/C becomes −T(G)/C, where T moves G towards 0 by α. Whichever rule set the leaf, that
    is its value times T(G)/G.
    """

    def split(round: Round) -> Criterion:
        criterion = method.split(round)
        if criterion.score is not None or criterion.curvature.ndim == 3:
            raise ValueError(
                "reg_alpha and max_delta_step change the score G²/(C + λ), so they cannot go with "
                'hessian="full" or with a split rule that has a score of its own.'
            )
        alpha, limit = round.settings["reg_alpha"], round.settings["max_delta_step"]
        return criterion._replace(score=Partial(_score, alpha, limit, criterion.reg_lambda))

    def leaf(round: Round, leaves: Leaves) -> Array:
        alpha, limit = round.settings["reg_alpha"], round.settings["max_delta_step"]
        (G,) = leaves.sum(finite(round.g))
        share = jnp.where(abs(G) > alpha, 1 - alpha / jnp.where(G == 0, 1, abs(G)), alpha == 0)
        return jnp.clip(share * method.leaf(round, leaves), -limit, limit)

    return dataclasses.replace(method, split=split, leaf=leaf)


def _score(
    alpha: Array, limit: Array, reg_lambda: Array, G: Array, C: Array, count: Array
) -> Array:
    """Twice the fall in G·v + ½(C + λ)v² + α|v| at its minimum over |v| ≤ limit.

    With a limit, XGBoost 3.2 leaves α|v| out of that fall, and so does this, to grow its trees.
    """
    score, counted_alpha = jnp.zeros(()), jnp.where(jnp.isfinite(limit), 0, alpha)
    for g, c, own_lambda in zip(G, C, reg_lambda, strict=True):
        curvature = jnp.maximum(c + own_lambda, 0)
        size = jnp.minimum(jnp.maximum(abs(g) - alpha, 0) / curvature, limit)
        score += size * (2 * (abs(g) - counted_alpha) - curvature * size)
    return score
