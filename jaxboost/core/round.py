"""One round of boosting: g and h, the tree, its leaves −G/(H+λ), the step ρ, and the update."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import GrownTree
from jaxboost.core.learner import Grower, Learner
from jaxboost.core.method import Basis, Method, Proposal, Round, increments, search_step
from jaxboost.core.objective import Objective, PyTree
from jaxboost.core.sampling import Sample, round_key


def boost(
    problem: Problem, grower: Grower, state: State, sample: Sample, rate: Array, run: Callable
) -> tuple[State, GrownTree, RoundLog]:
    """F ← F + rate · ρ · trees, in three stages.

    `run(stage, *arguments)` calls a stage. `fit` compiles each one apart, so that an edited loss
    does not compile growth again, and `replay` just calls them.
    """
    gradients, criteria, own_sample = run(differentiate, problem, state, sample, rate)
    sample = own_sample or sample  # a method such as GOSS draws its own
    if grow_in_turn := problem.config.grow_in_turn:  # it also fits each tree's leaves
        trees, values = run(grow_in_turn, problem, grower, state, sample, rate)
    else:
        trees, values = run(grow_trees, grower, criteria, sample.rows, state.n_rounds), None
    state, log = run(update, problem, state, sample, rate, gradients, trees, values)
    return state, trees, log


def differentiate(
    problem: Problem, state: State, sample: Sample, rate: Array
) -> tuple[tuple[Array, Array | None], Criterion, Sample | None]:
    """Stage 1: each row's g and h, and from them what each of the round's trees is grown to fit."""
    config, round, own_sample = problem.config, begin_round(problem, state, sample, rate), None
    if config.method.sample:
        m = config.method.sample(round)
        own_sample = Sample(m > 0, m * sample.weight, sample.unit_weight)
        g, h = (jnp.where(m > 0, m * x, 0) for x in (round.g, round.h))
        round = begin_round(problem, state, own_sample, rate, (g, h))
    if config.joint_splits:
        criteria = config.method.split(prepared(config, round)).by_output()
    else:
        criteria = for_each_tree(config, round, lambda _, own: config.method.split(own))
    return (round.g, round.h if config.uses_h else None), criteria, own_sample


def grow_trees(
    grower: Grower, criteria: Criterion, sampled: Array, index: Array, only: Array | None = None
) -> GrownTree:
    """Stage 2: the trees, or `only` some, and each row's leaf in each. It never sees the loss."""

    def grow(k: Array) -> GrownTree:
        return grower.grow(jax.tree.map(lambda x: x[k], criteria), sampled, index, k)

    return lax.map(grow, jnp.arange(len(criteria.g), dtype=jnp.int32) if only is None else only)


def update(
    problem: Problem,
    state: State,
    sample: Sample,
    rate: Array,
    gradients: tuple[Array, Array | None],
    trees: GrownTree,
    values: Array | None,
) -> tuple[State, RoundLog]:
    """Stage 3: the leaves' values, such as −G/(H+λ), then the step ρ, then the new scores."""
    config, round = problem.config, begin_round(problem, state, sample, rate, gradients)
    basis = problem.learner.basis(round, trees)
    if config.leaves_and_step:
        step = config.leaves_and_step(round, basis)
    else:
        values = fit_leaves(problem, round, basis) if values is None else values
        values = values.reshape(len(round.g), -1)
        rho = search_step(round, basis.spread(values)) if config.line_search else jnp.ones(())
        step = config.method.step(Proposal(round, basis, values, rho))

    scores = round.scores + basis.spread(increments(step.values, rate, step.rho), round.g.dtype)
    previous = None if state.previous_scores is None else state.scores
    loss = problem.objective.mean(step.losses)
    log = RoundLog(
        step.values, basis.weight, step.rho, momentum(config, state), loss, step.diagnostics
    )
    return State(state.n_rounds + 1, scores, previous, step.losses, step.state), log


