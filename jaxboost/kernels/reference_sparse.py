"""The kernels for sparse features in pure JAX: the definition of the native ones."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels import reference
from jaxboost.kernels.layout import (
    TILE,
    Bins,
    CutRequest,
    Cuts,
    NodeRows,
    RowValues,
    SparseColumns,
    SplitCondition,
    Tree,
)
from jaxboost.kernels.quantize import dequantize
from jaxboost.kernels.reference_cuts import cuts_of_histograms

BLOCK_ENTRIES = 1024  # that one trip of a loop writes into a column


def add_cuts(
    cuts: Cuts,
    bins: Bins,
    columns: SparseColumns,
    values: RowValues,
    rows: NodeRows,
    request: CutRequest,
) -> Cuts:
    """Adds the sparse features' cuts to those of the dense ones.

    The given cuts' owners count only the dense features, and the result's count all. Its lists may
    be longer than those given.
    """
    nodes, features = request.allowed.shape
    offsets = TILE * jnp.cumulative_sum(bins.n_bins // TILE + 1, include_initial=True)
    offsets = offsets.astype(jnp.int32)
    sums = _histogram(columns, offsets, values, rows)
    no_pooling = request._replace(
        slot=jnp.full(nodes, -1),
        subtract=jnp.zeros(nodes, bool),
        allowed=request.allowed & (columns.place < 0),
    )
    all_cells = dataclasses.replace(bins, offsets=offsets, categorical=None, cells=columns.cells)
    tiles = nodes * columns.cells // TILE * (2 if bins.has_missing else 1)
    own, _ = cuts_of_histograms(all_cells, sums, no_pooling, sums[:1], values.channels, tiles)

    node, place = jnp.divmod(cuts.owner, len(columns.dense_features))
    return cuts._replace(
        left=jnp.concatenate([own.left, cuts.left], axis=1),
        total=jnp.concatenate([own.total, cuts.total], axis=1),
        owner=jnp.concatenate([own.owner, node * features + columns.dense_features[place]]),
        label=jnp.concatenate([own.label, cuts.label]),
        n_tiles=tiles + cuts.n_tiles,
        span=None,
    )


def expand(columns: SparseColumns, features: Array, wanted: Array) -> Array:
    """Some features' bins [features, rows]. Those not wanted, and padding, may hold anything."""
    return lax.map(lambda feature: _column(columns, feature), features)


def find_leaves(tree: Tree, columns: SparseColumns) -> Array:
    """Each row's leaf, found one split at a time."""

    def apply_split(s: Array, leaf: Array) -> Array:
        own = SplitCondition(*(field[s, None] for field in tree.condition))
        zero = jnp.zeros(1, jnp.int32)
        stump = Tree(own._replace(feature=zero), zero, jnp.int32(1))
        side = reference.find_leaves(stump, _column(columns, own.feature[0])[None])
        return jnp.where((leaf == tree.parent[s]) & (side == 1), s + 1, leaf)

    leaf = jnp.zeros(columns.dense.shape[1], jnp.int32)
    leaf = lax.fori_loop(jnp.int32(0), tree.n_splits, apply_split, leaf)
    return jnp.where(jnp.arange(len(leaf)) < columns.n_rows, leaf, leaf[0])


def _histogram(columns: SparseColumns, offsets: Array, values: RowValues, rows: NodeRows) -> Array:
    """Sums [nodes, cells, lanes]. A default bin gets what the feature's entries leave over."""
    nodes, n, features = len(rows.start), len(rows.order), len(columns.place)
    position = jnp.arange(n)[:, None] - rows.start
    inside = (position >= 0) & (position < rows.size)
    row = jnp.where(inside.any(1), rows.order, n)
    node_of_row = jnp.full(n, nodes).at[row].set(inside.argmax(1), mode="drop")

    g, curvature = values.g, values.curvature
    if values.quantized is not None:
        g, curvature = dequantize(values.quantized, g, curvature)
    padding = jnp.zeros((values.lanes - values.channels, n))
    channels = jnp.vstack([jnp.ones(n), g, curvature, padding]).T

    # The padding after the last entry gets a feature that does not exist, and is dropped.
    feature = jnp.zeros(len(columns.row), jnp.int32).at[columns.start[1:]].add(1, mode="drop")
    feature = jnp.cumsum(feature)
    node = jnp.where(feature < features, node_of_row[columns.row], nodes)
    entries = channels[columns.row]
    sums = jnp.zeros((nodes, columns.cells, values.lanes))
    sums = sums.at[node, offsets[feature] + columns.bin].add(entries, mode="drop")

    totals = jnp.zeros((nodes, values.lanes)).at[node_of_row].add(channels, mode="drop")
    listed = jnp.zeros((nodes, features, values.lanes)).at[node, feature].add(entries, mode="drop")
    rest = totals[:, None] - listed
    rest = jnp.where(rest[..., :1] > 0, rest, 0)  # no rounding in an empty bin
    return sums.at[:, offsets[:-1] + columns.default_bin].set(rest)


def _column(columns: SparseColumns, feature: Array) -> Array:
    first, end, place = columns.start[feature], columns.start[feature + 1], columns.place[feature]

    def write_block(i: Array, column: Array) -> Array:
        entry = first + i * BLOCK_ENTRIES + jnp.arange(BLOCK_ENTRIES)
        row = jnp.where(entry < end, columns.row[entry], len(column))
        return column.at[row].set(columns.bin[entry].astype(column.dtype), mode="drop")

    default = columns.default_bin[feature].astype(columns.dense.dtype)
    column = jnp.where(place < 0, default, columns.dense[place])
    return lax.fori_loop(0, -((first - end) // BLOCK_ENTRIES), write_block, column)
