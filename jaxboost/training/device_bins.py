"""Bins a table that is already on a GPU, and leaves it there."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.data.binning import BlockEdges, Edges, edges_of_columns, find_edges
from jaxboost.data.padding import next_power, padded_length
from jaxboost.data.schema import Schema
from jaxboost.kernels.layout import Bins
from jaxboost.training.bins import as_bins
from jaxboost.training.device_edges import edges_on_device
from jaxboost.training.devices import is_on_accelerator

BLOCK_VALUES = 2**24  # that are binned at once, which bounds the working memory


def can_bin_on_device(X: object) -> bool:
    return is_on_accelerator(X) and X.ndim == 2 and X.dtype in (np.float32, np.float64)


def bin_on_device(X: Array, schema: Schema, max_bins: int) -> tuple[Edges, Bins]:
    """The same edges and bins as on the host, for a table of numbers alone."""
    with jax.enable_x64(True):
        find = edges_on_device if X.dtype == np.float32 else _edges_on_host
        edges = find_edges(X, schema, max_bins, find)
        padded = np.full((X.shape[1], next_power(max_bins)), np.inf)
        for row, own in zip(padded, edges.by_feature, strict=True):
            row[: len(own)] = own
        by_row, by_column, has_missing = _digitize(X, _rounded_down(padded, X.dtype), edges.dtype)
    return edges, as_bins(by_row, by_column, edges, schema.categorical, bool(has_missing))


def _edges_on_host(X: Array, columns: np.ndarray, max_bins: int) -> list[BlockEdges]:
    """For float64, whose near ties only the host looks for."""
    blocks = edges_of_columns(np.asarray(X[:, columns]), np.arange(len(columns)), max_bins)
    return [block._replace(columns=columns[block.columns]) for block in blocks]


def _rounded_down(edges: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A value of this type is above an edge exactly if it is above the rounded one."""
    nearest = edges.astype(dtype)
    return np.nextafter(nearest, -np.inf, out=nearest, where=nearest > edges)


@functools.partial(jax.jit, static_argnums=2)
def _digitize(X: Array, edges: Array, dtype: np.dtype) -> tuple[Array, Array, Array]:
    """The bins by row and by column, padded with copies of the first row, and if any is missing."""
    n, features = X.shape
    block = min(n, max(1, BLOCK_VALUES // next_power(features)))

    def write_block(i: Array, by_column: Array) -> Array:
        first = jnp.minimum(i * block, n - block)
        # Were X not sliced flat, XLA would transpose the whole of it before the loop.
        rows = lax.dynamic_slice_in_dim(X.ravel(), first * features, block * features)
        own = _bins_of(rows.reshape(block, features).T, edges, dtype)
        return lax.dynamic_update_slice_in_dim(by_column, own, first, axis=1)

    by_column = jnp.zeros((features, padded_length(n)), dtype)
    by_column = lax.fori_loop(0, -(-n // block), write_block, by_column)
    by_column = by_column.at[:, n:].set(by_column[:, :1])
    return by_column.T, by_column, by_column.min() == 0


def _bins_of(columns: Array, edges: Array, dtype: np.dtype) -> Array:
    """A binary search with narrow indices. A GPU is slow over `jnp.searchsorted`'s wide ones."""
    first = jnp.arange(0, edges.size, edges.shape[1], dtype=jnp.int32)[:, None]
    below = jnp.zeros(columns.shape, np.min_scalar_type(edges.shape[1] - 1))
    for bit in reversed(range(edges.shape[1].bit_length() - 1)):
        index = first + below.astype(jnp.int32) + (2**bit - 1)
        edge = edges.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        below += (edge < columns).astype(below.dtype) << bit
    return jnp.where(jnp.isnan(columns), 0, 1 + below.astype(dtype))
