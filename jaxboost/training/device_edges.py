"""Finds a float32 table's bin edges on a GPU. `data.binning` defines them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.data.binning import BlockEdges, between
from jaxboost.data.padding import next_power

BLOCK_VALUES = 2**22  # that are sorted at once
MIN_LENGTH = 2**17  # so that small tables all share compiled code


def edges_on_device(X: Array, columns: np.ndarray, max_bins: int) -> list[BlockEdges]:
    length = max(MIN_LENGTH, next_power(len(X)))
    width = max(1, BLOCK_VALUES // length)
    blocks = [columns[first : first + width] for first in range(0, len(columns), width)]
    found = [_neighbours(_padded(X, np.resize(own, width), length), max_bins) for own in blocks]

    edges = []
    for own, results in zip(blocks, jax.device_get(found), strict=True):
        below, above, is_edge, exact = (x[: len(own)] for x in results)
        values = between(below[is_edge].astype(float), above[is_edge].astype(float))
        start = np.cumulative_sum(is_edge.sum(1), include_initial=True)
        edges.append(BlockEdges(own, exact, start, values, np.zeros(len(values), bool)))
    return edges


@functools.partial(jax.jit, static_argnums=2)
def _padded(X: Array, columns: Array, length: int) -> Array:
    return jnp.pad(X[:, columns].T, ((0, 0), (0, length - len(X))), constant_values=jnp.nan)


@functools.partial(jax.jit, static_argnums=1)
@functools.partial(jax.vmap, in_axes=(0, None))
def _neighbours(column: Array, n_bins: int) -> tuple[Array, Array, Array, Array]:
    """The values on each side of n_bins − 1 edges, which of those are real, and `exact`."""
    values, place = jnp.sort(column), jnp.arange(len(column), dtype=jnp.int32)
    present = ~jnp.isnan(values)
    is_first = (values != jnp.roll(values, 1)) | (place == 0)
    first = lax.cummax(jnp.where(is_first, place, 0))  # of each value's run
    frequency = jnp.where(present & jnp.roll(is_first, -1), place + 1 - first, 0).astype(jnp.int64)
    exact = jnp.count_nonzero(frequency) <= n_bins

    # Each value has its frequency at the end of its run. The rest is as in `binning._even_bins`.
    def set_aside(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shared, free, _ = state
        common = (frequency * free > shared) & ~exact
        return jnp.where(common, 0, frequency).sum(), n_bins - common.sum(), free

    none_aside = frequency.sum(), jnp.int64(n_bins), jnp.int64(0)
    shared, free, _ = lax.while_loop(lambda state: state[1] != state[2], set_aside, none_aside)
    full_bin = jnp.where(exact, 1, shared)
    scaled = jnp.minimum(frequency * free, full_bin)
    twice_middle = 2 * jnp.cumsum(scaled) - scaled

    bounds = 2 * full_bin * jnp.arange(1, n_bins)
    next_bin = jnp.searchsorted(twice_middle, bounds, method="scan")
    above = first[next_bin]
    is_edge = (next_bin < present.sum()) & (jnp.diff(above, prepend=0) > 0)
    return values[above - 1], values[above], is_edge, exact
