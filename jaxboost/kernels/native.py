"""The C++ kernels of `cpu/`. Each does what its namesake in `reference` says."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape

from jaxboost.kernels.layout import (
    TILE,
    Bins,
    CutRequest,
    Cuts,
    NodeRows,
    RowValues,
    SplitCondition,
    Tree,
)
from jaxboost.kernels.library import load_library

HANDLERS = (
    "best_cuts",
    "empty",
    "find_leaves",
    "histogram",
    "leaf_sums",
    "list_cuts",
    "partition",
    "select_rows",
    "sparse_add_cuts",
    "sparse_expand",
    "sparse_find_leaves",
    "total",
)


@functools.cache
def load() -> bool:
    """Register the handlers with XLA, and say whether this install has them."""
    library = load_library()
    if library is None:
        return False
    for name in HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxboost_{name}"))
        jax.ffi.register_ffi_target(f"jaxboost_{name}", handler, platform="cpu")
    return True


def empty(shapes: Sequence[Shape], after: Sequence[Array]) -> list[Array]:
    return list(jax.ffi.ffi_call("jaxboost_empty", shapes)(*after))


def total(values: Array, weight: Array | None) -> Array:
    call = jax.ffi.ffi_call("jaxboost_total", Shape(values.shape[:1], jnp.float64))
    return call(values, np.zeros((0, 0), values.dtype) if weight is None else weight)


def leaf_sums(leaf: Array, sampled: Array, arrays: Sequence[Array], n_leaves: int) -> Array:
    sums = Shape((sum(map(len, arrays)), n_leaves), jnp.float64)
    call = jax.ffi.ffi_call("jaxboost_leaf_sums", sums, vmap_method="expand_dims")
    return call(leaf, sampled, *arrays)


def select_rows(chosen: Array) -> tuple[Array, Array]:
    shapes = Shape(chosen.shape, jnp.int32), Shape((), jnp.int32)
    order, count = jax.ffi.ffi_call("jaxboost_select_rows", shapes)(chosen)
    return order, count


def partition(condition: SplitCondition, by_column: Array, rows: NodeRows) -> tuple[Array, Array]:
    order = Shape(rows.order.shape, jnp.int32)
    shapes = order, Shape(rows.start.shape, jnp.int32), order
    call = jax.ffi.ffi_call("jaxboost_partition", shapes, input_output_aliases={5: 0})
    new_order, n_left, _scratch = call(*condition, by_column, *rows)
    return new_order, n_left


def histogram(bins: Bins, values: RowValues, rows: NodeRows) -> Array:
    sums = Shape((len(rows.start), bins.cells, values.lanes), jnp.float64)
    return jax.ffi.ffi_call("jaxboost_histogram", sums)(*_histogram_operands(bins, values, rows))


def list_cuts(
    bins: Bins,
    values: RowValues,
    rows: NodeRows,
    request: CutRequest,
    pool: Array,
    tiles: int,
    histograms: Array | None,
) -> tuple[Cuts, Array]:
    nodes, features = request.allowed.shape
    shapes = (
        Shape(pool.shape, pool.dtype),
        Shape((values.channels, tiles, TILE), jnp.float64),
        Shape((values.channels, tiles), jnp.float64),
        Shape((tiles,), jnp.int32),
        Shape((tiles, TILE), jnp.int32),
        Shape((), jnp.int32),
        Shape((nodes, 0 if bins.categorical is None else bins.cells), jnp.int32),
        Shape((nodes, features), jnp.int32),
    )
    operands = (
        *_histogram_operands(bins, values, rows),
        bins.n_bins,
        np.zeros(features, bool) if bins.categorical is None else bins.categorical,
        *request,
        np.zeros(0) if histograms is None else histograms,
    )
    call = jax.ffi.ffi_call("jaxboost_list_cuts", shapes, input_output_aliases={len(operands): 0})
    pool, *cuts = call(*operands, pool)
    return Cuts(*cuts), pool


def best_cuts(cuts: Cuts, scores: Array, tolerance: float) -> tuple[Array, Array]:
    shapes = Shape(cuts.n_categories.shape, jnp.float64), Shape(cuts.n_categories.shape, jnp.int32)
    call = jax.ffi.ffi_call("jaxboost_best_cuts", shapes)
    best, index = call(scores, cuts.owner, cuts.label, cuts.n_tiles, tolerance=tolerance)
    return best, index


def find_leaves(tree: Tree, by_column: Array) -> Array:
    call = jax.ffi.ffi_call("jaxboost_find_leaves", Shape(by_column.shape[1:], jnp.int32))
    return call(*tree.condition, tree.parent, tree.n_splits, by_column)


def _histogram_operands(
    bins: Bins, values: RowValues, rows: NodeRows
) -> tuple[Array | np.ndarray, ...]:
    return bins.by_row, bins.offsets, *rows, *value_operands(values)


def value_operands(values: RowValues) -> tuple[Array | np.ndarray, ...]:
    quantized = values.quantized or (np.zeros(0, np.int32), np.zeros(2))
    return values.g, values.curvature, *quantized
