"""Traces the functions of a `Loss`, in the form in which the engine calls them.

There, f always has a last axis of outputs, and `params` and `args` are always passed.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike, DTypeLike

from jaxboost import jax_compat
from jaxboost.jax_compat import FAST_COMPILE_OPTIONS, PyTree
from jaxboost.losses.loss import Loss
from jaxboost.objectives import indexing, mistakes
from jaxboost.objectives.arguments import Args, loss_arguments, whole_params
from jaxboost.objectives.callbacks import with_working_callbacks
from jaxboost.objectives.terms import evaluate
from jaxboost.objectives.traced_function import TracedFunction, input_terms, trace

__all__ = [
    "TracedFunction",
    "check_indices",
    "diagnose_swapped_arguments",
    "loss_arguments",
    "trace_curvature",
    "trace_loss",
    "trace_refresh",
    "whole_params",
]

_MAX_OUTPUTS_TRIED = 8
_SAMPLE_ROWS = 256


def trace_loss(
    loss: Loss,
    y: PyTree,
    dtype: DTypeLike,
    params: PyTree,
    args: Args,
    rows: int | None = None,
    *,
    stabilize: bool = True,
) -> TracedFunction:
    """(y, f, [mask,] params, args) → the loss of one row, or of a group or batch of `rows`.

    The result has first and second derivatives in f and params, in both modes. Where JAX has no
    second derivative, it is 0.

    Args:
        y: whole target columns. Only their dtypes and their shapes after the first axis are read.
        params, args: as `loss_arguments` gives them.
        stabilize: False leaves the formula as it is written, and reports no kinks.
    """

    def attempt(loss: Loss) -> TracedFunction:
        shapes = _shapes(loss, y, dtype, rows)
        if loss.over == "group":
            shapes.append(ShapeDtypeStruct((rows,), bool))
        scalar = functools.partial(_scalar_loss, loss)
        differentiated = 1, len(shapes)
        return trace(
            scalar, *shapes, params, args, differentiated=differentiated, stabilize=stabilize
        )

    def works(**changes: object) -> bool:
        try:
            attempt(dataclasses.replace(loss, link=None, **changes))  # type: ignore[arg-type]
        except Exception:
            return False
        return True

    mistakes.check_argument_order(loss)
    try:
        return attempt(loss)
    except mistakes.LossError:
        raise
    except Exception as error:
        mistakes.check_call(loss, args)
        if mistakes.is_about_shapes(error):
            widths = [x.shape[1] for x in jax.tree.leaves(y) if len(x.shape) > 1]
            for n_outputs in [*widths, *range(2, _MAX_OUTPUTS_TRIED + 1)]:
                if n_outputs != loss.n_outputs and works(n_outputs=n_outputs):
                    raise mistakes.wrong_n_outputs(loss, n_outputs, error) from error
            if works(fn=_swapped(loss.fn)):
                raise mistakes.swapped_arguments("It can be traced only in that order.") from error
        raise mistakes.explain("loss", error, _shapes(loss, y, dtype, rows)) from error


def trace_curvature(
    loss: Loss, y: PyTree, dtype: DTypeLike, params: PyTree, args: Args
) -> TracedFunction | None:
    """(y, f, params, args) → one row's h, as [outputs] or [outputs, outputs]."""
    if loss.curvature is None:
        return None
    shapes = _shapes(loss, y, dtype, None)
    try:
        return trace(functools.partial(_curvature, loss, loss.curvature), *shapes, params, args)
    except Exception as error:
        raise mistakes.explain("curvature", error, shapes) from error


def trace_refresh(loss: Loss, y: PyTree, dtype: DTypeLike, rows: int = 0) -> TracedFunction | None:
    """(y, scores [outputs, rows], weight [rows]) → new args. `rows` is needed only if y is None."""
    if (refresh := loss.refresh) is None:
        return None

    def new_args(y: PyTree, scores: Array, weight: Array) -> Args:
        result = refresh(y, _user_scores(loss, scores.T), weight)
        if not isinstance(result, Mapping):
            raise TypeError(f"it must return a dict of args, but returned {type(result).__name__}")
        return jax.tree.map(jnp.asarray, dict(result))

    rows = next((column.shape[0] for column in jax.tree.leaves(y)), rows)
    scores = ShapeDtypeStruct((loss.n_outputs, rows), dtype)
    try:
        return trace(new_args, y, scores, ShapeDtypeStruct((rows,), dtype))
    except Exception as error:
        raise mistakes.explain("refresh", error, _shapes(loss, y, dtype, rows)) from error


def _shapes(loss: Loss, y: PyTree, dtype: DTypeLike, rows: int | None) -> list[PyTree]:
    """Those of y and f, for one row or for `rows`."""
    leading = () if rows is None else (rows,)
    targets = jax.tree.map(lambda x: ShapeDtypeStruct((*leading, *x.shape[1:]), x.dtype), y)
    return [targets, ShapeDtypeStruct((*leading, loss.n_outputs), dtype)]


def _user_scores(loss: Loss, f: Array) -> Array:
    return f[..., 0] if loss.n_outputs == 1 else f


