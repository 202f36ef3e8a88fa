"""Counts what one round with the CUDA kernels asks of an H100 and of its host. It needs no GPU.

python -m benchmarks.launches [WORKLOAD ...] [--loops]

A short fit on the emulated GPU shows which stages a round calls, and how many trips its loops make.
XLA's GPU compiler then builds those stages for an H100, and lists the steps that would run them.
docs/gpu.md says what the columns mean.
"""

import argparse
import contextlib
import dataclasses
import functools
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self
from unittest import mock

import jax
from jax import ShapeDtypeStruct as Shape
from jax import lax
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

from benchmarks.boosters import jaxboost
from benchmarks.workloads import TEST_ROWS, Workload
from jaxboost import jax_compat
from jaxboost.core.objective import PyTree
from jaxboost.kernels import backends
from jaxboost.training.compiling import Runner, Stage, Usage
from tests.kernels.emulator import Emulator

WORKLOADS = {
    "logistic": Workload("logistic", 20_000, 28, rounds=2),
    "depth-10": Workload("logistic", 100_000, 28, depth=10, rounds=2),
    "pinball": Workload("pinball", 20_000, 28, rounds=2),
    "classes": Workload("softmax", 5_000, 50, rounds=2),
    "wide": Workload("logistic", 5_000, 500, rounds=2),
}
COLUMNS = "kernels", "launches", "waits"
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 } driver_version: "13.0.0" runtime_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  memory_bandwidth: 3350000000000 device_memory_size: 85000000000
}
"""


# A step's number and kind, or the heading of a loop's body or of a branch.
LINE = re.compile(r"^( *)(?:(\d+): k(\w+)|.*(body|true_branch|false_branch):)", re.MULTILINE)


class Call(NamedTuple):
    stage: Stage
    arguments: PyTree  # their shapes, on the H100
    consumes: int | None


@dataclasses.dataclass
class Observed:
    """One round on the emulator. A loop goes by the name of the function that holds it."""

    calls: list[Call] = dataclasses.field(default_factory=list)
    entries: Counter[str] = dataclasses.field(default_factory=Counter)
    trips: Counter[str] = dataclasses.field(default_factory=Counter)


@contextlib.contextmanager
def named_loops(note: Callable[[str, bool], None] | None = None) -> Iterator[None]:
    """Names each loop in XLA's program. `note(name, is_trip)` hears of its entries and trips.

    A branch counts as a loop that makes one trip or none.
    """

    def named(function: Callable[..., PyTree], body: int) -> Callable[..., PyTree]:
        def call(*arguments: PyTree, **options: object) -> PyTree:
            caller = sys._getframe(1).f_code
            name = f"{Path(caller.co_filename).stem}.{caller.co_name}"

            def noted_body(*values: PyTree) -> PyTree:
                if note:
                    jax.debug.callback(lambda: note(name, True))
                return arguments[body](*values)

            if note:
                jax.debug.callback(lambda: note(name, False))
            with jax.named_scope(name):
                return function(*arguments[:body], noted_body, *arguments[body + 1 :], **options)

        return call

    bodies = {"while_loop": 1, "fori_loop": 2, "cond": 1}  # their places among the arguments
    with mock.patch.multiple(lax, **{x: named(getattr(lax, x), i) for x, i in bodies.items()}):
        yield


def as_on(gpu: jax.Device) -> contextlib.AbstractContextManager[object]:
    """Makes a fit take the form that it has on a GPU."""
    return mock.patch.object(jax_compat, "default_device", lambda: gpu)


def jit_anew(stage: Stage, consumes: int | None = None) -> jax.stages.Wrapped:
    """JAX would reuse an earlier trace of the stage itself."""
    return jax.jit(lambda *arguments: stage(*arguments), donate_argnums=consumes)


def observe(work: Workload, emulator: Emulator, gpu: jax.Device) -> Observed:
    """The last round of a fit."""
    rounds, on_gpu, jitted = [Observed()], SingleDeviceSharding(gpu), functools.cache(jit_anew)

    def note(loop: str, is_trip: bool) -> None:
        (rounds[-1].trips if is_trip else rounds[-1].entries)[loop] += 1

    def run(runner: Runner, stage: Stage, *arguments: PyTree) -> PyTree:
        shapes = jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=on_gpu), arguments)
        rounds[-1].calls.append(Call(stage, shapes, runner.usages.get(stage, Usage()).consumes))
        with named_loops(note):
            return jitted(stage)(*arguments)

    def end_round(_: object) -> None:
        jax.effects_barrier()
        rounds.append(Observed())

    X, y = (part[:-TEST_ROWS] for part in work.data())
    with (
        mock.patch.object(Runner, "__call__", run),
        as_on(gpu),
        mock.patch.object(backends, "choose", lambda backend: emulator.kernels),
    ):
        jaxboost(work, X, y, dtype="float32", callbacks=[end_round])
    return rounds[-2]


class Program(NamedTuple):
    """The texts in which XLA describes a compiled stage."""

    steps: str  # a line for each of XLA's "thunks", indented under its loop or CUDA graph
    instructions: str  # which of `hlo`'s each step runs
    hlo: str

    @classmethod
    def of(cls, call: Call) -> Self:
        with tempfile.TemporaryDirectory() as folder, jax.enable_x64(True), named_loops():
            lowered = jit_anew(call.stage, call.consumes).lower(*call.arguments)
            hlo = lowered.compile(jax_compat.GPU_OPTIONS | {"xla_dump_to": folder}).as_text()
            # If XLA makes CUDA graphs, it writes the steps again, under a longer name.
            steps = max(Path(folder).glob("*.thunk_sequence*.txt"), key=lambda x: len(x.name))
            (instructions,) = Path(folder).glob("*.thunk_metadata.txt")
            return cls(steps.read_text(), instructions.read_text(), hlo)

    def loop(self, step: int) -> tuple[str, int | None]:
        """A loop's name, and its trips if XLA knows them."""
        name = re.search(rf'annotation: "(.+)"\s+thunk_id: {step}\n', self.instructions)[1]
        line = re.search(rf"%{re.escape(name)} = .*", self.hlo)[0]
        named = re.search(r'op_name="[^"]*?(\w+\.\w+)\)*/(while|cond)"', line)
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
        return named[1] if named else "a scan", int(known[1]) if known else None


