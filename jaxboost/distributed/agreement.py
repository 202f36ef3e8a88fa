"""What a job's processes agree on before a fit: columns, bins, targets, options and the loss."""

import dataclasses
import functools
import hashlib

import jax
import numpy as np

from jaxboost.data.binning import (
    BlockEdges,
    Edges,
    edges_from_counts,
    edges_from_sample,
    edges_of_columns,
    sample_size,
)
from jaxboost.data.columns import is_blank
from jaxboost.data.counting import column_blocks, count_values, merge_counts
from jaxboost.data.partition import sample_rows
from jaxboost.data.rows import Rows
from jaxboost.data.schema import MAX_LEVELS, Schema
from jaxboost.data.tables import Table
from jaxboost.distributed.processes import all_gather, all_gather_json, assert_equal, offset
from jaxboost.losses.loss import Loss
from jaxboost.objectives.binding import targets
from jaxboost.objectives.fingerprint import arrays_digest
from jaxboost.objectives.tracing import loss_arguments, trace_curvature, trace_loss

__all__ = [
    "agreed_edges",
    "agreed_rows",
    "agreed_schema",
    "assert_equal",
    "check_same_loss",
    "check_whole_groups",
]


def agreed_rows(rows: Rows) -> Rows:
    """With targets of one type everywhere, and with weights everywhere if anywhere."""
    assert_equal(
        {
            "shape of y beyond its rows": jax.tree.map(lambda x: str(x.shape[1:]), rows.y),
            "columns of y": rows.y_fields and list(rows.y_fields),
            "use of base_margin": rows.margin is not None,
        }
    )
    # float32 scores must resolve the targets of every process.
    least = np.float32 if all(all_gather_json(rows.dtype.name == "float32")) else np.float64

    def with_common_type(column: np.ndarray) -> np.ndarray:
        dtype = np.result_type(*all_gather_json(column.dtype.name))
        return column.astype(np.result_type(dtype, least) if dtype.kind == "f" else dtype)

    weight = rows.weight
    if any(all_gather_json(weight is not None)) and weight is None:
        weight = np.ones(len(rows))
    return dataclasses.replace(rows, y=jax.tree.map(with_common_type, rows.y), weight=weight)


def agreed_schema(schema: Schema, table: Table) -> Schema:
    """Process 0's order of columns, with the categories of all.

    A column has the kind that its values have, in the processes where it has any.
    """
    assert_equal({"columns": sorted(schema.names) if schema.names else len(schema.kinds)})
    if not any(schema.levels):
        columns = zip(schema.labels, schema.kinds, schema.columns(table), strict=True)
        own = {
            name: (not is_blank(column), kind != "number", kind) for name, kind, column in columns
        }
        votes = all_gather_json(own)
        kinds = tuple(max(vote[name] for vote in votes)[2] for name in votes[0])
        zones = dict(zip(schema.labels, schema.zoned, strict=True))
        names, zoned = schema.names and tuple(votes[0]), tuple(zones[name] for name in votes[0])
        schema = dataclasses.replace(schema, names=names, kinds=kinds, zoned=zoned)

    learnt = schema.learn_levels(table)
    levels = []
    for label, known, *found in zip(
        schema.labels, schema.levels, *all_gather_json(learnt.levels), strict=True
    ):
        levels.append(known + tuple(sorted(set().union(*found) - set(known))))
        if len(levels[-1]) > MAX_LEVELS:
            raise ValueError(f"Column {label!r} has over {MAX_LEVELS:,} categories, the limit.")
    # A process whose times are zoned otherwise is then refused when it encodes them.
    answers = zip(*all_gather_json(learnt.zoned), strict=True)
    zoned = tuple(next((x for x in column if x is not None), None) for column in answers)
    return dataclasses.replace(schema, levels=tuple(levels), zoned=zoned)


def agreed_edges(matrix: np.ndarray, schema: Schema, max_bins: int) -> Edges:
    """The edges that one process would find, if it held the rows of all in turn."""
    assert_equal({"max_bins": max_bins})
    first, total = offset(len(matrix))
    own = matrix[sample_rows(first, len(matrix), total, sample_size(max_bins))]
    sample = np.concatenate(all_gather(own))

    def edges_from_all_rows(columns: np.ndarray) -> list[BlockEdges]:
        lists = [np.zeros((3, 0))]
        for block in column_blocks(matrix, columns):
            own = count_values(matrix, block)
            lists.append(np.stack([own.spread(own.columns), own.values, own.frequency]))
        column, values, frequency = np.hstack(all_gather(np.hstack(lists)))
        counts = merge_counts(column.astype(int), values, frequency.astype(int))
        return [edges_from_counts(counts, max_bins)]

    from_sample = functools.partial(edges_of_columns, sample, max_bins=max_bins)
    return edges_from_sample(
        schema, from_sample, edges_from_all_rows if len(sample) < total else None
    )


def check_same_loss(loss: Loss, rows: Rows, dtype: np.dtype) -> None:
    """Processes that took different steps would wait on each other for ever."""
    y = targets(loss, rows, dtype)
    params, args = loss_arguments(loss, {}, dtype)
    function = trace_loss(loss, y, dtype, params, args, None if loss.over == "row" else 4)
    curvature = trace_curvature(loss, y, dtype, params, args)
    digests = [function.digest, curvature and curvature.digest, arrays_digest((params, args))]
    digest = hashlib.sha256(str(digests).encode()).hexdigest()[:24]
    assert_equal({"loss, with the same args and captured values": digest})


def check_whole_groups(rows: Rows) -> None:
    """Processes compare digests of their groups' ids."""
    digests = (hashlib.blake2b(name.encode(), digest_size=12).digest() for name in rows.group_names)
    own = np.frombuffer(b"".join(digests), "S12")
    for process, other in enumerate(all_gather(own)):
        shared = np.flatnonzero(np.isin(own, other))
        if process != jax.process_index() and len(shared):
            raise ValueError(
                f"The group {rows.group_names[shared[0]]!r} has rows in processes "
                f"{jax.process_index()} and {process}. Give each group to one process, under an id "
                "that no other uses."
            )
