"""Makes a tree's leaves obey monotone constraints, whichever rule set them."""

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.layout import Tree


def enforce(tree: Tree, values: Array, weight: Array, monotone: Array) -> Array:
    """Clip values [outputs, leaves] so that a level separates the two sides of each constrained split.

    The level is the node's mean, moved to where it clips least. Leaves already in order do not change.
    """

    def merge(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        least, most, mass, weight, levels = state
        split = tree.n_splits - 1 - i
        left, right = tree.parent[split], split + 1
        rises = monotone[tree.rule.feature[split]] > 0
        top_of_lower, bottom_of_upper = (
            most[jnp.where(rises, left, right)],
            least[jnp.where(rises, right, left)],
        )
        mass, weight = mass.at[left].add(mass[right]), weight.at[left].add(weight[right])
        level = jnp.clip(
            mass[left] / weight[left], *jnp.sort(jnp.stack([top_of_lower, bottom_of_upper]), axis=0)
        )
        return (
            least.at[left].min(least[right]),
            most.at[left].max(most[right]),
            mass,
            weight,
            levels.at[split].set(level),
        )

    def narrow(split: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        parent = tree.parent[split]
        children = jnp.stack([parent, split + 1])
        side = monotone[tree.rule.feature[split]] * jnp.array([[-1], [1]])
        level = jnp.clip(levels[split], low[parent], high[parent])
        return (
            low.at[children].set(jnp.where(side > 0, level, low[parent])),
            high.at[children].set(jnp.where(side < 0, level, high[parent])),
        )

    leaves, first = values.T, jnp.int32(0)
    *_, levels = lax.fori_loop(
        first, tree.n_splits, merge, (leaves, leaves, leaves * weight[:, None], weight, leaves)
    )
    unbounded = jnp.full_like(leaves, jnp.inf)
    return jnp.clip(leaves, *lax.fori_loop(first, tree.n_splits, narrow, (-unbounded, unbounded))).T
