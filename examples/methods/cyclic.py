"""Cyclic boosting of one feature at a time, as in explainable boosting machines.

Round r grows a small tree on feature r mod p alone, so the model is a sum of one function for each
feature (Lou, Caruana and Gehrke, 2012; Nori et al., arXiv 1909.09223). With a small learning rate,
the order of the features hardly matters.
"""

import dataclasses

import jax.numpy as jnp

import jaxboost as jb
from jaxboost.methods import GrownTree, TreeTask


def cyclic(base: jb.Method = jb.methods.auto, max_depth: int = 2) -> jb.Method:
    def grow(task: TreeTask) -> GrownTree:
        own_turn = jnp.arange(task.n_features) == task.index % task.n_features
        return task.grow(features=own_turn, max_depth=max_depth)

    return dataclasses.replace(base, grow=grow, name=f"cyclic_{base.name}")
