"""Runs training's functions on every device of a mesh; see `training.devices.Devices`.

Each array gets a first axis over the devices, whether it holds rows or a value that all share. So
the functions need not say which of their results is which.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxboost.core.objective import PyTree
from jaxboost.data.groups import bucket_shapes
from jaxboost.data.padding import padded_length
from jaxboost.data.partition import RowPartition, Shard
from jaxboost.data.rows import Rows
from jaxboost.distributed import agreement, processes
from jaxboost.objectives.fingerprint import arrays_digest

AXIS = "jaxboost_rows"
MAX_ROWS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class MeshDevices:
    mesh: Mesh  # of one axis, with each process's devices together

    @classmethod
    def of(cls, mesh: object) -> Self:
        """Rows go to every device of the user's mesh, whatever its axes."""
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f'mesh must be a mesh, as from jax.make_mesh((4,), ("rows",)); got {mesh!r}.'
            )
        owners = {device.process_index for device in mesh.devices.flat}
        if owners not in ({jax.process_index()}, set(range(jax.process_count()))):
            raise ValueError(
                f"mesh must have this process's devices alone, or all; it has those of {owners}."
            )
        devices = sorted(mesh.devices.flat, key=lambda device: (device.process_index, device.id))
        return cls(Mesh(np.array(devices), (AXIS,)))

    @property
    def axis(self) -> str:
        return AXIS

    @property
    def n_processes(self) -> int:
        return jax.process_count() if self.mesh.is_multi_process else 1

    @property
    def process_index(self) -> int:
        return jax.process_index() if self.mesh.is_multi_process else 0

    def partition(self, rows: Rows, by_group: bool) -> RowPartition:
        """About equal shares, in which each group stays whole."""
        n, count = len(rows), len(self.mesh.local_devices)
        group = rows.group if by_group else None
        shares: list[slice | np.ndarray]
        if group is None:
            shares = [slice(n * i // count, n * (i + 1) // count) for i in range(count)]
        else:
            sizes = np.bincount(group)
            device_of_group = (np.cumsum(sizes) - sizes / 2) * count // n
            shares = [np.flatnonzero(device_of_group[group] == i) for i in range(count)]
        share_sizes = [np.arange(n)[share].size for share in shares]
        length = padded_length(int(self.concatenate(np.array(share_sizes)).max()))
        shards = [Shard(*pair, length) for pair in zip(shares, share_sizes, strict=True)]
        first_row, n_rows = self._offset(n)
        if n_rows > MAX_ROWS:
            raise ValueError(
                f"There are {n_rows:,} rows in all, and the limit is {MAX_ROWS:,}. "
                "Train on a sample."
            )
        if group is None:
            return RowPartition(shards, first_row, n_rows)

        if self.n_processes > 1:
            agreement.check_whole_groups(rows)
        all_sizes = self.concatenate(sizes)
        devices = self.concatenate(device_of_group + self.process_index * self.mesh.size)
        buckets = bucket_shapes([all_sizes[devices == device] for device in np.unique(devices)])
        return RowPartition(shards, first_row, n_rows, *self._offset(len(sizes)), buckets)

    def put(self, parts: Sequence[PyTree]) -> PyTree:
        sharding = NamedSharding(self.mesh, PartitionSpec(AXIS))

        def stack(*leaves: Array | np.ndarray) -> Array:
            # A copy for each device, since a later call may use one up.
            arrays = [np.array(x)[None] if np.ndim(x) < 2 else x[None] for x in leaves]
            arrays = jax.device_put(arrays, self.mesh.local_devices)
            shape = self.mesh.size, *np.shape(leaves[0])
            return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

        return jax.tree.map(stack, *parts)

    def get(self, tree: PyTree) -> list[PyTree]:
        def part(leaf: Array, device: jax.Device) -> np.ndarray:
            held = {shard.device: shard.data for shard in leaf.addressable_shards}
            return np.asarray(held[device])[0, ...]

        jax.block_until_ready(tree)
        return [
            jax.tree.map(lambda leaf, device=device: part(leaf, device), tree)
            for device in self.mesh.local_devices
        ]

    def get_shared(self, tree: PyTree) -> PyTree:
        copies = self.get(tree)
        if len(set(self.concatenate(np.array([arrays_digest(copy) for copy in copies])))) > 1:
            raise ValueError(
                "The devices came to different trees. A method's rules and the learning_rate must "
                "be the same in every process, and rules must sum over rows with round.sum, "
                "round.mean or leaves.sum, where jnp.sum sees one device's rows."
            )
        return copies[0]

    def shape_on_one(self, leaf: Array | np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape[_is_stacked(leaf) :], leaf.dtype)

    def like(self, shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self.mesh, PartitionSpec(AXIS))
        return jax.ShapeDtypeStruct((self.mesh.size, *shape.shape), shape.dtype, sharding=sharding)

    def spread(self, function: Callable[..., PyTree], arguments: PyTree) -> Callable[..., PyTree]:
        stacked = jax.tree.map(_is_stacked, arguments)

        def on_one(*given: PyTree) -> PyTree:
            own = jax.tree.map(lambda x, has_axis: x[0] if has_axis else x, given, stacked)
            return jax.tree.map(lambda x: x[None], function(*own))

        specs = jax.tree.map(lambda x: PartitionSpec(AXIS) if x else PartitionSpec(), stacked)
        # The check of which values vary between devices cannot see into a native kernel.
        return jax.shard_map(
            on_one, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(AXIS), check_vma=False
        )

    def concatenate(self, array: np.ndarray) -> np.ndarray:
        return np.concatenate(processes.all_gather(array)) if self.n_processes > 1 else array

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        return processes.propagate_errors() if self.n_processes > 1 else contextlib.nullcontext()

    def _offset(self, size: int) -> tuple[int, int]:
        return processes.offset(size) if self.n_processes > 1 else (0, size)


def _is_stacked(leaf: Array | np.ndarray) -> bool:
    return not isinstance(leaf, np.ndarray | np.generic)
