"""The devices that hold rows, and the running of one function on all of them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxboost.jax_compat import FAST_COMPILE_OPTIONS
from jaxboost.sharding.peers import ALONE, Peers
from jaxboost.sharding.sums import AXIS

SHARED = PartitionSpec()


def along(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, AXIS)


@dataclasses.dataclass(frozen=True)
class Shards:
    mesh: Mesh | None = None  # of one axis, with each process's devices together

    @classmethod
    def of(cls, mesh: Any) -> Self:
        """Rows go to every device of the user's mesh, whatever its axes."""
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f'mesh must be a mesh, as from jax.make_mesh((4,), ("rows",)); got {mesh!r}.'
            )
        processes = {device.process_index for device in mesh.devices.flat}
        if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
            raise ValueError(
                f"mesh must have devices of this process alone, or of all; it has those of {processes}."
            )
        return cls(
            Mesh(
                np.array(sorted(mesh.devices.flat, key=lambda d: (d.process_index, d.id))), (AXIS,)
            )
        )

    @property
    def own(self) -> int:
        """How many of the shards this process holds."""
        return 1 if self.mesh is None else len(self.mesh.local_devices)

    @property
    def peers(self) -> Peers:
        if self.mesh is None or not self.mesh.is_multi_process:
            return ALONE
        return Peers(jax.process_count(), jax.process_index())

    def join(self, parts: Sequence[Any], axis: int = 0) -> Array:
        """One array, from the equal parts that this process's shards hold."""
        if self.mesh is None:
            return jax.device_put(parts[0])
        shape = [
            size * (self.mesh.size if i == axis else 1) for i, size in enumerate(parts[0].shape)
        ]
        arrays = jax.device_put(list(parts), self.mesh.local_devices)
        return jax.make_array_from_single_device_arrays(
            tuple(shape), NamedSharding(self.mesh, along(axis)), arrays
        )

    def parts(self, array: Array) -> list[np.ndarray]:
        """What each of this process's shards holds of an array."""
        if self.mesh is None:
            return [np.asarray(array)]
        held = {shard.device: shard.data for shard in array.addressable_shards}
        return [np.asarray(held[device]) for device in self.mesh.local_devices]

    def like(self, array: Array, parts: Sequence[Any]) -> Array:
        """An array that is laid out as this one is, and has these parts."""
        if self.mesh is None:
            return jax.device_put(np.array(parts[0]))
        arrays = jax.device_put([np.array(part) for part in parts], self.mesh.local_devices)
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, arrays)

    def share(self, tree: Any) -> Any:
        """Gives every shard a copy of the leaves that `join` did not make."""
        if (mesh := self.mesh) is None:
            return jax.device_put(tree)

        def copied(leaf: Any) -> Array:
            copies = jax.device_put(
                [np.array(leaf) for _ in mesh.local_devices], mesh.local_devices
            )
            return jax.make_array_from_single_device_arrays(
                np.shape(leaf), NamedSharding(mesh, SHARED), copies
            )

        return jax.tree.map(lambda leaf: copied(leaf) if self._spec(leaf) == SHARED else leaf, tree)

    def specs(self, tree: Any) -> Any:
        return jax.tree.map(self._spec, tree)

    def map(self, function: Callable[..., Any], arguments: Any, results: Any) -> Callable[..., Any]:
        """The function as each shard runs it on its own rows, given the specs of its arguments and results."""
        if self.mesh is None:
            return function
        # The check of which values vary between shards cannot see into a native kernel.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=arguments, out_specs=results, check_vma=False
        )

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        static: tuple = (),
        results: Any = SHARED,
    ) -> Any:
        """Compiles and calls `function(*static, *arguments)` in that way."""
        specs, structure = jax.tree.flatten(self.specs(arguments) if self.mesh else ())
        return _run(self, function, static, structure, tuple(specs), results, *arguments)

    def _spec(self, leaf: Any) -> PartitionSpec:
        sharding = getattr(leaf, "sharding", None)
        return (
            sharding.spec
            if isinstance(sharding, NamedSharding) and AXIS in sharding.spec
            else SHARED
        )


@functools.partial(jax.jit, static_argnums=range(6), compiler_options=FAST_COMPILE_OPTIONS)
def _run(
    shards: Shards,
    function: Any,
    static: tuple,
    structure: Any,
    specs: tuple,
    results: Any,
    *given: Any,
) -> Any:
    return shards.map(
        functools.partial(function, *static), jax.tree.unflatten(structure, specs), results
    )(*given)
