"""Joins a `Loss` to some rows, and refuses what cannot work before any training."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import checkify

from jaxboost.data.agreement import check_whole_groups
from jaxboost.data.rows import Rows, margin_scores
from jaxboost.jax_compat import FAST_COMPILE_OPTIONS
from jaxboost.losses.loss import Loss
from jaxboost.objectives.bucketing import group_objective
from jaxboost.objectives.coupled import BatchObjective
from jaxboost.objectives.named_targets import reads_names
from jaxboost.objectives.objective import Objective, RowObjective
from jaxboost.objectives.tracing import Program, trace
from jaxboost.sharding.deal import Deal
from jaxboost.sharding.peers import digest
from jaxboost.sharding.shards import Shards


def may_pad(loss: Loss) -> bool:
    """User code that sees all the rows at once must see no padding."""
    return loss.over != "batch" and loss.refresh is None


def bind(loss: Loss, rows: Rows, dtype: np.dtype, deal: Deal, args: dict[str, Any]) -> Objective:
    """The objective over these rows, spread and padded as dealt. Call it with JAX's x64 mode on."""
    _check_layout(loss, rows, deal)
    if deal.shards.mesh is None:
        return _check_labels(_objective(loss, rows, dtype, deal, args))
    objective = _objective(loss, rows, dtype, deal, args)
    if _indexes(objective):  # each process checks its own labels, on one device
        _check_labels(_objective(loss, rows, dtype, Deal.of(Shards(), len(rows)), args))
    programs = [
        (program.code.digest.split()[0], program.captured) for program in _programs(objective)
    ]
    deal.peers.agree(
        "loss, with the same args and captured values", digest(programs, objective.params, args)
    )
    return objective


def _objective(
    loss: Loss, rows: Rows, dtype: np.dtype, deal: Deal, args: dict[str, Any]
) -> Objective:
    y = targets(loss, rows, dtype)
    weight = np.ones(len(rows), dtype) if rows.weight is None else rows.weight.astype(dtype)
    margin: Any = np.zeros((loss.n_outputs, 1), dtype)
    if rows.margin is not None:
        margin = deal.put(
            margin_scores(rows.margin, len(rows), loss.n_outputs).T.astype(dtype), 1, None
        )
    params = jax.tree.map(lambda leaf: np.array(leaf, dtype), loss.params)
    fields: dict[str, Any] = {
        "y": jax.tree.map(lambda column: deal.put(column, fill=None), y),
        "weight": deal.put(weight),
        "margin": margin,
        "params": params,
        "args": args,
        "curvature": None,
        "total_weight": deal.peers.sum(weight.sum(dtype=float)),
    }

    def arguments(*leading: int) -> tuple[Any, ...]:
        own = jax.tree.map(lambda column: Shape((*leading, *column.shape[1:]), column.dtype), y)
        mask = [Shape(leading, bool)] if leading and loss.over == "group" else []
        return own, Shape((*leading, loss.n_outputs), dtype), *mask, params, args

    def program(*leading: int) -> Program:
        return trace("loss", scalar_loss(loss), *arguments(*leading), differentiated=True)

    if loss.curvature is not None:
        fields["curvature"] = trace("curvature", row_curvature(loss, loss.curvature), *arguments())
    objective: Objective
    if rows.group is not None and loss.over == "group":
        check_whole_groups(rows, deal.peers)
        objective = group_objective(fields, rows.group, weight, deal, program)
    elif loss.over == "batch":
        objective = BatchObjective(**fields, program=program(deal.length))
    else:
        objective = RowObjective(**fields, program=program())
    return deal.shards.share(objective)


def targets(loss: Loss, rows: Rows, dtype: np.dtype) -> Any:
    """y as the loss sees it."""

    def tidy(column: np.ndarray) -> np.ndarray:
        column = column[:, 0] if loss.n_outputs == 1 and column.shape[1:] == (1,) else column
        return column.astype(dtype if column.dtype.kind == "f" else np.int64, copy=False)

    y = jax.tree.map(tidy, rows.named_y if rows.y_fields and reads_names(loss) else rows.y)
    if loss.check is not None:
        loss.check(y)
    return y


