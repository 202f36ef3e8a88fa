"""Grows the trees of a round with many outputs in several programs at once, on a CPU.

Within one small tree, much of the work is too short to share between cores. Between trees nothing
needs sharing. Each tree is the same as if they had been grown in turn.
"""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.core.grow import GrownTree
from jaxboost.core.objective import PyTree
from jaxboost.core.round import grow_trees
from jaxboost.training.compiling import Runner, in_thread

MIN_TREES_IN_PART = 8  # fewer do not repay starting another program
MAX_PARTS = 4  # each has its own pool of histograms
MAX_ROWS = 2**17  # the gain fades as trees grow: 4% at 200,000 rows on two cores, none at 400,000


def count_parts(n_trees: int, n_rows: int) -> int:
    if n_rows > MAX_ROWS:
        return 1
    return max(1, min(n_trees // MIN_TREES_IN_PART, os.cpu_count() or 1, MAX_PARTS))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TreeCount:
    """Static, since it sets the shapes of `join_trees`."""

    trees: int


@dataclasses.dataclass(frozen=True)
class SideBySide:
    """Takes the arguments of `grow_trees`, and gives its result."""

    runners: list[Runner]  # one for each part, with its working memory
    parts: np.ndarray  # int32[parts, trees in each]; the last tree fills any spare places
    count: TreeCount

    @classmethod
    def of(cls, run: Runner, n_trees: int, n_parts: int) -> Self:
        others = [Runner(run.devices, run.kernels, run.usages) for _ in range(n_parts - 1)]
        padded = np.pad(np.arange(n_trees, dtype=np.int32), (0, -n_trees % n_parts), "edge")
        return cls([run, *others], padded.reshape(n_parts, -1), TreeCount(n_trees))

    def __call__(self, *arguments: PyTree) -> GrownTree:
        first, *others = (
            runner.bind(grow_trees, *arguments, own)
            for runner, own in zip(self.runners, self.parts, strict=True)
        )
        # JAX runs one thread's programs in turn, so each part is started from a thread of its own.
        started = [in_thread(functools.partial(_in_x64, part)) for part in others]
        grown = [first(), *(part.result() for part in started)]
        return self.runners[0](join_trees, grown, self.count)

    def prepare(self, *arguments: PyTree) -> GrownTree:
        """As `Runner.prepare`."""
        run = self.runners[0]
        part = run.prepare(grow_trees, *arguments, self.parts[0])
        return run.prepare(join_trees, [part] * len(self.runners), self.count)


def _in_x64(call: Callable[[], GrownTree]) -> GrownTree:
    with jax.enable_x64(True):
        return call()


def join_trees(parts: list[GrownTree], count: TreeCount) -> GrownTree:
    """Without the trees in the spare places."""
    return jax.tree.map(lambda *own: jnp.concatenate(own)[: count.trees], *parts)
