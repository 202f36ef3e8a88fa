"""Lets leaves that are searched on the true loss follow a g that `prepare` has changed."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxboost.core.criterion import diagonal
from jaxboost.core.learner import Leaves
from jaxboost.core.method import Round, finite

LeafRule = Callable[[Round, Leaves], Array]


def follows_prepared_g(rule: LeafRule) -> LeafRule:
    """Scales each searched value v by G′/G: the sum of the prepared g over that of the loss's own.

    So the search measures the leaf's curvature, −G/v, and the leaf is Newton's step for G′. Adding
    the difference to the loss as a linear term would leave many losses with no minimum.
    """

    @functools.wraps(rule)
    def following(round: Round, leaves: Leaves) -> Array:
        if not round.g_changed:
            return rule(round, leaves)
        own_g = finite(round.at(round.scores).g)
        values = rule(dataclasses.replace(round, g=own_g, g_changed=False), leaves)
        prepared, own, H = leaves.sum(finite(round.g), own_g, finite(abs(diagonal(round.h))))
        searched = (values != 0) & (own != 0)
        curvature = jnp.where(
            searched, -own / jnp.where(searched, values, 1), H + round.lambda_h[:, None]
        )
        return -prepared / jnp.where(curvature == 0, jnp.inf, curvature)

    return following
