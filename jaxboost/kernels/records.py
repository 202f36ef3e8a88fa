"""Records kept as the rows of one array."""

import dataclasses
from typing import Generic, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

Record = TypeVar("Record")

MAX_FUSED = 8  # to join more arrays at once, XLA makes each in a loop of its own


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecordArray(Generic[Record]):
    """A pytree of arrays with a shared first axis, packed into float64 rows.

    XLA compiles and runs each scatter as a loop of its own, so writing a record of a dozen fields
    takes one of them in place of twelve.
    """

    rows: Array
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})
    fields: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def like(cls, records: Record, length: int) -> Self:
        """Zeros, with room for `length` records such as these."""
        leaves, structure = jax.tree.flatten(records)
        fields = tuple(jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in leaves)
        return cls(jnp.zeros((length, sum(field.size for field in fields))), structure, fields)

    def put(self, indices: Array, records: Record) -> Self:
        """Writes records at these indices. An index past the end writes nothing."""
        columns = [
            leaf.reshape(len(indices), field.size).astype(jnp.float64)
            for leaf, field in zip(jax.tree.leaves(records), self.fields, strict=True)
        ]
        parts = [
            jnp.concatenate(columns[first : first + MAX_FUSED], axis=1)
            for first in range(0, len(columns), MAX_FUSED)
        ]
        rows = self.rows.at[indices].set(
            jnp.concatenate(parts, axis=1), mode="drop", wrap_negative_indices=False
        )
        return dataclasses.replace(self, rows=rows)

    def __getitem__(self, indices: Array) -> Record:
        rows = self.rows.at[indices].get(mode="clip", wrap_negative_indices=False)
        return jax.tree.unflatten(self.structure, self._leaves(rows))

    def first(self, count: int) -> list[Record]:
        """Up to so many records, one by one, each without the first axis."""
        leaves = self._leaves(self.rows[:count])
        return [self.structure.unflatten(own) for own in zip(*leaves, strict=True)]

    def _leaves(self, rows: Array) -> list[Array]:
        leaves, first = [], 0
        for field in self.fields:
            columns = rows[:, first : first + field.size]
            leaves.append(columns.reshape(len(rows), *field.shape).astype(field.dtype))
            first += field.size
        return leaves
