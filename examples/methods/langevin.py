"""Stochastic gradient Langevin boosting (Ustimenko and Prokhorenkova, arXiv 2001.07248).

With learning rate ε and N rows, each row's g gets normal noise of variance 2N/(εβ): one draw for
the splits and another for the leaves. The trees so far shrink in each round:

    F ← (1 − γε)·F + ε·tree

The model then samples from a density ∝ exp(−β·(mean loss + a ridge)), and can leave local minima.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

import jaxboost as jb
from jaxboost.methods import Past, Round, gradient_leaves, gradient_splits


def langevin(beta: float = 1e5, gamma: float = 1e-3) -> jb.Method:
    """`beta` is the inverse temperature, and `gamma` the rate of shrinkage."""
    return jb.Method(
        split=lambda round: gradient_splits(noisy(round, 0)),
        leaf=lambda round, leaves: gradient_leaves(noisy(round, 1), leaves),
        reweight=shrink,
        settings={"beta": beta, "gamma": gamma},
        name="langevin",
    )


def noisy(round: Round, draw: int) -> Round:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(round.key, 2 * round.outputs + draw)
    variance = 2 * round.sum(round.w[0]) / (round.learning_rate * round.settings["beta"])
    noise = jnp.sqrt(variance * round.w) * ndtri(jax.vmap(round.uniform)(keys))
    return dataclasses.replace(round, g=round.g + noise)


def shrink(past: Past) -> np.ndarray:
    factor = 1 - past.settings["gamma"] * past.learning_rate
    return np.append(np.full(len(past.weights) - 1, factor), 1)
