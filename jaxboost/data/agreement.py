"""Makes the processes of a job read their tables and targets alike."""

import dataclasses
import hashlib

import jax
import numpy as np

from jaxboost.data.columns import is_blank
from jaxboost.data.rows import Rows
from jaxboost.data.schema import Schema, Table
from jaxboost.sharding.peers import Peers


def agreed_schema(schema: Schema, table: Table, peers: Peers) -> Schema:
    """Process 0's order of columns. A column has the kind that its values have, in the processes with any."""
    if peers.count == 1:
        return schema
    peers.agree("columns", sorted(schema.names) if schema.names else len(schema.kinds))
    columns = zip(schema.labels, schema.kinds, schema.columns(table), strict=True)
    votes = peers.poll(
        {label: (not is_blank(column), kind != "number", kind) for label, kind, column in columns}
    )
    kinds = tuple(max(vote[label] for vote in votes)[2] for label in votes[0])
    return dataclasses.replace(schema, names=schema.names and tuple(votes[0]), kinds=kinds)


def agreed_rows(rows: Rows, peers: Peers) -> Rows:
    """With targets of one type everywhere, and with weights everywhere if anywhere."""
    if peers.count == 1:
        return rows
    peers.agree(
        "shape of y beyond its rows", jax.tree.map(lambda column: str(column.shape[1:]), rows.y)
    )
    peers.agree("use of base_margin", rows.margin is not None)
    y = jax.tree.map(
        lambda column: column.astype(np.result_type(*peers.poll(column.dtype.name)), copy=False),
        rows.y,
    )
    weighted = peers.max(rows.weight is not None)
    return dataclasses.replace(
        rows, y=y, weight=np.ones(len(rows)) if weighted and rows.weight is None else rows.weight
    )


def check_whole_groups(rows: Rows, peers: Peers) -> None:
    """Processes compare digests of their groups' ids."""
    if peers.count == 1:
        return
    digests = b"".join(
        hashlib.blake2b(name.encode(), digest_size=12).digest() for name in rows.group_names
    )
    own = np.frombuffer(digests, "S12")
    for process, other in enumerate(peers.gather(own)):
        if process != peers.index and len(both := np.flatnonzero(np.isin(own, other))):
            raise ValueError(
                f"The group {rows.group_names[both[0]]!r} has rows in processes {peers.index} and {process}. Give "
                "each group to one process, under an id that no other uses."
            )
