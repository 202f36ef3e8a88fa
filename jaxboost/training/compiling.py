"""Compiles each stage of a fit on its first call, and keeps its working memory from call to call.

XLA allocates a call's results and temporary arrays anew each time. For large ones that means page
faults, which can cost more than the work. So a stage is handed spare arrays to use up, and hands
them back for the next call.
"""

import dataclasses
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost import jax_compat
from jaxboost.core.objective import PyTree
from jaxboost.kernels.interface import Kernels
from jaxboost.training.devices import Devices

Stage: TypeAlias = Callable[..., PyTree]
Shapes: TypeAlias = tuple[ShapeDtypeStruct, ...]

MAX_COMPILED = 96  # so that a long sweep over losses does not pile up code
LARGE_BYTES = 2**18  # malloc reuses smaller blocks by itself


class Usage(NamedTuple):
    """How a stage is to be compiled and called."""

    consumes: int | None = None  # the argument whose memory its results take over
    recycles: int | None = None  # the rows' length, if each call may overwrite the last's results
    scratch: Shapes = ()  # room for its temporary arrays
    runs_user_rules: bool = False  # which may have captured a value that has since changed
    scatters_much: bool = False


class Executable(NamedTuple):
    call: Callable[..., tuple[list[Array], list[Array]]]
    result: PyTree  # its structure
    consumed: slice  # of the arguments' leaves
    recycled: tuple[int, ...]  # of the result's leaves
    recycled_shapes: Shapes


_compiled: OrderedDict[object, Executable] = OrderedDict()
_lock = threading.Lock()


@dataclasses.dataclass
class Runner:
    """Runs one fit's stages on its devices."""

    devices: Devices
    kernels: Kernels
    usages: dict[Stage, Usage] = dataclasses.field(default_factory=dict)
    compile_seconds: float = 0.0
    _executables: dict[Stage, Executable] = dataclasses.field(default_factory=dict)
    _scratch: dict[Shapes, list[Array]] = dataclasses.field(default_factory=dict)
    _spent_results: dict[Stage, list[Array]] = dataclasses.field(default_factory=dict)

    def __call__(self, stage: Stage, *arguments: PyTree) -> PyTree:
        """For the stages of a round, whose arguments have the same shapes in every call."""
        usage = self.usages.get(stage, Usage())
        if stage not in self._executables:
            began = time.perf_counter()
            executable = self._executables[stage] = self._compile(stage, arguments, usage)
            self._spent_results[stage] = self._allocate(executable.recycled_shapes)
            if usage.scratch not in self._scratch:
                self._scratch[usage.scratch] = self._allocate(usage.scratch)
            self.compile_seconds += time.perf_counter() - began
        executable, leaves = self._executables[stage], jax.tree.leaves(arguments)
        consumed = leaves[executable.consumed]
        del leaves[executable.consumed]
        spare = self._scratch[usage.scratch], self._spent_results[stage], consumed
        results, self._scratch[usage.scratch] = executable.call(*spare, leaves)
        self._spent_results[stage] = [results[i] for i in executable.recycled]
        return executable.result.unflatten(results)

    def once(self, stage: Stage, *arguments: PyTree) -> PyTree:
        """For set-up, where a process that has failed must not leave the others waiting."""
        executable = self._compile(stage, arguments, Usage())
        self.devices.concatenate(np.zeros(0))
        results, _ = executable.call([], [], [], jax.tree.leaves(arguments))
        return executable.result.unflatten(results)

    def digest(self, stage: Stage, *arguments: PyTree) -> str:
        """Of what a stage computes."""
        return jax_compat.code_digest(self._lower(stage, arguments, Usage())[0])[0]

    def _allocate(self, shapes: Shapes) -> list[Array]:
        return self.once(_empty, _Static((self.kernels, shapes)), np.int32(0)) if shapes else []

    def _compile(self, stage: Stage, arguments: tuple[PyTree, ...], usage: Usage) -> Executable:
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((leaf.shape, leaf.dtype, isinstance(leaf, Array)) for leaf in leaves)
        place = self.devices, jax_compat.default_device(), usage
        key: object = (stage, structure, types, place)
        lowered = None
        if usage.runs_user_rules:
            lowered, fresh = self._lower(stage, arguments, usage)
            digest, calls_python = jax_compat.code_digest(lowered)
            key = object() if calls_python else (digest, types, place, lowered.in_tree)
        with _lock:
            executable = _compiled.pop(key, None)
        if executable is None:
            if lowered is None:
                lowered, fresh = self._lower(stage, arguments, usage)
            executable = fresh._replace(
                call=jax_compat.compile_lowered(lowered, usage.scatters_much)
            )
        elif lowered is not None:
            executable = fresh._replace(call=executable.call)
        with _lock:
            _compiled[key] = executable
            while len(_compiled) > MAX_COMPILED:
                _compiled.popitem(last=False)
        return executable

    def _lower(
        self, stage: Stage, arguments: tuple[PyTree, ...], usage: Usage
    ) -> tuple[jax.stages.Lowered, Executable]:
        """The stage as a function of lists: scratch, spent results, consumed leaves, the others."""
        devices, (leaves, structure) = self.devices, jax.tree.flatten(arguments)
        consumed = slice(0, 0)
        if usage.consumes is not None:
            first = len(jax.tree.leaves(arguments[: usage.consumes]))
            consumed = slice(first, first + len(jax.tree.leaves(arguments[usage.consumes])))
        result: list[PyTree] = []

        def flat(
            scratch: list[Array], _: list[Array], own: list[Array], others: list[Array]
        ) -> PyTree:
            given = [*others[: consumed.start], *own, *others[consumed.start :]]
            results, tree = jax.tree.flatten(stage(*jax.tree.unflatten(structure, given)))
            result.append(tree)
            # XLA may use the scratch arrays for anything until the results are there.
            return results, self.kernels.empty(scratch, results)

        others = [*leaves[: consumed.start], *leaves[consumed.stop :]]
        given: PyTree = [devices.like(x) for x in usage.scratch], [], leaves[consumed], others
        spread = jax.jit(devices.spread(flat, given), inline=True, keep_unused=True)
        shapes = [devices.shape_on_one(x) for x in spread.eval_shape(*given)[0]]
        recycled = tuple(
            i for i, x in enumerate(shapes) if x.shape[-1:] == (usage.recycles,) and is_large(x)
        )
        recycled_shapes = tuple(shapes[i] for i in recycled)

        def call(
            scratch: list[Array], _: list[Array], own: list[Array], others: list[Array]
        ) -> PyTree:
            return spread(scratch, [], own, others)

        call.__name__ = stage.__name__  # which profiles show
        spent = [devices.like(x) for x in recycled_shapes]
        jitted = jax.jit(call, donate_argnums=(0, 1, 2), keep_unused=True)
        lowered = jitted.lower(given[0], spent, *given[2:])
        return lowered, Executable(call, result[0], consumed, recycled, recycled_shapes)


def is_large(shape: ShapeDtypeStruct) -> bool:
    return shape.size * shape.dtype.itemsize >= LARGE_BYTES


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: tuple[Kernels, Sequence[ShapeDtypeStruct]]


def _empty(static: _Static, anything: Array) -> list[Array]:
    kernels, shapes = static.value
    return kernels.empty(shapes, [anything])
