"""Turns a loss's `params` and `args` into the arrays that its traced functions take."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxboost import jax_compat
from jaxboost.jax_compat import PyTree
from jaxboost.losses.loss import Loss

Args = dict[str, Array]


def loss_arguments(loss: Loss, refreshed: Args, dtype: DTypeLike) -> tuple[PyTree, Args]:
    """`params` and `args` as arrays, with floats in `dtype`.

    The args are the given ones, and the `refreshed` ones for any that are not given. In `params`,
    None stands for each leaf that is not learnt, such as a module's activation function.
    """
    dtype = jax.dtypes.canonicalize_dtype(dtype)

    def argument(value: ArrayLike, later: ArrayLike) -> ArrayLike:
        array = _as_array(value)
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return array
        if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
            raise TypeError(
                "args are traced, so they must be numbers, arrays or random keys. "
                f"Close over {value!r} instead."
            )
        is_float = any(jnp.issubdtype(x.dtype, jnp.floating) for x in (array, _as_array(later)))
        return array.astype(dtype) if is_float else array

    given = dict(loss.args or {})
    args = jax.tree.map(argument, refreshed | given, given | refreshed)
    leaves, structure = jax.tree.flatten(loss.params)
    params = [
        _as_array(leaf).astype(dtype) if learnt else None
        for leaf, learnt in zip(leaves, _learnt_leaves(loss.params), strict=True)
    ]
    return jax.tree.unflatten(structure, params), args


def whole_params(loss: Loss, params: PyTree) -> PyTree:
    """`params` as the user knows them, with the leaves that are not learnt put back."""
    leaves, structure = jax.tree.flatten(loss.params)
    values = iter(jax.tree.leaves(params))
    pairs = zip(leaves, _learnt_leaves(loss.params), strict=True)
    return jax.tree.unflatten(structure, [next(values) if learnt else x for x, learnt in pairs])


def _as_array(value: ArrayLike) -> Array | np.ndarray:
    """A NumPy array, unless it is traced or a random key."""
    if isinstance(value, Array) and (
        jax_compat.is_tracer(value) or jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    ):
        return value
    return np.array(value)


def _learnt_leaves(params: PyTree) -> list[bool]:
    """Which leaves are learnt: all numbers, except the integers of a module, such as its sizes."""
    learnt = []
    for node in jax.tree.leaves(params, lambda x: not isinstance(x, Mapping | list | tuple)):
        leaves = jax.tree.leaves(node)
        is_module = len(leaves) > 1 and any(isinstance(x, Array | np.ndarray) for x in leaves)
        kind = jnp.floating if is_module else jnp.number
        learnt += [
            isinstance(x, Array | np.ndarray | np.number | int | float)
            and jnp.issubdtype(_as_array(x).dtype, kind)
            for x in leaves
        ]
    return learnt
