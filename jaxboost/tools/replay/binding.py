"""Joins a `Loss` to rows, where the rows, the weights and the loss's own numbers may all be traced."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape

from jaxboost.data.rows import Rows, numeric
from jaxboost.losses.loss import Loss
from jaxboost.model.traced import as_floats
from jaxboost.objectives.binding import targets
from jaxboost.objectives.coupled import BatchObjective
from jaxboost.objectives.objective import Objective, RowObjective
from jaxboost.objectives.tracing import trace_curvature, trace_loss


def bind(loss: Loss, y: Any, sample_weight: Any, margin: Array) -> Objective:
    """`margin` is [outputs, rows], and sets the precision."""
    n, dtype = margin.shape[1], margin.dtype
    if not is_traced((y, sample_weight)):  # values can be checked only where they are known
        targets(loss, Rows.of(np.empty((n, 0)), y, sample_weight), dtype)
    weight = (
        jnp.ones(n, dtype)
        if sample_weight is None
        else _column("sample_weight", sample_weight, n, dtype)
    )
    weight = weight.astype(dtype).reshape(n)

    def target(name: str, values: Any) -> Array:
        column = _column(name, values, n, dtype)
        column = column[:, 0] if loss.n_outputs == 1 and column.shape[1:] == (1,) else column
        # A row of weight 0 may hold NaN, which no mask keeps out of a derivative.
        return column[jnp.where(weight > 0, jnp.arange(n), weight.argmax())]

    if isinstance(y, Mapping):
        y = {key: target(f"y[{key!r}]", values) for key, values in y.items()}
    elif y is not None:
        y = target("y", y)
    args = jax.tree.map(lambda leaf: _array(leaf, dtype), dict(loss.args or {}))

    curvature = trace_curvature(loss, y, dtype, None, args)
    kind, leading = (BatchObjective, [n]) if loss.over == "batch" else (RowObjective, [])
    program = trace_loss(loss, y, dtype, None, args, *leading)
    return kind(y, weight, margin, None, args, curvature, weight.sum(), program)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _column(name: str, values: Any, n: int, dtype: Any) -> Array:
    column = _array(values if isinstance(values, jax.Array) else numeric(name, values, n), dtype)
    if column.shape[:1] != (n,):
        raise ValueError(
            f"{name} must have one entry for each of the {n} rows of X; got shape {column.shape}."
        )
    return column if jnp.issubdtype(column.dtype, jnp.floating) else column.astype(int)


def _array(values: Any, dtype: Any) -> Array:
    values = values if isinstance(values, jax.Array) else np.array(values)
    return (
        as_floats(values, dtype)
        if jnp.issubdtype(values.dtype, jnp.floating)
        else jnp.asarray(values)
    )
