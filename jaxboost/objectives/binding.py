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
from jaxboost.objectives.objective import Objective, RowObjective
from jaxboost.objectives.tracing import (
    TracedFunction as Program,
    trace_loss,
    trace_curvature,
    trace_refresh,
    loss_arguments,
    check_indices,
)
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
        return _objective(loss, rows, dtype, deal, args)
    objective = _objective(loss, rows, dtype, deal, args)
    programs = [program.digest for program in _programs(objective)]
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
    params = loss_arguments(loss, {}, dtype)[0]
    fields: dict[str, Any] = {
        "y": jax.tree.map(lambda column: deal.put(column, fill=None), y),
        "weight": deal.put(weight),
        "margin": margin,
        "params": params,
        "args": args,
        "curvature": None,
        "total_weight": deal.peers.sum(weight.sum(dtype=float)),
    }

    def program(*leading: int) -> Program:
        function = trace_loss(loss, y, dtype, params, args, *leading)
        if loss.over != "group":
            check_indices(function, y, params, args)
        return function

    if loss.curvature is not None:
        fields["curvature"] = trace_curvature(loss, y, dtype, params, args)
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
        return column.astype(dtype, copy=False) if column.dtype.kind == "f" else column

    y = jax.tree.map(tidy, rows.y)
    if loss.check is not None:
        loss.check(y)
    return y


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


def first_args(loss, refreshed, dtype):
    return loss_arguments(loss, refreshed, dtype)[1]


def refresh_program(loss, rows, dtype):
    return loss.refresh and trace_refresh(loss, targets(loss, rows, dtype), dtype, len(rows))
