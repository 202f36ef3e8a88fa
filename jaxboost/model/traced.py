"""A model's raw scores as a pure JAX function, in the caller's precision.

This is the only module of `model/` that imports JAX.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboost.data.schema import SPARSE_REFUSED
from jaxboost.data.sparse import is_sparse
from jaxboost.kernels.host import rounded_down
from jaxboost.model import numeric
from jaxboost.model.ensemble import Ensemble
from jaxboost.model.forest import Forest
from jaxboost.model.nodes import Nodes


class Routes(NamedTuple):
    """A forest's tests and links. A node is a split's index, or the complement of a leaf's."""

    roots: Array  # [trees]
    children: Array  # [splits, 2]
    feature: Array
    categorical: Array
    threshold: Array
    missing_left: Array
    subset: Array

    @classmethod
    def of(cls, forest: Forest, categorical: np.ndarray, dtype: DTypeLike) -> Self:
        roots, children = [], np.zeros((len(forest.parent), 2), np.int32)
        for nodes in Nodes.of(forest):
            inner = nodes.left >= 0
            names = np.where(inner, nodes.split, ~nodes.leaf)
            children[nodes.split[inner]] = names[nodes.left[inner, None] + [0, 1]]
            roots.append(names[0])
        tests = (
            forest.feature,
            categorical[forest.feature],
            rounded_down(forest.threshold, np.dtype(dtype)),
        )
        arrays = children, *tests, forest.missing_left, forest.subset
        # JAX cannot index an empty axis, even where the result goes unused.
        padded = [np.pad(array, [(0, 1)] * array.ndim) for array in arrays]
        return cls._make([np.array(roots, np.int32), *padded])

    def leaves(self, tree: Array, x: Array) -> Array:
        """Each row's leaf among the forest's, for x [rows, features] as `read_rows` gives it."""

        def descend(at: Array) -> Array:
            split = jnp.maximum(at, 0)
            value = jnp.take_along_axis(x, self.feature[split, None], axis=1)[:, 0]
            left = value <= self.threshold[split]
            if self.subset.shape[1] > 1:
                bit = value.astype(jnp.uint32) + 1
                left = jnp.where(
                    self.categorical[split],
                    self.subset[split, bit // 32] >> bit % 32 & 1 == 1,
                    left,
                )
            left = jnp.where(jnp.isnan(value), self.missing_left[split], left)
            return jnp.where(at < 0, at, self.children[split, 1 - left.astype(jnp.int32)])

        return ~lax.while_loop(
            lambda at: jnp.any(at >= 0), descend, jnp.full(len(x), self.roots[tree])
        )


def apply(model: Ensemble, X: object, base_margin: object) -> Array:
    x = read_rows(model, X)
    rows, forest, dtype = x.reshape(-1, x.shape[-1]), model.forest, x.dtype
    coefficients = as_floats(forest.round_coefficients(), dtype)
    linear = model.linear
    if linear is not None:
        centre, intercept, slopes = (
            as_floats(part, dtype) for part in (linear.centre, linear.intercept, linear.slopes)
        )
        centred = jnp.where(jnp.isnan(rows), 0, rows - centre)
        with jax.default_matmul_precision("highest"):
            sums = coefficients @ intercept + centred @ jnp.tensordot(coefficients, slopes, 1)
    elif len(forest.n_splits):
        round_of_leaf = forest.round_of_tree[forest.tree_of_leaf]
        values = coefficients[round_of_leaf, None] * as_floats(forest.value, dtype)
        routes = Routes.of(forest, model.schema.categorical, dtype)
        lines = None
        if forest.has_linear_leaves:
            slope = coefficients[round_of_leaf, None, None] * as_floats(forest.slope, dtype)
            lines = forest.term.copy(), as_floats(forest.centre, dtype), slope
        sums = _sum_trees(routes, values, lines, forest.output.copy(), rows, model.n_outputs)
    else:
        sums = jnp.zeros((len(rows), model.n_outputs), dtype)
    scores = (as_floats(model.constant, dtype) + sums).reshape(*x.shape[:-1], model.n_outputs)
    scores += read_margin(model, base_margin, scores.shape, dtype)
    return scores[..., 0] if model.n_outputs == 1 else scores


@functools.partial(jax.jit, static_argnums=5)
def _sum_trees(
    routes: Routes,
    values: Array,
    lines: tuple[Array, Array, Array] | None,
    output: Array,
    x: Array,
    n_outputs: int,
) -> Array:
    """`lines` are the linear leaves' terms, centres and slopes."""

    def add(tree: Array, sums: Array) -> Array:
        leaf = routes.leaves(tree, x)
        own = values[leaf]
        if lines is not None:
            term, centre, slope = (part[leaf] for part in lines)
            centred = jnp.take_along_axis(x, jnp.maximum(term, 0), axis=1) - centre
            centred = jnp.where((term >= 0) & jnp.isfinite(centred), centred, 0)
            own += jnp.sum(centred[..., None] * slope, axis=1)
        return sums.at[output[tree] + jnp.arange(values.shape[1])].add(own.T)

    return lax.fori_loop(0, len(output), add, jnp.zeros((n_outputs, len(x)), values.dtype)).T


def as_floats(values: Any, dtype: DTypeLike) -> Array:
    """NumPy arrays are copied, since JAX remembers the precision in which one was traced."""
    if isinstance(values, jax.Array):
        return values.astype(dtype)
    return jnp.asarray(numeric.rounded(values, dtype))


def read_rows(model: Ensemble, X: Any) -> Array:
    """Floats [..., features], with each category as its code, or as NaN if it is unknown."""
    schema = model.schema
    if isinstance(nw.from_native(X, eager_only=True, pass_through=True), nw.DataFrame):
        X = numeric.encode(schema, X)
    if is_sparse(X):
        raise TypeError(SPARSE_REFUSED)
    X = X if isinstance(X, jax.Array) else np.asarray(X)
    if X.dtype.kind in "OUSMmc":
        raise TypeError(
            f"X must be an array of real numbers, and holds {X.dtype}. model.encode(X) makes one."
        )
    if X.shape[-1:] != (len(schema.kinds),):
        raise ValueError(
            f"X has shape {X.shape}, but the model was trained on {len(schema.kinds)} columns."
        )
    x = as_floats(X, np.float32 if X.dtype == np.float32 else jnp.result_type(float))
    if x.dtype == np.float32:
        numeric.check_float32_input(model, "Pass X as float64 with jax.enable_x64(True)")
    for j in np.unique(model.forest.feature[schema.categorical[model.forest.feature]]):
        labels = numeric.rounded(numeric.level_numbers(schema.levels[j]), x.dtype)
        x = x.at[..., j].set(_codes(x[..., j], labels))
    return x


def _codes(column: Array, labels: np.ndarray) -> Array:
    order = jnp.asarray(labels.argsort().astype(np.int32))
    nearest = order.at[jnp.searchsorted(np.sort(labels), column)].get(mode="clip")
    return jnp.where(jnp.asarray(labels)[nearest] == column, nearest.astype(column.dtype), jnp.nan)


def read_margin(
    model: Ensemble, base_margin: object, shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    """Offsets of that shape, whose last axis is the outputs."""
    model.require_margin(base_margin)
    margin = as_floats(0 if base_margin is None else base_margin, dtype)
    expected = shape[:-1] if model.n_outputs == 1 else shape
    if margin.shape not in ((), shape, expected):
        raise ValueError(
            f"base_margin must be one number or have shape {expected}; got {margin.shape}."
        )
    return margin.reshape(shape) if margin.ndim else jnp.broadcast_to(margin, shape)


def leaves_by_path(tree: object) -> dict[str, object]:
    """A pytree's leaves by their dotted paths. A tree that is itself a leaf has the empty path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
