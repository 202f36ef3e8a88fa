"""Runs a fit's rounds: `core.round.boost`, with sampling, `refresh`, parameters and validation."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost.core import round as core
from jaxboost.core.grow import TreeGrower
from jaxboost.core.learner import Grower, spread
from jaxboost.core.method import increments
from jaxboost.core.objective import Objective, PyTree
from jaxboost.core.round import Problem, State
from jaxboost.core.sampling import Sample
from jaxboost.kernels import native
from jaxboost.kernels.layout import SparseColumns, Tree
from jaxboost.methods.design import Design
from jaxboost.objectives import parameters
from jaxboost.training.compiling import Runner, Usage, is_large
from jaxboost.training.history import Record
from jaxboost.training.initialize import Refresh
from jaxboost.training.subsampling import Sampler, draw_sample
from jaxboost.training.tree_options import working_arrays

PARAMETER_STEPS = 5  # after each round
ROW_SCRATCH = 6  # temporary arrays over the rows that a stage may need at once


class Validation(NamedTuple):
    objective: Objective
    features: Array | SparseColumns | Design  # bins [features, rows], or a linear learner's design


class ValidScores(NamedTuple):
    scores: Array
    previous_scores: Array | None
    losses: Array


class Carried(NamedTuple):
    """All that changes from round to round, which is what a checkpoint saves."""

    state: State
    valid: ValidScores | None
    params: PyTree  # the loss's, or None
    step_sizes: PyTree


@dataclasses.dataclass
class Rounds:
    problem: Problem
    grower: Grower
    sampler: Sampler
    samples: bool  # whether rounds differ in their rows
    refresh: Refresh | None
    validation: Validation | None
    carried: Carried
    run: Runner
    _sample: Sample | None = None

    def next(self, rate: float) -> Record:
        """Starts the next round. Its record is ready when the devices are done."""
        run, problem, (state, valid, params, step_sizes) = self.run, self.problem, self.carried
        rate_array = np.float64(rate)
        logged = problem.objective
        if params is not None:
            logged = dataclasses.replace(logged, params=params)
            problem = problem._replace(objective=logged)
        if self.refresh is not None:
            args, losses = run(refresh_args, problem, self.refresh, state)
            problem = problem._replace(objective=dataclasses.replace(logged, args=args))
            state = state._replace(losses=losses)
        if self.samples or self._sample is None:
            self._sample = run(
                draw_sample, self.sampler, logged.weight, logged.unit_weight, state.index
            )

        state, trees, log = core.boost(problem, self.grower, state, self._sample, rate_array, run)

        if params is not None:
            params, step_sizes, losses = run(
                learn_params, problem.objective, state.scores, step_sizes
            )
            state, logged = (
                state._replace(losses=losses),
                dataclasses.replace(logged, params=params),
            )
        if params is not None or self.refresh is not None:
            log = log._replace(train_loss=run(mean_loss, logged, state.scores)[0])
        tree, gain = (None, None) if trees is None else (trees.tree, trees.gain)
        valid_loss = None
        if self.validation is not None:
            arguments = tree, log.values, rate_array, log.rho, log.momentum
            valid, valid_loss = run(validate, self.validation, valid, params, *arguments)
        self.carried = Carried(state, valid, params, step_sizes)
        return Record(tree, gain, log, params, valid_loss)

    def plan_memory(self, runs_user_rules: bool) -> None:
        """Tells the runner how to call each stage."""
        config, one = self.problem.config, self.run.devices.shape_on_one
        scores = one(self.carried.state.scores)
        outputs, length = scores.shape
        is_native = self.run.kernels.backend is native

        def scratch(shapes: list[ShapeDtypeStruct]) -> tuple[ShapeDtypeStruct, ...]:
            return tuple(filter(is_large, shapes)) if is_native else ()

        for_rows = for_growth = scratch([scores] * ROW_SCRATCH)
        if isinstance(self.grower, TreeGrower):
            width = outputs if config.vector_leaves else 1
            curvatures = width * (width + 1) // 2 if config.hessian == "full" else width
            per_tree = [ShapeDtypeStruct((width, length), scores.dtype)] * (
                3 if width == outputs else 5
            )
            for_growth = scratch(working_arrays(self.grower, 1 + width + curvatures) + per_tree)
        scatters = not is_native and scores.size > 100_000
        user = Usage(runs_user_rules=runs_user_rules, scatters_much=scatters)
        self.run.usages = {
            draw_sample: Usage(recycles=length if self.samples else None),
            core.differentiate: user._replace(recycles=length, scratch=for_rows),
            core.grow_trees: user._replace(recycles=length, scratch=for_growth),
            core.grow_in_turn: user._replace(recycles=length, scratch=for_rows + for_growth),
            core.update: user._replace(consumes=1, scratch=for_rows),
            refresh_args: user,
            validate: Usage(consumes=1),
        }

    def method_digest(self) -> str:
        """Of what the method's rules compute."""
        objective, state = self.problem.objective, self.carried.state
        sample = Sample(objective.weight, objective.weight, objective.unit_weight)
        return self.run.digest(
            _whole_round, self.problem, self.grower, state, sample, np.float64(0)
        )


def _whole_round(
    problem: Problem, grower: Grower, state: State, sample: Sample, rate: Array
) -> PyTree:
    sample = sample._replace(rows=sample.rows > 0)
    return core.boost(problem, grower, state, sample, rate, lambda stage, *given: stage(*given))


def refresh_args(problem: Problem, refresh: Refresh, state: State) -> tuple[PyTree, Array]:
    """The loss's args for this round, and the losses under them."""
    objective, scores = problem.objective, state.scores
    if state.previous_scores is not None:
        scores = core.look_ahead(
            scores, state.previous_scores, core.momentum(problem.config, state)
        )
    new = refresh(objective.y, scores, objective.weight)
    old = {key: objective.args[key] for key in new}
    args = objective.args | jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), new, old)
    return args, dataclasses.replace(objective, args=args).losses(state.scores)


def learn_params(
    objective: Objective, scores: Array, step_sizes: PyTree
) -> parameters.LearntParams:
    return parameters.learn(objective, scores, step_sizes, jnp.int32(PARAMETER_STEPS))


def mean_loss(objective: Objective, scores: Array) -> tuple[Array, Array]:
    """The mean loss, and each unit's."""
    losses = objective.losses(scores)
    return objective.mean(losses), losses


def validate(
    validation: Validation,
    old: ValidScores,
    params: PyTree,
    trees: Tree | None,
    values: Array,
    rate: Array,
    rho: Array,
    momentum: Array,
) -> tuple[ValidScores, Array]:
    """Adds a round's learners to the validation rows' scores, and gives their mean loss."""
    objective, features = validation
    steps, scores = increments(values, rate, rho), old.scores
    if old.previous_scores is not None:
        scores = core.look_ahead(scores, old.previous_scores, momentum)
    if isinstance(features, Design):
        scores += features.spread(steps, scores.dtype)
    else:
        leaf = jax.lax.map(
            functools.partial(objective.kernels.find_leaves, by_column=features), trees
        )
        scores += spread(steps.astype(scores.dtype), leaf)
    loss, losses = mean_loss(dataclasses.replace(objective, params=params), scores)
    return ValidScores(scores, None if old.previous_scores is None else old.scores, losses), loss
