"""Which of a process's rows each of its devices holds. Without a mesh, one holds them all."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxboost.data.groups import BucketShapes, bucket_shapes
from jaxboost.data.padding import padded_length, shareable_empty


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's rows, padded to a length that all devices share."""

    rows: slice | np.ndarray  # among the process's
    size: int
    length: int

    def take(self, array: np.ndarray, axis: int = 0, fill: float | None = None) -> np.ndarray:
        """The shard's part of an array. Padding is `fill`, or copies of the process's first row."""
        shape = (*array.shape[:axis], self.length, *array.shape[axis + 1 :])
        padded = shareable_empty(shape, array.dtype)
        source, target = np.moveaxis(array, axis, 0), np.moveaxis(padded, axis, 0)
        target[: self.size] = source[self.rows]
        target[self.size :] = source[0] if fill is None else fill
        return padded


@dataclasses.dataclass(frozen=True)
class RowPartition:
    """The rows of all processes are numbered as if laid end to end, and so are their groups."""

    shards: Sequence[Shard]
    first_row: int  # the number of this process's first row
    n_rows: int  # in all processes
    first_group: int = 0
    n_groups: int = 0
    buckets: BucketShapes | None = None  # for a group loss

    @classmethod
    def whole(cls, n: int, group: np.ndarray | None = None) -> Self:
        shards = [Shard(slice(0, n), n, padded_length(n))]
        if group is None:
            return cls(shards, 0, n)
        return cls(shards, 0, n, 0, int(group.max()) + 1, bucket_shapes([np.bincount(group)]))

    @property
    def length(self) -> int:
        return self.shards[0].length

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """This process's rows in their first order, from the shards' arrays [..., length]."""
        if len(parts) == 1:
            return parts[0][..., : self.shards[0].size]
        size = sum(shard.size for shard in self.shards)
        joined = np.empty_like(parts[0], shape=(*parts[0].shape[:-1], size))
        for shard, part in zip(self.shards, parts, strict=True):
            joined[..., shard.rows] = part[..., : shard.size]
        return joined

    def sample(self, size: int) -> slice | np.ndarray:
        """This process's part of one fixed random sample from all the rows."""
        own = sum(shard.size for shard in self.shards)
        return sample_rows(self.first_row, own, self.n_rows, size)


def sample_rows(first: int, n: int, total: int, size: int) -> slice | np.ndarray:
    """Which of the rows first…first + n − 1 are in a fixed sample of `size` out of `total`."""
    if total <= size:
        return slice(None)
    chosen = _fixed_sample(total, size)
    return chosen[chosen.searchsorted(first) : chosen.searchsorted(first + n)] - first


@functools.lru_cache(2)  # a fit draws the same one for its bins and for its defaults
def _fixed_sample(total: int, size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(total, size, replace=False))
