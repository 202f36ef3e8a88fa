"""Sums over the rows of every shard. Inside a round, these are all that crosses between devices."""

import dataclasses
from typing import Any

import jax
from jax import Array, lax

from jaxboost.kernels.backends import Kernels

AXIS = "jaxboost_rows"


def across(sums: Any) -> Any:
    """One shard's sums, added to those of the others."""
    return lax.psum(sums, AXIS) if AXIS in jax.sharding.get_abstract_mesh().manual_axes else sums


@dataclasses.dataclass(frozen=True)
class Summed:
    """Kernels whose sums run over all the shards. The others work on one shard's rows, as they are."""

    own: Kernels

    def histogram(self, *arguments: Any) -> Array:
        return across(self.own.histogram(*arguments))

    def total(self, values: Array, squared: bool = False) -> Array:
        return across(self.own.total(values, squared))

    def leaf_sums(self, leaf: Array, arrays: list[Array], n_leaves: int) -> Array:
        return across(self.own.leaf_sums(leaf, arrays, n_leaves))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)
