"""Runs a fit's rounds, one stage at a time or in bursts, and plans their memory."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost import jax_compat
from jaxboost.core import round as core
from jaxboost.core.grow import TreeGrower
from jaxboost.core.learner import Grower
from jaxboost.core.objective import PyTree
from jaxboost.core.round import Problem, State
from jaxboost.core.sampling import Sample
from jaxboost.kernels import native
from jaxboost.methods.sequential import grow_in_turn
from jaxboost.training.bursts import MAX_BURST, run_burst
from jaxboost.training.compiling import Runner, Shapes, Stage, Usage, size_in_bytes
from jaxboost.training.history import Record
from jaxboost.training.reweighting import Reweighter, add_to_train, add_to_valid
from jaxboost.training.side_by_side import SideBySide, count_parts, join_trees
from jaxboost.training.subsampling import Sampler, draw_sample
from jaxboost.training.tree_options import working_arrays
from jaxboost.training.whole_round import (
    Carried,
    Plan,
    call_stage,
    refresh_args,
    validate,
    whole_round,
)

ROW_SCRATCH = 4  # temporary arrays over the rows that a stage may need at once
# Scratch is given only where needed. JAX 0.10 puts other arrays in any that is spare, and does not
# vectorise the scoring of cuts into one of those.
MIN_ROW_SCRATCH_BYTES = 2**23
MIN_GROWTH_SCRATCH_BYTES = 2**25  # most of the pool of histograms is never touched


@dataclasses.dataclass
class Rounds:
    plan: Plan
    reweighter: Reweighter | None
    carried: Carried
    run: Runner
    put_rate: Callable[[float], Array]  # on the devices
    _prepared: bool = False
    _stand_ins: dict[Stage, SideBySide] = dataclasses.field(default_factory=dict)

    def next(self, rate: float) -> tuple[Record, np.ndarray | None]:
        """Starts the next round, whose record is ready when the devices are done.

        With it come the factors of a `reweight` rule.
        """
        rate_array = self.put_rate(rate)
        # On a mesh, how a stage's results are sharded is known only once it has been compiled.
        if not self._prepared and self.run.devices.axis is None:
            self._prepare_stages(rate_array)
        self.carried, record, factors = whole_round(
            self.plan, self.carried, rate_array, self._call, self.reweighter, rate
        )
        return record, factors

    @property
    def runs_bursts(self) -> bool:
        return jax_compat.on_accelerator() and self.run.devices.axis is None and not self.reweighter

    def burst(self, rates: Sequence[float]) -> list[Record]:
        """Runs rounds at the first of these rates, and gives their records on the host."""
        padded = np.zeros(MAX_BURST)
        padded[: len(rates)] = rates
        self.carried, records = self.run(
            run_burst, self.plan, self.carried, padded, np.int32(len(rates))
        )
        return self.run.devices.get_shared(records).first(len(rates))

    def plan_memory(
        self, grower: TreeGrower | None, runs_user_rules: bool, keeps_valid_scores: bool
    ) -> None:
        """Tells the runner how to call each stage."""
        config, one = self.plan.problem.config, self.run.devices.shape_on_one
        scores = one(self.carried.state.scores)
        outputs, length = scores.shape
        is_native = self.run.kernels.backend is native

        def scratch(shapes: list[ShapeDtypeStruct], least_bytes: int) -> Shapes:
            is_large = sum(map(size_in_bytes, shapes)) >= least_bytes
            return tuple(shapes) if is_native and is_large else ()

        for_rows = for_growth = scratch([scores] * ROW_SCRATCH, MIN_ROW_SCRATCH_BYTES)
        if grower is not None:
            width = outputs if config.vector_leaves else 1
            curvatures = width * (width + 1) // 2 if config.hessian == "full" else width
            per_tree = [ShapeDtypeStruct((width, length), scores.dtype)] * (
                3 if width == outputs else 5
            )
            for_cuts = working_arrays(grower, 1 + width + curvatures)
            for_growth = scratch(for_cuts, MIN_GROWTH_SCRATCH_BYTES)
            for_growth += scratch(per_tree, MIN_ROW_SCRATCH_BYTES)
        scatters = not is_native and scores.size > 100_000
        user = Usage(runs_user_rules=runs_user_rules, scatters_much=scatters)
        for_valid = Usage(consumes=None if keeps_valid_scores else 1)
        self.run.usages = {
            draw_sample: Usage(recycles=length),
            core.differentiate: user._replace(recycles=length, scratch=for_rows),
            core.grow_trees: user._replace(recycles=length, scratch=for_growth),
            join_trees: Usage(recycles=length),
            grow_in_turn: user._replace(recycles=length, scratch=for_rows + for_growth),
            core.update: user._replace(consumes=1, scratch=for_rows),
            refresh_args: user,
            run_burst: user,
            add_to_train: Usage(consumes=1),
            **dict.fromkeys((validate, add_to_valid), for_valid),
        }
        # Every part would trace a user's rules again, and a mesh's devices must keep in step.
        may_share = is_native and not runs_user_rules and self.run.devices.axis is None
        n_parts = count_parts(1 if config.vector_leaves or config.grow_in_turn else outputs, length)
        if may_share and grower is not None and n_parts > 1:
            self._stand_ins[core.grow_trees] = SideBySide.of(self.run, outputs, n_parts)

    def _call(self, stage: Stage, *arguments: PyTree) -> PyTree:
        if stage in self._stand_ins:
            return self._stand_ins[stage](*arguments)
        return self.run(stage, *arguments)

    def _prepare_stages(self, rate: Array) -> None:
        """Sets the core's stages compiling side by side."""
        (problem, grower, sample, *_), state = self.plan, self.carried.state
        if isinstance(sample, Sampler):
            weights = problem.objective.weight, problem.objective.unit_weight
            sample = self.run.prepare(draw_sample, sample, *weights, state.n_rounds)
        core.boost(problem, grower, state, sample, rate, self._prepare)
        self._prepared = True

    def _prepare(self, stage: Stage, *arguments: PyTree) -> PyTree:
        """Growth is slow to trace, so that is done in each fit only if a user's rule runs in it."""
        if stage is core.grow_trees:
            grower, criteria, *_ = arguments
            if isinstance(grower, TreeGrower) and criteria.score is None:
                self.run.usages[stage] = self.run.usages[stage]._replace(runs_user_rules=False)
        if stage in self._stand_ins:
            return self._stand_ins[stage].prepare(*arguments)
        return self.run.prepare(stage, *arguments)

    def method_digest(self) -> str:
        """Of what the method's rules compute."""
        objective, state = self.plan.problem.objective, self.carried.state
        sample = Sample(objective.weight, objective.weight, objective.unit_weight)
        return self.run.digest(
            _core_round, self.plan.problem, self.plan.grower, state, sample, np.float64(0)
        )


def _core_round(
    problem: Problem, grower: Grower, state: State, sample: Sample, rate: Array
) -> PyTree:
    sample = sample._replace(rows=sample.rows > 0)
    return core.boost(problem, grower, state, sample, rate, call_stage)