class Scope(NamedTuple):
    """A loop, a branch or a CUDA graph, around the steps that are being read."""

    indent: int
    name: str  # of the innermost loop or branch
    in_graph: bool
    runs: float  # of each of those steps
    parts: dict[str, float]  # the runs under each heading that may follow


def count(call: Call, observed: Observed) -> dict[str, Counter[str]]:
    """The kernels, launches and waits of a stage's call, by the innermost loop."""
    program, counts = Program.of(call), defaultdict(Counter)
    scopes = [Scope(-1, call.stage.__name__, False, 1, {})]
    for spaces, step, kind, heading in LINE.findall(program.steps):
        while scopes[-1].indent >= len(spaces):
            scopes.pop()
        _, name, in_graph, runs, parts = scopes[-1]
        if heading:
            scopes[-1] = scopes[-1]._replace(runs=parts[heading])
        elif kind == "CommandBuffer":
            counts[name]["launches"] += runs
            scopes.append(Scope(len(spaces), name, True, runs, {}))
        elif kind in ("While", "Conditional"):
            name, known = program.loop(int(step))
            trips = observed.trips[name] / (observed.entries[name] or 1) if known is None else known
            tests = 1 if kind == "Conditional" else trips + 1 if known is None else 0
            counts[name]["waits"] += 0 if in_graph else runs * tests
            taken = runs * trips
            parts = {"body": taken, "true_branch": taken, "false_branch": runs - taken}
            scopes.append(Scope(len(spaces), name, in_graph, runs * tests, parts))
        else:
            counts[name].update(kernels=runs, launches=0 if in_graph else runs)
    return counts


def print_row(name: str, counts: Counter[str]) -> None:
    print(f"| {name} | " + " | ".join(f"{counts[x]:,.0f}" for x in COLUMNS) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--loops", action="store_true", help="give each stage and loop a row")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()  # which loads the CUDA plugin
    (gpu,) = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices

    print(f"JAX {jax.__version__}\n\n| a round of | {' | '.join(COLUMNS)} |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        emulator = Emulator(Path(folder))
        for workload in arguments.workloads:
            observed, by_loop = observe(WORKLOADS[workload], emulator, gpu), defaultdict(Counter)
            for call in observed.calls:
                with as_on(gpu):
                    of_call = count(call, observed)
                for name, counts in of_call.items():
                    by_loop[name].update(counts)
            print_row(workload, sum(by_loop.values(), Counter()))
            for name, counts in by_loop.items() if arguments.loops else ():
                print_row(f"… in {name}", counts)


if __name__ == "__main__":
    main()
