"""Turns a cut in the order of a feature's categories into the set of those that go left."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.layout import Bins, SplitCondition

FEW_WORDS = 8  # a loop over the nodes that need a set costs more than making such sets for all


def with_subsets(
    condition: SplitCondition, ranks: Array, bins: Bins, wanted: Array, all_at_once: bool
) -> SplitCondition:
    """`ranks` is `Cuts.rank`. A split that is not `wanted` may get any set."""
    assert bins.categorical is not None
    feature, last_left, missing_left, _ = condition
    categorical, nodes = bins.categorical[feature], jnp.arange(len(feature))
    rank_of_missing = ranks[nodes, bins.offsets[feature]]
    has_missing = categorical & (rank_of_missing >= 0)
    missing_left = jnp.where(has_missing, rank_of_missing <= last_left, missing_left)

    def subset_of(node: Array) -> Array:
        """Categories with no rows go with 0, missing."""
        category = jnp.arange(32 * bins.subset_words, dtype=jnp.int32)
        rank = ranks.at[node, bins.offsets[feature[node]] + category].get(mode="clip")
        seen = (rank >= 0) & (category <= bins.n_bins[feature[node]])
        goes_left = jnp.where(seen, rank <= last_left[node], missing_left[node]) & categorical[node]
        bits = goes_left.reshape(-1, 32).astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)
        return bits.sum(1, jnp.uint32)

    if all_at_once or bins.subset_words <= FEW_WORDS:
        subset = jax.vmap(subset_of)(nodes)
    else:
        end = jnp.max(jnp.where(wanted & categorical, nodes + 1, 0))
        subset = jnp.zeros((len(nodes), bins.subset_words), jnp.uint32)
        subset = lax.fori_loop(0, end, lambda i, sets: sets.at[i].set(subset_of(i)), subset)
    return SplitCondition(feature, jnp.where(categorical, -1, last_left), missing_left, subset)
