"""Runs a fit's rounds: `core.round.boost`, with sampling, `refresh`, parameters and validation."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost.core import round as core
from jaxboost.core.grow import TreeGrower
from jaxboost.core.learner import Grower
from jaxboost.core.method import increments
from jaxboost.core.objective import Objective, PyTree
from jaxboost.core.round import Problem, State
from jaxboost.core.sampling import Sample
from jaxboost.kernels import native
from jaxboost.methods.sequential import grow_in_turn
from jaxboost.objectives import parameters
from jaxboost.training.compiling import Runner, Shapes, Stage, Usage, size_in_bytes
from jaxboost.training.history import Record, Trees
from jaxboost.training.initialize import Refresh
from jaxboost.training.learners import Features
from jaxboost.training.reweighting import Reweighter, add_to_train, add_to_valid
from jaxboost.training.subsampling import Sampler, draw_sample
from jaxboost.training.tree_options import working_arrays

PARAMETER_STEPS = 5  # after each round
ROW_SCRATCH = 4  # temporary arrays over the rows that a stage may need at once
# Scratch is given only where needed. JAX 0.10 puts other arrays in any that is spare, and does not
# vectorise the scoring of cuts into one of those.
MIN_ROW_SCRATCH_BYTES = 2**23
MIN_GROWTH_SCRATCH_BYTES = 2**25  # most of the pool of histograms is never touched


class Validation(NamedTuple):
    objective: Objective
    features: Features


class ValidScores(NamedTuple):
    scores: Array
    previous_scores: Array | None
    losses: Array


class Carried(NamedTuple):
    """All that changes from round to round, which is what a checkpoint saves."""

    state: State
    valid: dict[str, ValidScores]  # by validation set
    params: PyTree  # the loss's, or None
    optimizer_state: PyTree


@dataclasses.dataclass
class Rounds:
    problem: Problem
    grower: Grower
    sample: Sample | Sampler  # the same for all rounds, or what draws each one's
    refresh: Refresh | None
    reweighter: Reweighter | None
    optimizer: parameters.Optimizer
    validation: dict[str, Validation]
    carried: Carried
    run: Runner
    put_rate: Callable[[float], Array]  # on the devices
    _prepared: bool = False

    def next(self, rate: float) -> tuple[Record, np.ndarray | None]:
        """Starts the next round, whose record is ready when the devices are done.

        With it come the factors of a `reweight` rule.
        """
        run, problem, (state, valid, params, optimizer_state) = self.run, self.problem, self.carried
        rate_array = self.put_rate(rate)
        logged = problem.objective
        if params is not None:
            logged = dataclasses.replace(logged, params=params)
            problem = problem._replace(objective=logged)
        if self.reweighter and (scores := self.reweighter.drop(state.scores, rate)) is not None:
            state = state._replace(scores=scores, losses=run(mean_loss, logged, scores)[1])
        if self.refresh is not None:
            args, losses = run(refresh_args, problem, self.refresh, state)
            problem = problem._replace(objective=dataclasses.replace(logged, args=args))
            state = state._replace(losses=losses)
        sample = self.sample
        if isinstance(sample, Sampler):
            sample = run(draw_sample, sample, logged.weight, logged.unit_weight, state.n_rounds)

        arguments = problem, self.grower, state, sample, rate_array
        # On a mesh, how a stage's results are sharded is known only once it has been compiled.
        if not self._prepared and run.devices.axis is None:
            core.boost(*arguments, self._prepare)
            self._prepared = True
        state, grown, log = core.boost(*arguments, run)
        trees = None if grown is None else Trees(grown.tree, grown.gain, grown.terms)

        factors, valid_losses = None, {}
        step = trees, log.values, rate_array, log.rho, log.momentum
        if self.reweighter:
            if self.validation:
                valid, _ = run(validate, self.validation, valid, params, *step)
            factors, scores, valid_scores = self.reweighter.reweight(
                trees, log, rate, state.scores, {name: own.scores for name, own in valid.items()}
            )
            train_loss, losses = run(mean_loss, logged, scores)
            state = state._replace(scores=scores, losses=losses)
            log = log._replace(train_loss=train_loss)
            valid = {name: own._replace(scores=valid_scores[name]) for name, own in valid.items()}
        if params is not None:
            params, optimizer_state, losses = run(
                learn_params, problem.objective, state.scores, self.optimizer, optimizer_state
            )
            state, logged = (
                state._replace(losses=losses),
                dataclasses.replace(logged, params=params),
            )
        if params is not None or self.refresh is not None:
            log = log._replace(train_loss=run(mean_loss, logged, state.scores)[0])
        if self.validation and self.reweighter:
            valid, valid_losses = run(evaluate, self.validation, valid, params)
        elif self.validation:
            valid, valid_losses = run(validate, self.validation, valid, params, *step)
        self.carried = Carried(state, valid, params, optimizer_state)
        return Record(trees, log, params, valid_losses), factors

    def plan_memory(
        self, grower: TreeGrower | None, runs_user_rules: bool, keeps_valid_scores: bool
    ) -> None:
        """Tells the runner how to call each stage."""
        config, one = self.problem.config, self.run.devices.shape_on_one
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
            grow_in_turn: user._replace(recycles=length, scratch=for_rows + for_growth),
            core.update: user._replace(consumes=1, scratch=for_rows),
            refresh_args: user,
            add_to_train: Usage(consumes=1),
            **dict.fromkeys((validate, add_to_valid), for_valid),
        }

    def _prepare(self, stage: Stage, *arguments: PyTree) -> PyTree:
        """Growth is slow to trace, so that is done in each fit only if a user's rule runs in it."""
        if stage is core.grow_trees:
            grower, criteria, *_ = arguments
            if isinstance(grower, TreeGrower) and criteria.score is None:
                self.run.usages[stage] = self.run.usages[stage]._replace(runs_user_rules=False)
        return self.run.prepare(stage, *arguments)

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
    objective: Objective, scores: Array, optimizer: parameters.Optimizer, state: PyTree
) -> parameters.LearntParams:
    return parameters.learn(objective, scores, optimizer, state, jnp.int32(PARAMETER_STEPS))


def mean_loss(objective: Objective, scores: Array) -> tuple[Array, Array]:
    """The mean loss, and each unit's."""
    losses = objective.losses(scores)
    return objective.mean(losses), losses


def validate(
    validation: dict[str, Validation],
    valid: dict[str, ValidScores],
    params: PyTree,
    trees: Trees | None,
    values: Array,
    rate: Array,
    rho: Array,
    momentum: Array,
) -> tuple[dict[str, ValidScores], dict[str, Array]]:
    """Adds a round's learners to each validation set's scores, and gives their mean losses."""
    steps, moved = increments(values, rate, rho), {}
    for name, (objective, features) in validation.items():
        old = valid[name]
        scores = old.scores
        if old.previous_scores is not None:
            scores = core.look_ahead(scores, old.previous_scores, momentum)
        scores += features.scores(objective.kernels, trees, steps, scores.dtype)
        previous_scores = None if old.previous_scores is None else old.scores
        moved[name] = ValidScores(scores, previous_scores, old.losses)
    return evaluate(validation, moved, params)


def evaluate(
    validation: dict[str, Validation], valid: dict[str, ValidScores], params: PyTree
) -> tuple[dict[str, ValidScores], dict[str, Array]]:
    """Brings each validation set's losses up to date, and gives their means."""
    updated, means = {}, {}
    for name, own in valid.items():
        objective = dataclasses.replace(validation[name].objective, params=params)
        means[name], losses = mean_loss(objective, own.scores)
        updated[name] = own._replace(losses=losses)
    return updated, means
