"""Where a fit runs: on one device, or through `distributed` on a mesh."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxboost.core.objective import PyTree
from jaxboost.data.partition import RowPartition, Shard
from jaxboost.data.rows import Rows
from jaxboost.jax_compat import default_device, on_accelerator

MIN_ROWS_PADDED_ON_DEVICE = 2**19  # with fewer, compiling that would cost more than it saves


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


class DeviceShard(Shard):
    """All the rows, on a GPU. They are padded there, and a constant is sent as one number."""

    def take(self, array: np.ndarray, axis: int = 0, fill: float | None = None) -> PyTree:
        compact = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        return _pad(compact, array.shape, axis, self.length, fill)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _pad(array: Array, shape: tuple[int, ...], axis: int, length: int, fill: float | None) -> Array:
    array = jnp.broadcast_to(array, shape)
    padding = jnp.repeat(lax.slice_in_dim(array, 0, 1, axis=axis), length - shape[axis], axis)
    return jnp.concatenate([array, padding if fill is None else jnp.full_like(padding, fill)], axis)


class OneDevice:
    axis = None
    n_processes = 1
    process_index = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OneDevice)

    def __hash__(self) -> int:
        return hash(OneDevice)

    def partition(self, rows: Rows, by_group: bool) -> RowPartition:
        whole = RowPartition.whole(len(rows), rows.group if by_group else None)
        if len(rows) < MIN_ROWS_PADDED_ON_DEVICE or not on_accelerator():
            return whole
        return dataclasses.replace(
            whole, shards=[DeviceShard(slice(None), len(rows), whole.length)]
        )

    def put(self, parts: Sequence[PyTree]) -> PyTree:
        return jax.device_put(jax.tree.map(_on_default_device, parts[0]))

    def get(self, tree: PyTree) -> list[PyTree]:
        return [self.get_shared(tree)]

    def get_shared(self, tree: PyTree) -> PyTree:
        if on_accelerator():
            jax.copy_to_host_async(tree)  # or each array would be waited for in turn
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


def is_on_accelerator(x: object) -> TypeGuard[Array]:
    """Whether x is on JAX's default device, and the host would have to fetch it from there."""
    return isinstance(x, Array) and on_accelerator() and x.devices() == {default_device()}


def _on_default_device(leaf: Array | np.ndarray) -> Array | np.ndarray:
    """An array that the loss has captured, or a random key, may be on any devices."""
    device = default_device()
    if not isinstance(leaf, Array) or leaf.devices() == {device}:
        return leaf
    if len(leaf.devices()) == 1 or not jax.typeof(leaf).sharding.mesh.explicit_axes:
        return jax.device_put(leaf, device)
    # Such a mesh is part of the array's type, and so of the loss's trace.
    if {own.platform for own in leaf.devices()} != {device.platform}:
        raise ValueError(
            f"The fit runs on the {device.platform.upper()}, but the loss has captured an array of "
            f"shape {leaf.shape} that is bound to a mesh of other devices. Capture "
            "np.asarray(array) in its place."
        )
    return leaf


def devices_for(mesh: object) -> Devices:
    if mesh is None:
        return OneDevice()
    from jaxboost.distributed.mesh import MeshDevices

    return MeshDevices.of(mesh)


def training_platform(backend: object, mesh: object) -> contextlib.AbstractContextManager[object]:
    """Makes JAX's default device one of the kind that the fit runs on, which picks the kernels.

    That is the mesh's kind if there is a mesh. Otherwise "auto" runs on the CPU, since no whole
    fit has passed its tests on anything else.
    """
    current = device = default_device()
    if isinstance(mesh, Mesh):
        device = mesh.local_devices[0]
    elif backend == "auto" and current.platform != "cpu":
        try:
            device = jax.local_devices(backend="cpu")[0]
        except RuntimeError as error:
            raise ValueError(
                'backend="auto" trains on the CPU, which JAX was started without. Add it, as in '
                'JAX_PLATFORMS=cuda,cpu, or pass backend="jax" to train on the default device.'
            ) from error
    moves = device.platform != current.platform
    return jax.default_device(device) if moves else contextlib.nullcontext()