def _swapped(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda y, f, *rest, **args: fn(f, y, *rest, **args)


def _scalar_loss(loss: Loss, y: PyTree, f: Array, *rest: PyTree) -> Array:
    *extra, params, args = rest
    if loss.params is not None:
        extra.append(whole_params(loss, params))
    value = loss.fn(y, _user_scores(loss, f), *extra, **args)
    mistakes.check_result(loss, value)
    return jnp.reshape(value, ()).astype(f.dtype)


def _curvature(
    loss: Loss, curvature: Callable[..., ArrayLike], y: PyTree, f: Array, params: PyTree, args: Args
) -> Array:
    """Passes `params` and each of `args` only if the function has a parameter for it."""
    parameters = inspect.signature(curvature).parameters
    named = {name for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD}
    takes_any_keyword = len(named) < len(parameters)
    keywords = {key: value for key, value in args.items() if takes_any_keyword or key in named}
    takes_params = loss.params is not None and len(named - args.keys()) > 2
    extra = [whole_params(loss, params)] if takes_params else []
    h = jnp.asarray(curvature(y, _user_scores(loss, f), *extra, **keywords), f.dtype)
    if h.shape not in ((), f.shape, f.shape * 2):
        raise ValueError(
            f"it must return a scalar, {f.shape} or {f.shape * 2}, but returned shape {h.shape}"
        )
    return h if h.ndim == 2 else jnp.broadcast_to(h, f.shape)


def check_indices(
    function: TracedFunction,
    y: PyTree,
    params: PyTree,
    args: Args,
    mask: np.ndarray | None = None,
) -> None:
    """Refuses labels that a traced loss would use out of range, as in `f[y]`.

    `y` holds arrays: whole columns for a row or batch loss, and for a group loss
    [groups, length, ...], with its `mask`. Plain labels that are in range cost no compiling.
    """
    columns = jax.tree.leaves(y)

    def in_range(lookup: indexing.Lookup) -> bool:
        if lookup.column is None:
            return False
        labels = columns[lookup.column]
        return bool(labels.min() >= 0 and labels.max() < lookup.length)

    doubtful = [lookup for lookup in function.code.lookups if not in_range(lookup)]
    if not doubtful:
        return
    f = jax_compat.input_shapes(function.code.jaxpr)[len(function.captured) + len(columns)]
    scores = np.broadcast_to(np.linspace(0.1, 0.9, f.shape[-1], dtype=f.dtype), f.shape)
    if f.ndim == 2 and mask is None:
        y = jax.tree.map(lambda column: column[None], y)  # a batch is one unit
    masks = () if mask is None else (mask,)
    losses = [_shifted_losses(function, shift, y, scores, masks, params, args) for shift in (0, 1)]
    if not np.array_equal(losses[0], losses[1], equal_nan=True):
        length = min(lookup.length for lookup in doubtful)
        ranges = ", ".join(f"{column.min()} to {column.max()}" for column in columns)
        raise ValueError(
            f"The loss indexes an array of length {length} out of range. y holds {ranges}, and "
            f"labels used as f[y] must be 0…{f.shape[-1] - 1} when n_outputs={f.shape[-1]}."
        )


@functools.partial(jax.jit, compiler_options=FAST_COMPILE_OPTIONS)
def _shifted_losses(
    function: TracedFunction,
    shift: Array,
    y: PyTree,
    f: Array,
    masks: tuple[Array, ...],
    *rest: PyTree,
) -> Array:
    def unit(y: PyTree, masks: tuple[Array, ...]) -> list[Array]:
        inputs = input_terms([y, f, masks, rest], function.captured)
        return [evaluate(function.code.jaxpr, inputs, [indexing.shift_bad_reads(shift)])[0].value]

    return jax.vmap(with_working_callbacks(unit))(y, masks)[0]


def diagnose_swapped_arguments(
    loss: Loss, y: PyTree, dtype: DTypeLike, params: PyTree, args: Args
) -> str | None:
    """For a loss that has no start: a message, if it has a minimum when it is called as (f, y)."""
    if not isinstance(y, np.ndarray | Array):
        return None
    sample = np.asarray(y)[:: max(1, len(y) // _SAMPLE_ROWS)]
    rows = None if loss.over == "row" else len(sample)
    masks = [np.ones(len(sample), bool)] if loss.over == "group" else []
    swapped = dataclasses.replace(loss, fn=_swapped(loss.fn))
    try:
        function = trace_loss(swapped, sample, dtype, params, args, rows)
    except (TypeError, ValueError):
        return None

    def total(f: Array) -> Array:
        if rows is None:
            return jax.vmap(lambda y: function(y, f, params, args))(sample).sum()
        return function(sample, jnp.tile(f, (rows, 1)), *masks, params, args)

    sizes = np.logspace(-3, 9, 49)
    line = np.concatenate([-sizes[::-1], [0], sizes])
    grid = (line[:, None] * np.eye(loss.n_outputs)[0]).astype(dtype)
    totals = np.asarray(jax.jit(jax.vmap(total))(grid))
    totals = totals[np.isfinite(totals)]
    if len(totals) < 3 or totals.min() >= min(totals[0], totals[-1]):
        return None
    return str(mistakes.swapped_arguments("It has a minimum only in that order."))
