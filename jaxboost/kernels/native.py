"""The C++ kernels. Each does what its twin in `portable` says."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.typing import DTypeLike

from jaxboost.kernels.layout import LANES, Rule, RunningSums, Tree
from jaxboost.kernels.library import load_library
from jaxboost.kernels.packed import Packed

_HANDLERS = (
    "digitize", "histogram", "cumulate", "select_rows", "partition",
    "find_leaves", "total", "leaf_sums", "new_store",
)  # fmt: skip


@functools.cache
def load() -> bool:
    """Register the handlers with XLA, and say whether this install has them."""
    library = load_library()
    if library is None:
        return False
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxboost_{name}"))
        jax.ffi.register_ffi_target(f"jaxboost_{name}", handler, platform="cpu")
    return True


def digitize(x: Array, edges: Array, offsets: Array, dtype: DTypeLike) -> Array:
    return jax.ffi.ffi_call("jaxboost_digitize", Shape(x.shape[::-1], dtype))(x, edges, offsets)


def histogram(
    by_row: Array, offsets: Array, order: Array, start: Array, count: Array, g: Array, c: Array, cells: int,
    packed: Packed | None = None,
) -> Array:  # fmt: skip
    width = -(-(1 + len(g) + len(c)) // LANES) * LANES
    call = jax.ffi.ffi_call("jaxboost_histogram", Shape((len(start), cells, width), jnp.float64))
    return call(
        by_row,
        offsets,
        order,
        start,
        count,
        g,
        c,
        *(packed or Packed(jnp.zeros(0, jnp.int32), jnp.zeros(2))),
    )


def new_store(shape: tuple[int, ...], g: Array) -> Array:
    # The operand keeps XLA from making one store outside the loop over trees and copying it for each.
    return jax.ffi.ffi_call("jaxboost_new_store", Shape(shape, jnp.float64))(g)


def cumulate(
    store: Array, built: Array, slots: Array, offsets: Array, categorical: Array | None, smoothing: Array,
    channels: int, last: Array,
) -> tuple[Array, RunningSums]:  # fmt: skip
    nodes, cells = len(slots), built.shape[1]
    sums = Shape((channels, nodes, cells), jnp.float64)
    place = Shape((nodes, 0 if categorical is None else cells), jnp.int32)
    if categorical is None:
        categorical = jnp.zeros(len(offsets) - 1, bool)
    shapes = Shape(store.shape, store.dtype), sums, place
    call = jax.ffi.ffi_call("jaxboost_cumulate", shapes, input_output_aliases={0: 0})
    store, *running = call(store, built, slots, offsets, categorical, smoothing, last)
    return store, RunningSums(*running)


def select_rows(chosen: Array) -> tuple[Array, Array]:
    shapes = Shape(chosen.shape, jnp.int32), Shape((), jnp.int32)
    order, count = jax.ffi.ffi_call("jaxboost_select_rows", shapes)(chosen)
    return order, count


def partition(
    rule: Rule, by_column: Array, order: Array, start: Array, count: Array
) -> tuple[Array, Array]:
    rows = Shape(order.shape, jnp.int32)
    shapes = rows, Shape(start.shape, jnp.int32), rows
    call = jax.ffi.ffi_call("jaxboost_partition", shapes, input_output_aliases={5: 0})
    order, lefts, _scratch = call(*rule, by_column, order, start, count)
    return order, lefts


def find_leaves(tree: Tree, by_column: Array) -> Array:
    call = jax.ffi.ffi_call("jaxboost_find_leaves", Shape(by_column.shape[1:], jnp.int32))
    return call(*tree.rule, tree.parent, tree.n_splits, by_column)


def total(values: Array, squared: bool = False) -> Array:
    return jax.ffi.ffi_call("jaxboost_total", Shape(values.shape[:1], jnp.float64))(
        values, squared=squared
    )


def leaf_sums(leaf: Array, arrays: list[Array], n_leaves: int) -> Array:
    shape = Shape((sum(map(len, arrays)), n_leaves), jnp.float64)
    return jax.ffi.ffi_call("jaxboost_leaf_sums", shape)(leaf, *arrays)
