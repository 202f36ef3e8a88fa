"""Which of a process's rows each of its shards holds."""

import dataclasses
from typing import Any, Self

import numpy as np
from jax import Array

from jaxboost.shapes import padded_rows
from jaxboost.sharding.peers import Peers
from jaxboost.sharding.shards import Shards


@dataclasses.dataclass(frozen=True)
class Deal:
    """Every shard of every process is padded to one length."""

    shards: Shards
    hands: list[Any]  # for each shard, its rows: a slice, or their indices
    sizes: list[int]
    length: int
    first: int  # the place of this process's first row among those of all processes
    total: int

    @classmethod
    def whole(cls, n: int, length: int | None = None) -> Self:
        return cls(Shards(), [slice(0, n)], [n], length or n, 0, n)

    @classmethod
    def of(cls, shards: Shards, n: int, group: np.ndarray | None = None) -> Self:
        """About equal shares, in which each group stays whole."""
        hands: list[Any] = [
            slice(n * s // shards.own, n * (s + 1) // shards.own) for s in range(shards.own)
        ]
        sizes = [hand.stop - hand.start for hand in hands]
        if group is not None and shards.own > 1:
            counts = np.bincount(group)
            shard = ((np.cumsum(counts) - counts / 2) * shards.own // n)[group]
            hands = [np.flatnonzero(shard == s) for s in range(shards.own)]
            sizes = list(map(len, hands))
        first, total = shards.peers.span(n)
        if total >= 2**31:
            raise ValueError(
                f"There are {total:,} rows in all, and the limit is {2**31 - 1:,}. Train on a sample."
            )
        return cls(
            shards,
            hands,
            sizes,
            int(shards.peers.max(padded_rows.at_least(max(sizes)))),
            first,
            total,
        )

    @property
    def peers(self) -> Peers:
        return self.shards.peers

    def put(self, array: Any, axis: int = 0, fill: float | None = 0) -> Array:
        """Spreads an array along its axis of rows. Padding is `fill`, or with None copies of the first row.

        An array that is padded already may be given as it is.
        """
        if len(self.hands) == 1 and array.shape[axis] == self.length:
            return self.shards.join([array], axis)
        rows, parts = np.moveaxis(np.asarray(array), axis, 0), []
        for hand, size in zip(self.hands, self.sizes, strict=True):
            parts.append(
                np.empty((*array.shape[:axis], self.length, *array.shape[axis + 1 :]), array.dtype)
            )
            part = np.moveaxis(parts[-1], axis, 0)
            part[:size], part[size:] = rows[hand], rows[0] if fill is None else fill
        return self.shards.join(parts, axis)

    def get(self, array: Array, axis: int = 0) -> np.ndarray:
        """This process's rows of an array that is spread so, in their first order and without padding."""
        parts = [np.moveaxis(part, axis, 0) for part in self.shards.parts(array)]
        if len(parts) == 1:
            return np.moveaxis(parts[0][: self.sizes[0]], 0, axis)
        rows = np.empty_like(parts[0], shape=(sum(self.sizes), *parts[0].shape[1:]))
        for hand, size, part in zip(self.hands, self.sizes, parts, strict=True):
            rows[hand] = part[:size]
        return np.moveaxis(rows, 0, axis)
