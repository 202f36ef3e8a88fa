"""Compiles each stage of a fit on its first call, and keeps its working memory from call to call.

XLA allocates a call's results and temporary arrays anew each time. For large ones that means page
faults, which can cost more than the work. So a stage is handed spare arrays to use up, and hands
them back for the next call, its own or another stage's.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost import jax_compat
from jaxboost.core.objective import PyTree
from jaxboost.kernels.interface import Kernels
from jaxboost.training.devices import Devices

Result = TypeVar("Result")
Stage: TypeAlias = Callable[..., PyTree]
Shapes: TypeAlias = tuple[ShapeDtypeStruct, ...]

MAX_COMPILED = 48  # so that a long sweep over losses does not pile up code
LARGE_BYTES = 2**20  # malloc reuses smaller blocks by itself


class Usage(NamedTuple):
    """How a stage is to be compiled and called."""

    consumes: int | None = None  # the argument whose memory its results take over
    recycles: int | None = None  # the rows' length, if each call may overwrite the last's results
    scratch: Shapes = ()  # room for its temporary arrays
    runs_user_rules: bool = False  # which may have captured a value that has since changed
    scatters_much: bool = False


class Executable(NamedTuple):
    compiled: Future[jax.stages.Compiled]
    result: PyTree  # its structure
    result_shapes: Shapes  # on one device
    consumed: slice  # of the arguments' leaves
    recycled: tuple[int, ...]  # of the result's leaves


Place: TypeAlias = tuple[ShapeDtypeStruct, int]  # the n-th scratch array of a shape, for all stages
Call: TypeAlias = tuple[jax.stages.Compiled, Executable, list[Place]]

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
    _calls: dict[Stage, Call] = dataclasses.field(default_factory=dict)
    _scratch: dict[Place, Array] = dataclasses.field(default_factory=dict)
    _spent_results: dict[Stage, list[Array]] = dataclasses.field(default_factory=dict)

    def __call__(self, stage: Stage, *arguments: PyTree) -> PyTree:
        """For the stages of a round, whose arguments have the same shapes in every call."""
        return self.bind(stage, *arguments)()

    def bind(self, stage: Stage, *arguments: PyTree) -> Callable[[], PyTree]:
        """Compiles a stage of a round if need be, and gives the call, for any thread to make."""
        if stage not in self._calls:
            self._calls[stage] = self._first_call(stage, arguments)
        return functools.partial(self._call, stage, arguments)

    def _call(self, stage: Stage, arguments: tuple[PyTree, ...]) -> PyTree:
        call, executable, places = self._calls[stage]
        leaves = jax.tree.leaves(arguments)
        consumed = leaves[executable.consumed]
        del leaves[executable.consumed]
        scratch = [self._scratch[place] for place in places]
        results, scratch = call(scratch, self._spent_results[stage], consumed, leaves)
        self._scratch.update(zip(places, scratch, strict=True))
        self._spent_results[stage] = [results[i] for i in executable.recycled]
        return executable.result.unflatten(results)

    def prepare(self, stage: Stage, *arguments: PyTree) -> PyTree:
        """Starts to compile a stage of a round, and gives only the shapes of its results.

        Those are enough to prepare the next stage, so that all of them compile side by side.
        """
        if stage not in self._executables:
            with self._timing():
                usage = self.usages.get(stage, Usage())
                self._executables[stage] = self._compile(stage, arguments, usage)
        executable = self._executables[stage]
        return executable.result.unflatten(map(self.devices.like, executable.result_shapes))

    def once(self, stage: Stage, *arguments: PyTree) -> PyTree:
        """For set-up, where a process that has failed must not leave the others waiting."""
        executable = self._compile(stage, arguments, Usage(), in_background=False)
        call = executable.compiled.result()
        self.devices.concatenate(np.zeros(0))
        results, _ = call([], [], [], jax.tree.leaves(arguments))
        return executable.result.unflatten(results)

    def digest(self, stage: Stage, *arguments: PyTree) -> str:
        """Of what a stage computes."""
        return jax_compat.code_digest(self._lower(stage, arguments, Usage())[0])[0]

    def _first_call(self, stage: Stage, arguments: tuple[PyTree, ...]) -> Call:
        self.prepare(stage, *arguments)
        executable, scratch = self._executables[stage], self.usages.get(stage, Usage()).scratch
        with self._timing():
            recycled = tuple(executable.result_shapes[i] for i in executable.recycled)
            self._spent_results[stage] = self._allocate(recycled)
            places = [(x, scratch[:i].count(x)) for i, x in enumerate(scratch)]
            new = [place for place in places if place not in self._scratch]
            self._scratch.update(zip(new, self._allocate(tuple(x for x, _ in new)), strict=True))
            return executable.compiled.result(), executable, places

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - began

    def _allocate(self, shapes: Shapes) -> list[Array]:
        return self.once(_empty, _Static((self.kernels, shapes)), np.int32(0)) if shapes else []

    def _compile(
        self, stage: Stage, arguments: tuple[PyTree, ...], usage: Usage, in_background: bool = True
    ) -> Executable:
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((x.shape, x.dtype, isinstance(x, np.ndarray | np.generic)) for x in leaves)
        place = self.devices, jax_compat.default_device(), usage
        key: object = (stage, structure, types, place)
        lowered = None
        if usage.runs_user_rules:
            lowered, fresh = self._lower(stage, arguments, usage)
            digest, calls_python = jax_compat.code_digest(lowered)
            key = object() if calls_python else (digest, types, place, lowered.in_tree)
        with _lock:
            executable = _compiled.pop(key, None)
        if executable is None or _has_failed(executable.compiled):
            if lowered is None:
                lowered, fresh = self._lower(stage, arguments, usage)
            executable = fresh._replace(compiled=_start_compiling(lowered, usage, in_background))
        elif lowered is not None:
            executable = fresh._replace(compiled=executable.compiled)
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
        shapes = tuple(devices.shape_on_one(x) for x in spread.eval_shape(*given)[0])
        recycled = tuple(
            i
            for i, x in enumerate(shapes)
            if x.shape[-1:] == (usage.recycles,) and size_in_bytes(x) >= LARGE_BYTES
        )

        def call(
            scratch: list[Array], _: list[Array], own: list[Array], others: list[Array]
        ) -> PyTree:
            return spread(scratch, [], own, others)

        call.__name__ = stage.__name__  # which profiles show
        spent = [devices.like(shapes[i]) for i in recycled]
        jitted = jax.jit(call, donate_argnums=(0, 1, 2), keep_unused=True)
        lowered = jitted.lower(given[0], spent, *given[2:])
        return lowered, Executable(Future(), result[0], shapes, consumed, recycled)


def _start_compiling(
    lowered: jax.stages.Lowered, usage: Usage, in_background: bool
) -> Future[jax.stages.Compiled]:
    options = jax_compat.compiler_options(usage.scatters_much)
    work = functools.partial(jax_compat.compile_lowered, lowered, options)
    # Set-up's stages compile in the caller's thread, as malloc keeps spare memory for each one.
    return in_thread(work) if in_background else _into(Future(), work)


def in_thread(work: Callable[[], Result]) -> Future[Result]:
    """Not by an executor, which refuses work once the main thread has ended."""
    future: Future[Result] = Future()
    threading.Thread(target=_into, args=(future, work)).start()
    return future


def _into(future: Future[Result], work: Callable[[], Result]) -> Future[Result]:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
    return future


def _has_failed(compiled: Future[jax.stages.Compiled]) -> bool:
    return compiled.done() and compiled.exception() is not None


def size_in_bytes(shape: ShapeDtypeStruct) -> int:
    return shape.size * shape.dtype.itemsize


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: tuple[Kernels, Sequence[ShapeDtypeStruct]]


def _empty(static: _Static, anything: Array) -> list[Array]:
    kernels, shapes = static.value
    return kernels.empty(shapes, [anything])
