"""Where a fit runs: on one device, or through `distributed` on a mesh."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import numpy as np
from jax import Array

from jaxboost.core.objective import PyTree
from jaxboost.data.partition import RowPartition
from jaxboost.data.rows import Rows


class Devices(Protocol):
    """Training is written for one device's rows. This runs it on each device of a fit."""

    @property
    def axis(self) -> str | None:
        """The name under which compiled code sums over the devices."""

    @property
    def n_processes(self) -> int: ...

    @property
    def process_index(self) -> int: ...

    def partition(self, rows: Rows, by_group: bool) -> RowPartition: ...

    def put(self, parts: Sequence[PyTree]) -> PyTree:
        """Gives each of this process's devices its own pytree."""

    def get(self, tree: PyTree) -> list[PyTree]:
        """The inverse of `put`, in NumPy arrays."""

    def get_shared(self, tree: PyTree) -> PyTree:
        """The same, for what every device must have come to alike."""

    def shape_on_one(self, leaf: Array | np.ndarray) -> jax.ShapeDtypeStruct:
        """What one device sees of an array that was `put`, or of a NumPy array that all share."""

    def like(self, shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """The inverse: what `put` would make of such an array for each device."""

    def spread(self, function: Callable[..., PyTree], arguments: PyTree) -> Callable[..., PyTree]:
        """The function as each device runs it on its own part of such arguments."""

    def concatenate(self, array: np.ndarray) -> np.ndarray:
        """Every process's array, end to end along the first axis. It waits for them all."""

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        """Raises any process's error in all of them, so that none is left waiting."""


class OneDevice:
    axis = None
    n_processes = 1
    process_index = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OneDevice)

    def __hash__(self) -> int:
        return hash(OneDevice)

    def partition(self, rows: Rows, by_group: bool) -> RowPartition:
        return RowPartition.whole(len(rows), rows.group if by_group else None)

    def put(self, parts: Sequence[PyTree]) -> PyTree:
        return jax.device_put(parts[0])

    def get(self, tree: PyTree) -> list[PyTree]:
        return [self.get_shared(tree)]

    def get_shared(self, tree: PyTree) -> PyTree:
        return jax.tree.map(np.asarray, tree)

    def shape_on_one(self, leaf: Array | np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    def like(self, shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return shape

    def spread(self, function: Callable[..., PyTree], arguments: PyTree) -> Callable[..., PyTree]:
        return function

    def concatenate(self, array: np.ndarray) -> np.ndarray:
        return array

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def devices_for(mesh: object) -> Devices:
    if mesh is None:
        return OneDevice()
    from jaxboost.distributed.mesh import MeshDevices

    return MeshDevices.of(mesh)