def first_args(loss: Loss, refreshed: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """The given args, and the refreshed ones for any not given, with floats in the scores' precision."""

    def array(leaf: Any, later: Any) -> np.ndarray:
        value = np.array(leaf)
        if value.dtype.kind not in "biuf":
            raise TypeError(
                f"args are traced, so they must be numbers or arrays; close over {leaf!r} instead."
            )
        return value.astype(dtype) if np.result_type(value, np.array(later)).kind == "f" else value

    given = dict(loss.args or {})
    return jax.tree.map(array, refreshed | given, given | refreshed)


def refresh_program(loss: Loss, rows: Rows, dtype: np.dtype) -> Program | None:
    """(y, scores [outputs, rows], weight) → new args."""
    if (refresh := loss.refresh) is None:
        return None

    def new_args(y: Any, scores: Array, weight: Array) -> dict[str, Array]:
        return jax.tree.map(jnp.asarray, dict(refresh(y, _as_user_scores(loss, scores.T), weight)))

    n = len(rows)
    return trace(
        "refresh",
        new_args,
        targets(loss, rows, dtype),
        Shape((loss.n_outputs, n), dtype),
        Shape((n,), dtype),
    )


def _as_user_scores(loss: Loss, f: Array) -> Array:
    return f[..., 0] if loss.n_outputs == 1 else f


def scalar_loss(loss: Loss) -> Callable[..., Array]:
    def scalar(y: Any, f: Array, *rest: Any) -> Array:
        *mask, params, args = rest
        value = loss.fn(
            y, _as_user_scores(loss, f), *mask, *([] if params is None else [params]), **args
        )
        if isinstance(value, Loss):
            raise TypeError(
                "it returned a Loss; call a standard loss to get one, as in jb.losses.squared()"
            )
        if jnp.size(value) != 1:
            raise ValueError(
                f"it must return one number (a scalar) for each {loss.over}, but returned shape {jnp.shape(value)}; "
                "add the terms up with jnp.sum"
            )
        return jnp.reshape(value, ()).astype(f.dtype)

    return scalar


def row_curvature(loss: Loss, curvature: Callable[..., Any]) -> Callable[..., Array]:
    def matrix_or_diagonal(y: Any, f: Array, params: Any, args: dict[str, Array]) -> Array:
        names = inspect.signature(curvature).parameters
        anything = any(name.kind is name.VAR_KEYWORD for name in names.values())
        wanted = {key: value for key, value in args.items() if anything or key in names}
        learnt = (
            [params]
            if params is not None and len(names.keys() - args.keys()) > 2 + anything
            else []
        )
        h = jnp.asarray(curvature(y, _as_user_scores(loss, f), *learnt, **wanted), f.dtype)
        if h.shape not in ((), f.shape, f.shape * 2):
            raise ValueError(
                f"it must return a scalar, {f.shape} or {f.shape * 2}, but returned shape {h.shape}"
            )
        return h if h.ndim == 2 else jnp.broadcast_to(h, f.shape)

    return matrix_or_diagonal


def _check_layout(loss: Loss, rows: Rows, deal: Deal) -> None:
    if deal.shards.mesh is not None and not may_pad(loss):
        name = getattr(loss.fn, "__name__", type(loss.fn).__name__)
        cause, cure = (
            ('over="batch"', 'over="group"')
            if loss.over == "batch"
            else ("refresh=", "fixed args=")
        )
        raise ValueError(
            f"The loss {name!r} has {cause}, which must see all the rows at once, so it cannot go with mesh=. "
            f"Write it with {cure}, or leave mesh out."
        )
    if loss.over == "group" and rows.group is None:
        raise ValueError(
            'A loss with over="group" needs group=, each row\'s group id; for eval_set, in a jb.Dataset.'
        )
    if loss.over == "batch" and rows.weight is not None:
        raise ValueError(
            'A loss with over="batch" cannot take sample_weight. Put the weights in y, as a dict entry.'
        )


def _programs(objective: Objective) -> list[Program]:
    return [
        leaf
        for leaf in jax.tree.leaves(objective, lambda x: isinstance(x, Program))
        if isinstance(leaf, Program)
    ]


def _indexes(objective: Objective) -> bool:
    return any(
        program.code.primitives & {"gather", "dynamic_slice"} for program in _programs(objective)
    )


@functools.partial(jax.jit, compiler_options=FAST_COMPILE_OPTIONS)
def _checked_losses(objective: Objective) -> tuple[checkify.Error, Array]:
    outputs, rows = len(objective.margin), len(objective.weight)
    scores = jnp.broadcast_to(
        jnp.linspace(0.1, 0.9, outputs, dtype=objective.weight.dtype)[:, None], (outputs, rows)
    )
    return checkify.checkify(objective.losses, checkify.index_checks)(scores)


def _check_labels(objective: Objective) -> Objective:
    """JAX clamps an index that is too large and wraps a negative one. Either would train on the wrong class."""
    if not _indexes(objective):
        return objective
    outputs, (y, structure) = len(objective.margin), jax.tree.flatten(jax.device_get(objective.y))

    def wraps(i: int) -> bool:
        """Whether the loss reads the labels in y[i] from the end: as it does those `outputs` higher, and no others."""
        if outputs == 1 or y[i].dtype.kind != "i" or y[i].min() >= 0:
            return False
        raised = (
            jax.tree.unflatten(structure, [*y[:i], y[i] + step * (y[i] < 0), *y[i + 1 :]])
            for step in (outputs, 1)
        )
        same = [
            np.array_equal(losses, _checked_losses(objective.replace(y=own))[1]) for own in raised
        ]
        return same == [True, False]

    error, losses = _checked_losses(objective)
    if error.get() or any(map(wraps, range(len(y)))):
        ranges = ", ".join(f"{column.min()} to {column.max()}" for column in y)
        raise ValueError(
            f"The loss indexes an array out of range. y holds {ranges}, and labels used as f[y] must be "
            f"0…{outputs - 1} when n_outputs={outputs}."
        )
    return objective
