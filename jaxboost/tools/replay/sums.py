"""The kernels that methods call, in forms that JAX can differentiate and in the caller's precision."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.portable import select_rows

__all__ = ["leaf_sums", "select_rows", "total"]


def total(values: Array, squared: bool = False) -> Array:
    return jnp.sum(values**2 if squared else values, axis=1)


def leaf_sums(leaf: Array, arrays: list[Array], n_leaves: int) -> Array:
    return jax.ops.segment_sum(jnp.concatenate(arrays).T, leaf, n_leaves).T
