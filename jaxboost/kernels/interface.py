"""The one way to call a kernel. It checks shapes and types, which the C++ and CUDA code trusts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, dtypes, lax, vmap

from jaxboost.kernels import native, native_sparse, reference_sparse
from jaxboost.kernels.layout import (
    Bins,
    CutRequest,
    Cuts,
    NodeRows,
    RowValues,
    SparseColumns,
    SplitCondition,
    Tree,
)

Sums = TypeVar("Sums")


class Backend(Protocol):
    """An implementation of the kernels. The functions of `reference` define what each one does."""

    def empty(self, shapes: Sequence[ShapeDtypeStruct], after: Sequence[Array]) -> list[Array]: ...

    def total(self, values: Array, weight: Array | None) -> Array: ...

    def leaf_sums(
        self, leaf: Array, sampled: Array, arrays: Sequence[Array], n_leaves: int
    ) -> Array: ...

    def select_rows(self, chosen: Array) -> tuple[Array, Array]: ...

    def partition(
        self, condition: SplitCondition, by_column: Array, rows: NodeRows
    ) -> tuple[Array, Array]: ...

    def histogram(self, bins: Bins, values: RowValues, rows: NodeRows) -> Array: ...

    def list_cuts(
        self,
        bins: Bins,
        values: RowValues,
        rows: NodeRows,
        request: CutRequest,
        pool: Array,
        tiles: int,
        histograms: Array | None,
    ) -> tuple[Cuts, Array]: ...

    def best_cuts(self, cuts: Cuts, scores: Array, tolerance: float) -> tuple[Array, Array]: ...

    def find_leaves(self, tree: Tree, by_column: Array) -> Array: ...


class SparseBackend(Protocol):
    """The kernels for sparse features, which `reference_sparse` defines."""

    def add_cuts(
        self,
        cuts: Cuts,
        bins: Bins,
        columns: SparseColumns,
        values: RowValues,
        rows: NodeRows,
        request: CutRequest,
    ) -> Cuts: ...

    def expand(self, columns: SparseColumns, features: Array, wanted: Array) -> Array: ...

    def find_leaves(self, tree: Tree, columns: SparseColumns) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A backend's kernels. On a mesh, every sum over rows runs over the rows of all devices."""

    backend: Backend
    axis: str | None = None  # of the mesh

    @property
    def sparse(self) -> SparseBackend:
        return native_sparse if self.backend is native else reference_sparse

    @property
    def lists_every_cell(self) -> bool:
        """Whether a list of cuts is as long for small nodes as for large ones."""
        return self.backend is not native

    def psum(self, sums: Array) -> Array:
        """One device's sums, added to those of the others."""
        return sums if self.axis is None else lax.psum(sums, self.axis)

    def empty(
        self, like: Sequence[ShapeDtypeStruct | Array], after: Sequence[Array]
    ) -> list[Array]:
        """Memory with unspecified contents, which comes into use once `after` is computed."""
        shapes = [ShapeDtypeStruct(x.shape, x.dtype) for x in like]
        numbers = [x for x in after if not jnp.issubdtype(x.dtype, dtypes.prng_key)]
        return self.backend.empty(shapes, numbers) if shapes else []

    def total(self, values: Array, weight: Array | None = None) -> Array:
        """Σ weight · values in float64 over the last axis, of which `weight` has one or all."""
        dtype = _float_type(values, *([] if weight is None else [weight]))
        n = values.shape[-1]
        if weight is not None:
            if weight.shape not in ((n,), values.shape):
                raise ValueError(f"Cannot weigh shape {values.shape} by shape {weight.shape}.")
            weight = weight.astype(dtype).reshape(-1, n)
        sums = self.backend.total(values.astype(dtype).reshape(-1, n), weight)
        return self.psum(sums).reshape(values.shape[:-1])

    def leaf_sums(
        self, leaf: Array, sampled: Array, arrays: Sequence[Array], n_leaves: int
    ) -> list[Array]:
        """For each array [..., rows], its float64 sums [..., leaves] over the sampled rows."""
        n, dtype = len(leaf), _float_type(*arrays)
        _check("leaf", leaf, (n,), jnp.int32)
        _check("sampled", sampled, (n,), bool)
        for array in arrays:
            _check("values to sum", array, (*array.shape[:-1], n))
        flat = [array.astype(dtype).reshape(-1, n) for array in arrays]
        sums = self.psum(self.backend.leaf_sums(leaf, sampled, flat, n_leaves))
        parts, first = [], 0
        for array, channels in zip(arrays, flat, strict=True):
            parts.append(sums[first : first + len(channels)].reshape(*array.shape[:-1], n_leaves))
            first += len(channels)
        return parts

    def map_trees(self, sums_of_tree: Callable[..., Sums], *stacked: Any) -> Sums:
        """Maps a function that calls `leaf_sums` over its arguments' first axis.

        The C++ kernel takes all the trees in one call, and the others take them in turn.
        """
        if self.backend is native:
            return vmap(sums_of_tree)(*stacked)
        return lax.map(lambda own: sums_of_tree(*own), stacked)

    def select_rows(self, chosen: Array) -> tuple[Array, Array]:
        """The indices of this device's chosen rows, padded with zeros, and how many they are."""
        _check("chosen", chosen, (chosen.size,), bool)
        return self.backend.select_rows(chosen)

    def partition(
        self, condition: SplitCondition, bins: Bins, rows: NodeRows
    ) -> tuple[Array, Array]:
        """A new `order` with each node's left rows before its right ones, and how many go left."""
        _check_rows(rows, bins)
        _check_condition(condition, len(rows.start))
        by_column = bins.by_column
        if isinstance(by_column, SparseColumns):
            by_column = self.sparse.expand(by_column, condition.feature, rows.size > 0)
            condition = condition._replace(feature=jnp.arange(len(by_column), dtype=jnp.int32))
        return self.backend.partition(condition, by_column, rows)

    def histogram(self, bins: Bins, values: RowValues, rows: NodeRows) -> Array:
        """Sums [nodes, cells, lanes] of 1, g and the curvature by bin, over each node's rows."""
        if isinstance(bins.by_column, SparseColumns):
            raise TypeError(
                'X is a sparse matrix, which grow_policy="symmetric" and other grow rules that '
                "build whole histograms do not take. Pass X.toarray()."
            )
        _check_rows(rows, bins)
        _check_values(values, len(bins.by_row))
        return self.psum(self.backend.histogram(bins, values, rows))

    def list_cuts(
        self,
        bins: Bins,
        values: RowValues,
        rows: NodeRows,
        request: CutRequest,
        pool: Array,
        tiles: int,
        sizes: Array | None = None,
    ) -> tuple[Cuts, Array]:
        """Builds the nodes' histograms, and lists their cuts in arrays of `tiles` tiles.

        It also returns the pool [slots, cells, lanes], in which it keeps histograms as requested.
        A node that subtracts has no `rows`. Sparse features never subtract, so they need `sizes`,
        the true size of every node.
        """
        n, features = len(bins.by_row), len(bins.n_bins)
        nodes = len(rows.start)
        _check_rows(rows, bins)
        _check_values(values, n)
        _check("pool", pool, (len(pool), bins.cells, values.lanes), jnp.float64)
        _check("slot", request.slot, (nodes,), jnp.int32)
        _check("subtract", request.subtract, (nodes,), bool)
        _check("in_tree", request.in_tree, (features,), bool)
        _check("allowed", request.allowed, (nodes, features), bool)
        _check("smoothing", request.smoothing, (len(values.g),), jnp.float64)
        if isinstance(columns := bins.by_column, SparseColumns):
            rows_of_all = rows if sizes is None else rows._replace(size=sizes)
            _check_rows(rows_of_all, bins)
            dense_bins, dense_request = _dense_part(bins, columns, request)
            cuts, pool = self.list_cuts(dense_bins, values, rows, dense_request, pool, tiles)
            cuts = self.sparse.add_cuts(cuts, bins, columns, values, rows_of_all, request)
            n_categories = jnp.zeros((nodes, features), jnp.int32)
            if bins.categorical is not None:
                n_categories = n_categories.at[:, columns.dense_features].set(cuts.n_categories)
            return cuts._replace(n_categories=n_categories), pool
        histograms = None
        if self.axis is not None:
            histograms = self.psum(self.backend.histogram(bins, values, rows))
        return self.backend.list_cuts(bins, values, rows, request, pool, tiles, histograms)

    def best_cuts(self, cuts: Cuts, scores: Array, tolerance: float) -> tuple[Array, Array]:
        """A segmented argmax: the top score [nodes, features], and its index in `scores.ravel()`.

        Of the cuts within a relative `tolerance` of the top, it takes the lowest label. Where no
        score is above −∞, it gives −∞ and index 0.
        """
        _check("scores", scores, cuts.label.shape, jnp.float64)
        return self.backend.best_cuts(cuts, scores, tolerance)

    def find_leaves(self, tree: Tree, by_column: Array | SparseColumns) -> Array:
        """Each row's leaf."""
        _check_condition(tree.condition, len(tree.parent))
        if isinstance(by_column, SparseColumns):
            return self.sparse.find_leaves(tree, by_column)
        return self.backend.find_leaves(tree, by_column)


