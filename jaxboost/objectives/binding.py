"""Joins a `Loss` to targets and weights, which makes an `Objective`."""

import dataclasses
import operator

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxboost.core.objective import Objective, PyTree
from jaxboost.data.groups import GroupLayout, lay_out_groups
from jaxboost.data.partition import RowPartition, Shard
from jaxboost.data.rows import Rows
from jaxboost.kernels.interface import Kernels
from jaxboost.losses.loss import Loss
from jaxboost.objectives.coupled import BatchObjective, GroupObjective, LengthBucket
from jaxboost.objectives.hoisting import bind_batch, bind_groups
from jaxboost.objectives.named_targets import reads_names
from jaxboost.objectives.rows import TracedRowObjective
from jaxboost.objectives.tracing import (
    Args,
    TracedFunction,
    check_indices,
    trace_curvature,
    trace_loss,
)


@dataclasses.dataclass(frozen=True)
class Binder:
    """A loss, with all that it needs besides rows."""

    loss: Loss
    params: PyTree  # as `loss_arguments` gives them
    args: Args
    dtype: np.dtype
    kernels: Kernels
    stabilize: bool = True

    def bind(
        self,
        y: PyTree,
        weight: Array,
        n_rows: int,
        first_row: int = 0,
        groups: GroupLayout | None = None,
    ) -> Objective:
        """The objective on arrays, which may be traced. Rows past `n_rows` are padding."""
        loss, params, args, dtype = self.loss, self.params, self.args, self.dtype

        def traced(rows: int | None) -> TracedFunction:
            return trace_loss(loss, y, dtype, params, args, rows, stabilize=self.stabilize)

        shared: PyTree = {
            "y": y,
            "weight": weight,
            "params": params,
            "args": args,
            "curvature": trace_curvature(loss, y, dtype, params, args),
            "kernels": self.kernels,
        }
        if loss.over == "batch":
            function = traced(n_rows)
            return BatchObjective(
                **shared,
                unit_weight=np.ones(1, dtype),
                loss=function,
                on_targets=bind_batch(function, jax.tree.map(lambda x: x[:n_rows], y)),
                n_rows=n_rows,
            )
        if groups is None:
            return TracedRowObjective(**shared, loss=traced(None), first_row=np.int32(first_row))
        first_rows = np.concatenate([rows[:, 0] for rows in groups.rows])
        buckets = []
        for rows, mask in zip(groups.rows, groups.masks, strict=True):
            function, by_group = traced(rows.shape[1]), jax.tree.map(operator.itemgetter(rows), y)
            buckets.append(
                LengthBucket(rows, mask, function, bind_groups(function, by_group, mask))
            )
        return GroupObjective(
            **shared,
            unit_weight=weight[first_rows] * (groups.group_of_unit >= 0),
            buckets=tuple(buckets),
            position=groups.position,
            unit_of_row=groups.unit_of_row,
        )

    def bind_shards(self, rows: Rows, partition: RowPartition) -> list[Objective]:
        """The objective on each shard of some rows, ready to be put on its device."""
        y = targets(self.loss, rows, self.dtype)
        weight = np.broadcast_to(self.dtype.type(1), len(rows))
        if rows.weight is not None:
            weight = rows.weight.astype(self.dtype)
        objectives, first_row = [], partition.first_row
        for shard in partition.shards:
            own_y = jax.tree.map(shard.take, y)
            groups = group_layout(rows, shard, partition)
            objective = self.bind(own_y, shard.take(weight, fill=0), shard.size, first_row, groups)
            _check_labels(objective)
            objectives.append(objective)
            first_row += shard.size
        return objectives


def targets(loss: Loss, rows: Rows, dtype: DTypeLike) -> PyTree:
    """y as the loss sees it."""

    def tidy(column: np.ndarray) -> np.ndarray:
        column = column[:, 0] if loss.n_outputs == 1 and column.shape[1:] == (1,) else column
        return column.astype(dtype, copy=False) if column.dtype.kind == "f" else column

    y = jax.tree.map(tidy, rows.named_y if rows.y_fields and reads_names(loss) else rows.y)
    if loss.check is not None:
        loss.check(y)
    return y


def group_layout(rows: Rows, shard: Shard, partition: RowPartition) -> GroupLayout | None:
    if partition.buckets is None or rows.group is None:
        return None
    return lay_out_groups(rows.group[shard.rows], partition.buckets, shard.length)


def check_rows_suit(loss: Loss, rows: Rows) -> None:
    if loss.over == "batch" and rows.weight is not None:
        raise ValueError(
            'A loss with over="batch" cannot take sample_weight. Put the weights in y, as a dict '
            "entry."
        )
    if loss.over != "group":
        return
    if rows.group is None:
        raise ValueError(
            'A loss with over="group" needs group=, each row\'s group id; for eval_set, in a '
            "jb.Dataset."
        )
    if rows.weight is not None:
        group_weight = np.zeros(rows.group.max() + 1)
        group_weight[rows.group] = rows.weight
        if (rows.weight != group_weight[rows.group]).any():
            raise ValueError(
                "A group loss weighs whole groups, so sample_weight must be the same within each "
                "group."
            )


def traced_functions(tree: PyTree) -> list[TracedFunction]:
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, TracedFunction))
    return [leaf for leaf in leaves if isinstance(leaf, TracedFunction)]


def _check_labels(objective: Objective) -> None:
    """JAX clamps an index that is too large and wraps a negative one: both are the wrong class."""
    y, params, args = objective.y, objective.params, objective.args
    if isinstance(objective, GroupObjective):
        for rows, mask, loss, _ in objective.buckets:
            check_indices(loss, jax.tree.map(operator.itemgetter(rows), y), params, args, mask)
    elif isinstance(objective, BatchObjective):
        n = objective.n_rows
        check_indices(objective.loss, jax.tree.map(lambda x: x[:n], y), params, args)
    elif isinstance(objective, TracedRowObjective):
        check_indices(objective.loss, y, params, args)
