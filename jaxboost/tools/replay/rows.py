"""Reads `replay`'s rows into the form that training has them in. Any of them may be traced."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxboost.core.objective import Objective, PyTree
from jaxboost.data.alignment import check_aligned
from jaxboost.data.rows import Rows, numeric, read_weights
from jaxboost.jax_compat import is_tracer
from jaxboost.kernels import reference
from jaxboost.kernels.interface import Kernels
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.model.traced import as_floats, read_margin, read_rows
from jaxboost.objectives.arguments import loss_arguments
from jaxboost.objectives.binding import Binder, targets, traced_functions
from jaxboost.objectives.tracing import check_indices
from jaxboost.tools.replay import search


class DifferentiableKernels(Kernels):
    """Sums in the caller's precision, where training's are always in float64."""

    def total(self, values: Array, weight: Array | None = None) -> Array:
        return jnp.sum(values if weight is None else values * weight, axis=-1, dtype=float)


class ReplayRows(NamedTuple):
    """The rows of positive weight come first. The others are padding, as `Objective` defines it."""

    objective: Objective
    x: Array  # [rows, features]
    margin: Array  # [outputs, rows]


def bind_rows(
    model: Model, loss: Loss, X: object, y: object, sample_weight: object, base_margin: object
) -> ReplayRows:
    check_aligned(X=X, y=y, sample_weight=sample_weight, base_margin=base_margin)
    x = read_rows(model, X)
    if x.ndim != 2 or not len(x):
        raise ValueError(f"X must be 2-D and have rows; got shape {x.shape}.")
    n, dtype = len(x), jnp.result_type(float)
    margin = read_margin(model, base_margin, (n, model.n_outputs), dtype)
    weight = _weights(sample_weight, n, dtype)

    known_y = None
    if is_traced(y):
        y = _traced_targets(loss, y, n, dtype)
    else:
        # Traced weights do not say yet which rows count, so all that have a target are checked.
        counts = _has_targets(y, n) if is_traced(sample_weight) else sample_weight
        rows = Rows.of(np.empty((n, 0)), y, counts)
        known_y = targets(loss, rows, dtype)
        kept = np.arange(n) if rows.kept is None else rows.kept
        position = np.searchsorted(kept, np.arange(n)).clip(max=len(kept) - 1)
        y = jax.tree.map(lambda column: jnp.asarray(column[position]), known_y)
        # If a row with no target does turn out to count, the result is NaN.
        margin = jnp.where(np.isin(np.arange(n), kept)[:, None], margin, jnp.nan)

    order = jnp.argsort(weight <= 0, stable=True)
    counted = weight[order] > 0
    order = jnp.where(counted, order, order[0])
    y, x, margin, weight = jax.tree.map(lambda column: column[order], (y, x, margin, weight))

    params, args = loss_arguments(loss, {}, dtype)
    binder = Binder(loss, params, args, dtype, DifferentiableKernels(reference))
    objective = binder.bind(y, jnp.where(counted, weight, 0), n)
    if known_y is not None:
        _check_labels(objective, known_y)
    objective = dataclasses.replace(objective, first_minimum=search.first_minimum)
    return ReplayRows(objective, x, margin.T)


def is_traced(tree: PyTree) -> bool:
    return any(map(is_tracer, jax.tree.leaves(tree)))


def _weights(sample_weight: object, n: int, dtype: DTypeLike) -> Array:
    if sample_weight is None:
        return jnp.ones(n, dtype)
    if is_traced(sample_weight):
        return _column("sample_weight", sample_weight, n, dtype).astype(dtype).reshape(n)
    return as_floats(read_weights(sample_weight, n), dtype)


def _has_targets(y: object, n: int) -> np.ndarray:
    """Whether each row's targets are free of NaN."""
    columns = [] if y is None else [y]
    if isinstance(y, Mapping):
        columns = list(y.values())
    elif isinstance(y, np.ndarray) and y.dtype.names:
        columns = [y[name] for name in y.dtype.names]
    missing = np.zeros(n, bool)
    for column in columns:
        missing |= np.isnan(numeric("y", column, n)).reshape(n, -1).any(axis=1)
    return ~missing | missing.all()  # with none left, the error should be about y


def _traced_targets(loss: Loss, y: object, n: int, dtype: DTypeLike) -> PyTree:
    def target(name: str, values: object) -> Array:
        column = _column(name, values, n, dtype)
        return column[:, 0] if loss.n_outputs == 1 and column.shape[1:] == (1,) else column

    if isinstance(y, Mapping):
        return {key: target(f"y[{key!r}]", values) for key, values in y.items()}
    return target("y", y)


def _column(name: str, values: object, n: int, dtype: DTypeLike) -> Array:
    column = values if isinstance(values, Array) else numeric(name, values, n)
    if column.shape[:1] != (n,):
        raise ValueError(
            f"{name} must have one entry for each of the {n} rows of X; got shape {column.shape}."
        )
    if jnp.issubdtype(column.dtype, jnp.floating):
        return as_floats(column, dtype)
    return jnp.asarray(column, bool if column.dtype == bool else int)


def _check_labels(objective: Objective, y: PyTree) -> None:
    """As in training. The loss's traced floats have no values yet, so a constant stands in."""

    def stand_in(leaf: Array) -> Array | np.ndarray:
        if is_tracer(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating):
            return np.full(leaf.shape, 0.5, leaf.dtype)
        return leaf

    (function,) = traced_functions(dataclasses.replace(objective, curvature=None))
    function, args = jax.tree.map(stand_in, (function, objective.args))
    if not is_traced((function, args)):
        with jax.ensure_compile_time_eval():
            check_indices(function, y, None, args)