def _dense_part(bins: Bins, columns: SparseColumns, request: CutRequest) -> tuple[Bins, CutRequest]:
    """The table and the request, as if the dense features were the only ones."""
    dense = columns.dense_features
    dense_bins = dataclasses.replace(
        bins,
        by_column=columns.dense,
        offsets=jnp.append(bins.offsets[dense], bins.offsets[-1]),
        n_bins=bins.n_bins[dense],
        categorical=None if bins.categorical is None else bins.categorical[dense],
    )
    allowed, in_tree = request.allowed[:, dense], request.in_tree[dense]
    return dense_bins, request._replace(allowed=allowed, in_tree=in_tree)


def _float_type(*arrays: Array) -> jnp.dtype:
    """float32 where it holds every value exactly, and otherwise the widest float in use."""
    if any(jnp.iscomplexobj(array) for array in arrays):
        raise TypeError("Only real numbers can be summed over rows; got complex ones.")
    exact = all(array.dtype == jnp.float32 or array.dtype.itemsize < 4 for array in arrays)
    return jnp.dtype(jnp.float32) if exact else jnp.result_type(float)


def _check_rows(rows: NodeRows, bins: Bins) -> None:
    _check("order", rows.order, (len(bins.by_row),), jnp.int32)
    _check("size", rows.size, rows.start.shape, jnp.int32)


def _check_values(values: RowValues, n: int) -> None:
    _check("g", values.g, (len(values.g), n), _float_type(values.g))
    _check("curvature", values.curvature, (len(values.curvature), n), values.g.dtype)
    if values.quantized is not None:
        _check("words", values.quantized.words, (n,), jnp.int32)


def _check_condition(condition: SplitCondition, splits: int) -> None:
    _check("feature", condition.feature, (splits,), jnp.int32)
    _check("threshold", condition.threshold, (splits,), jnp.int32)
    _check("missing_left", condition.missing_left, (splits,), bool)
    _check("subset", condition.subset, (splits, condition.subset.shape[-1]), jnp.uint32)


def _check(name: str, array: Array, shape: tuple[int, ...], dtype: object = None) -> None:
    if array.shape != shape:
        raise ValueError(f"Expected {name} of shape {shape}; got {array.shape}.")
    if dtype is not None and array.dtype != dtype:
        raise TypeError(f"Expected {name} of type {dtype}; got {array.dtype}.")