def fit_leaves(problem: Problem, round: Round, basis: Basis) -> Array:
    config, fit = problem.config, problem.learner.fit
    if config.joint_leaves:
        return fit(config.method, prepared(config, round), basis)
    return for_each_tree(config, round, lambda k, own: fit(config.method, own, basis.of_tree(k)))


def begin_round(
    problem: Problem,
    state: State,
    sample: Sample,
    rate: Array,
    gradients: tuple[Array, Array | None] | None = None,
) -> Round:
    """What a method's rules see. It takes g and h by autodiff, unless stage 1 already has."""
    config, objective = problem.config, problem.objective.on(sample)
    scores, losses = state.scores, state.losses
    if state.previous_scores is not None:
        scores = look_ahead(scores, state.previous_scores, momentum(config, state))
        losses = objective.losses(scores)
    key = round_key(problem.seed, state.n_rounds)
    g, h = gradients or objective.derivatives(scores, config.hessian, key)
    return Round(
        g=g,
        h=jnp.zeros_like(g) if h is None else h,
        w=jnp.broadcast_to(objective.weight, g.shape),
        lambda_w=problem.lambda_w,
        lambda_h=problem.lambda_h,
        learning_rate=rate,
        index=state.n_rounds,
        state=state.method,
        key=key,
        scores=scores,
        sampled=sample.rows,
        outputs=jnp.arange(len(g), dtype=jnp.int32),
        objective=objective,
        losses=losses,
        settings=problem.settings,
        row_index=problem.row_index,
    )


def for_each_tree(config: Config, round: Round, rule: Callable[[Array, Round], PyTree]) -> PyTree:
    """Stacks rule(k, tree k's view of the round) over the round's trees."""
    round = prepared(config, round)
    if config.vector_leaves:
        return jax.tree.map(lambda x: x[None], rule(round.outputs[0], round))
    return lax.map(lambda k: rule(k, round.for_output(k)), round.outputs)


def prepared(config: Config, round: Round) -> Round:
    return config.method.prepare(round) if config.method.prepare else round


def momentum(config: Config, state: State) -> Array:
    rule = config.method.momentum
    return jnp.asarray(rule(state.method) if rule else 0, float)


def look_ahead(scores: Array, previous_scores: Array, momentum: Array) -> Array:
    return scores + momentum.astype(scores.dtype) * (scores - previous_scores)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """The choices that change the compiled code."""

    method: Method  # without its state
    line_search: bool
    hessian: str  # see `Objective.derivatives`
    uses_h: bool  # if not, h is never computed
    vector_leaves: bool  # one tree for all the outputs, and not one for each
    grow_in_turn: Callable | None  # replaces stage 2: updates F after each output's tree
    joint_splits: bool  # whether one call of the split rule serves the trees of all the outputs
    joint_leaves: bool  # see `learner.joint_leaves`
    leaves_and_step: Callable | None = None  # stands for both rules, to share their work


class Problem(NamedTuple):
    """What stays the same from round to round."""

    config: Config
    objective: Objective
    learner: Learner
    lambda_w: Array  # [outputs]
    lambda_h: Array
    seed: Array
    settings: Mapping[str, Array]  # the method's
    row_index: Array | None  # see `Round`


class State(NamedTuple):
    """What one round hands to the next."""

    n_rounds: Array  # completed, and so the index of the next
    scores: Array  # F, as [outputs, rows]
    previous_scores: Array | None  # F a round earlier, if the method has momentum
    losses: Array  # [units], at F
    method: PyTree  # the method's own state


class RoundLog(NamedTuple):
    """What the model keeps of a round, besides its trees' splits."""

    values: Array  # [outputs, leaves], before shrinkage and ρ
    weight: Array | None  # [trees, leaves]: W
    rho: Array
    momentum: Array
    train_loss: Array
    diagnostics: Mapping[str, Array]
