"""Turns a list of splits into a tree that can be walked, with no loop for a GPU to wait on."""

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.layout import Tree


def link(tree: Tree) -> tuple[Array, Array]:
    """Each split's children [splits, 2], and the root.

    A node is a split's index, or the complement of a leaf's. The splits of one leaf form a chain of
    left children, in their order, which ends in that leaf.
    """
    splits, leaves = len(tree.parent), len(tree.parent) + 1
    split = jnp.arange(splits, dtype=jnp.int32)
    leaf = jnp.where(split < tree.n_splits, tree.parent, leaves)  # unused splits are of no leaf

    first_split = jnp.full(leaves, splits, jnp.int32).at[leaf].min(split, mode="drop")
    head = jnp.where(first_split < splits, first_split, ~jnp.arange(leaves, dtype=jnp.int32))

    sorted_leaf, sorted_split = lax.sort((leaf, split), num_keys=2)
    chain_goes_on = jnp.append(sorted_leaf[1:] == sorted_leaf[:-1], False)
    following = jnp.where(chain_goes_on, jnp.roll(sorted_split, -1), ~sorted_leaf)
    left = jnp.zeros_like(split).at[sorted_split].set(following, unique_indices=True)
    return jnp.stack([left, head[1:]], axis=1), head[0]
