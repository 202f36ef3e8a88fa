"""A fit's round: `core.round.boost`, with sampling, `refresh`, parameters and validation."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.core import round as core
from jaxboost.core.learner import Grower
from jaxboost.core.method import increments
from jaxboost.core.objective import Objective, PyTree
from jaxboost.core.round import Problem, State
from jaxboost.core.sampling import Sample
from jaxboost.objectives import parameters
from jaxboost.training.history import Record, Trees
from jaxboost.training.initialize import Refresh
from jaxboost.training.learners import Features
from jaxboost.training.reweighting import Reweighter
from jaxboost.training.subsampling import Sampler, draw_sample

PARAMETER_STEPS = 5  # after each round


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


class Plan(NamedTuple):
    """All that stays the same."""

    problem: Problem
    grower: Grower
    sample: Sample | Sampler  # the same for all rounds, or what draws each one's
    refresh: Refresh | None
    optimizer: parameters.Optimizer
    validation: dict[str, Validation]


def call_stage(stage: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Runs a stage as a part of its caller's program."""
    return stage(*arguments)


def whole_round(
    plan: Plan,
    carried: Carried,
    rate: Array,
    run: Callable[..., PyTree] = call_stage,
    reweighter: Reweighter | None = None,
    host_rate: float = 0.0,
) -> tuple[Carried, Record, np.ndarray | None]:
    """A `reweighter` works on the host. It needs the rate there, and gives the last result."""
    problem, grower, sample, refresh, optimizer, validation = plan
    state, valid, params, optimizer_state = carried
    logged = problem.objective
    if params is not None:
        logged = dataclasses.replace(logged, params=params)
        problem = problem._replace(objective=logged)
    if reweighter and (scores := reweighter.drop(state.scores, host_rate)) is not None:
        state = state._replace(scores=scores, losses=run(mean_loss, logged, scores)[1])
    if refresh is not None:
        args, losses = run(refresh_args, problem, refresh, state)
        problem = problem._replace(objective=dataclasses.replace(logged, args=args))
        state = state._replace(losses=losses)
    if isinstance(sample, Sampler):
        sample = run(draw_sample, sample, logged.weight, logged.unit_weight, state.n_rounds)

    state, grown, log = core.boost(problem, grower, state, sample, rate, run)
    trees = None if grown is None else Trees(grown.tree, grown.gain, grown.terms)

    factors, valid_losses = None, {}
    step = trees, log.values, rate, log.rho, log.momentum
    if reweighter:
        if validation:
            valid, _ = run(validate, validation, valid, params, *step)
        factors, scores, valid_scores = reweighter.reweight(
            trees, log, host_rate, state.scores, {name: own.scores for name, own in valid.items()}
        )
        train_loss, losses = run(mean_loss, logged, scores)
        state = state._replace(scores=scores, losses=losses)
        log = log._replace(train_loss=train_loss)
        valid = {name: own._replace(scores=valid_scores[name]) for name, own in valid.items()}
    if params is not None:
        params, optimizer_state, losses = run(
            learn_params, problem.objective, state.scores, optimizer, optimizer_state
        )
        state, logged = (
            state._replace(losses=losses),
            dataclasses.replace(logged, params=params),
        )
    if params is not None or refresh is not None:
        log = log._replace(train_loss=run(mean_loss, logged, state.scores)[0])
    if validation and reweighter:
        valid, valid_losses = run(evaluate, validation, valid, params)
    elif validation:
        valid, valid_losses = run(validate, validation, valid, params, *step)
    carried = Carried(state, valid, params, optimizer_state)
    return carried, Record(trees, log, params, valid_losses), factors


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
