"""Records kept as the rows of one array."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A pytree of arrays with a shared first axis, packed into float64 rows.

    Reading or writing a row is then one operation for XLA to compile and run, not one for each field.
    """

    rows: Any
    structure: Any = dataclasses.field(metadata={"static": True})
    fields: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def like(cls, record: Any, length: int) -> Self:
        """Zeros, for `length` records shaped like this one."""
        leaves, structure = jax.tree.flatten(record)
        fields = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        return cls(jnp.zeros((length, sum(field.size for field in fields))), structure, fields)

    def put(self, index: Array, records: Any) -> Self:
        """Write records at an index or an array of them; an index past the end writes nothing."""
        parts = zip(jax.tree.leaves(records), self.fields, strict=True)
        columns = [
            leaf.reshape(*index.shape, field.size).astype(jnp.float64) for leaf, field in parts
        ]
        rows = self.rows.at[index].set(jnp.concatenate(columns, -1), mode="drop")
        return dataclasses.replace(self, rows=rows)

    def __getitem__(self, index: Any) -> Any:
        rows, leaves, first = self.rows[index], [], 0
        for field in self.fields:
            columns = rows[..., first : (first := first + math.prod(field.shape))]
            leaves.append(columns.reshape(rows.shape[:-1] + field.shape).astype(field.dtype))
        return jax.tree.unflatten(self.structure, leaves)
