"""Turns lists of splits into trees that can be walked, with no loop: on a GPU each trip would be a launch."""

import jax.numpy as jnp
from jax import Array, lax


def link(parent: Array, offsets: Array) -> tuple[Array, Array]:
    """Each split's children [splits, 2] and each tree's root, for the trees of `layout.Trees`.

    A node is a split's index, or the complement of a leaf's. The splits of one leaf form a chain of left
    children, in their order, which ends in that leaf.
    """
    splits, trees = len(parent), len(offsets) - 1
    split, leaves = jnp.arange(splits, dtype=jnp.int32), splits + trees
    tree = jnp.searchsorted(offsets[1:], split, side="right", method="scan_unrolled").astype(
        jnp.int32
    )
    leaf = jnp.where(
        split < offsets[-1], parent + offsets[tree] + tree, leaves
    )  # scatters drop the unused splits

    first = jnp.full(leaves, splits, jnp.int32).at[leaf].min(split, mode="drop")
    top = jnp.where(first < splits, first, ~jnp.arange(leaves, dtype=jnp.int32))
    chain, links = lax.sort((leaf, split), num_keys=2)
    below = jnp.where(jnp.append(chain[1:] == chain[:-1], False), jnp.roll(links, -1), ~chain)
    left = jnp.zeros_like(split).at[links].set(below, unique_indices=True)
    return jnp.stack([left, top[split + 1 + tree]], axis=1), top[offsets[:-1] + jnp.arange(trees)]
