"""The C++ kernels of `cpu/sparse.cc`. Each does what its namesake in `reference_sparse` says."""

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape

from jaxboost.kernels.layout import Bins, CutRequest, Cuts, NodeRows, RowValues, SparseColumns, Tree
from jaxboost.kernels.native import value_operands


def add_cuts(
    cuts: Cuts,
    bins: Bins,
    columns: SparseColumns,
    values: RowValues,
    rows: NodeRows,
    request: CutRequest,
) -> Cuts:
    operands = (
        *_entries(columns),
        columns.dense_features,
        bins.n_bins,
        *rows,
        *value_operands(values),
        request.allowed,
        request.min_rows,
    )
    lists = cuts.left, cuts.total, cuts.owner, cuts.label, cuts.n_tiles
    call = jax.ffi.ffi_call(
        "jaxboost_sparse_add_cuts",
        [Shape(array.shape, array.dtype) for array in lists],
        input_output_aliases={len(operands) + i: i for i in range(len(lists))},
    )
    left, total, owner, label, n_tiles = call(*operands, *lists)
    return cuts._replace(left=left, total=total, owner=owner, label=label, n_tiles=n_tiles)


def expand(columns: SparseColumns, features: Array, wanted: Array) -> Array:
    shape = Shape((len(features), columns.dense.shape[1]), columns.dense.dtype)
    call = jax.ffi.ffi_call("jaxboost_sparse_expand", shape)
    return call(*_entries(columns), columns.dense, columns.place, features, wanted)


def find_leaves(tree: Tree, columns: SparseColumns) -> Array:
    table = *_entries(columns), columns.dense, columns.place, columns.n_rows
    shape = Shape(columns.dense.shape[1:], jnp.int32)
    call = jax.ffi.ffi_call("jaxboost_sparse_find_leaves", shape)
    return call(*table, *tree.condition, tree.parent, tree.n_splits)


def _entries(columns: SparseColumns) -> tuple[Array, ...]:
    return columns.start, columns.row, columns.bin, columns.default_bin
