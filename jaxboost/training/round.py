"""One round of boosting: derivatives → trees → leaves → step. All of it runs under `jit`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.backends import Kernels
from jaxboost.methods import Method, Proposal, Round
from jaxboost.methods.searched import finite, search_step
from jaxboost.objectives import parameters
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.tracing import Program
from jaxboost.sampling import mix
from jaxboost.search import Probe, Ray, first_minimum
from jaxboost.training.learners import Learner
from jaxboost.training.subsampling import Sampling

_PARAMETER_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that change the compiled code."""

    kernels: Kernels
    method: Method  # without its state
    line_search: bool
    full_hessian: bool
    vector_leaves: bool
    sequential: bool
    first_minimum: Callable[[Probe, Ray], Array] = first_minimum


class Problem(NamedTuple):
    """Everything that stays the same from round to round."""

    objective: Objective
    refresh: Program | None
    learner: Learner
    valid: Objective | None
    lambda_w: Any
    lambda_h: Any
    sampling: Sampling


class Scores(NamedTuple):
    now: Any  # [outputs, rows]
    before: Any  # a round earlier, if the method has momentum

    def ahead(self, momentum: Array) -> Array:
        if self.before is None:
            return self.now
        return self.now + momentum.astype(self.now.dtype) * (self.now - self.before)

    def then(self, scores: Array) -> "Scores":
        return Scores(scores, None if self.before is None else self.now)


class State(NamedTuple):
    index: Any
    train: Scores
    valid: Scores | None
    learnt: parameters.Learnt  # the loss's parameters, if any, and the units' losses
    method: Any
    stride: Any = None  # [outputs]: see Round.stride; None keeps it at 0


class Record(NamedTuple):
    """What a round leaves behind."""

    grown: Any  # a Grown or a Line, with a first axis over the round's learners
    momentum: Array
    params: Any
    history: dict[str, Array]


def boost(plan: Plan, problem: Problem, state: State, rate: Array) -> tuple[State, Record]:
    momentum = jnp.asarray(plan.method.momentum(state.method) if plan.method.momentum else 0, float)
    seed = mix(problem.sampling.seed, state.index)
    round = _begin(plan, problem, state, momentum, rate, mix(seed, 0))
    grown, direction = _fit_learners(plan, problem, round, mix(seed, 1))

    rho = jnp.ones(())
    if plan.line_search:
        rho = search_step(dataclasses.replace(round, g=finite(round.g)), direction)
        rho = jnp.where(
            jnp.isfinite(grown.values).all(), rho, jnp.nan
        )  # a broken tree is no reason to stand still
    proposal = Proposal(round, direction, rho)
    step = plan.method.step(proposal)
    train = state.train.then(proposal.scores(step.rho))

    learnt = state.learnt._replace(losses=step.losses)
    if learnt.params is not None:
        learnt = parameters.learn(
            plan.kernels, round.objective, train.now, learnt, _PARAMETER_STEPS
        )
    logged = problem.objective.replace(params=learnt.params)
    history = {
        "train_loss": _mean(
            plan, logged, logged.losses(train.now) if problem.refresh else learnt.losses
        ),
        "rho": step.rho,
        **problem.learner.diagnostics(grown),
        **step.diagnostics,
    }
    valid = state.valid
    if valid is not None and problem.valid is not None:
        change = problem.learner.validate(plan.kernels, grown, direction.dtype)
        valid = valid.then(valid.ahead(momentum) + (rate * step.rho).astype(change.dtype) * change)
        objective = problem.valid.replace(params=learnt.params)
        history["valid_loss"] = _mean(plan, objective, objective.losses(valid.now))
    method = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), step.state, state.method)
    stride = None if state.stride is None else problem.learner.stride(grown)
    new = State(state.index + 1, train, valid, learnt, method, stride)
    return new, Record(grown, momentum, learnt.params, history)


def _begin(
    plan: Plan, problem: Problem, state: State, momentum: Array, rate: Array, seed: Array
) -> Round:
    objective, scores = (
        problem.objective.replace(params=state.learnt.params),
        state.train.ahead(momentum),
    )
    if problem.refresh is not None:
        new = problem.refresh(objective.y, scores, objective.weight)
        args = {
            key: jax.tree.map(
                lambda x, old: jnp.asarray(x, old.dtype), new[key], objective.args[key]
            )
            for key in new
        }
        objective = objective.replace(args=objective.args | args)
    moved = problem.refresh is not None or plan.method.momentum is not None
    sampled, sampled_units = problem.sampling.choose(objective, seed)
    g, h = objective.derivatives(scores, plan.full_hessian)
    return Round(
        g=jnp.where(sampled, g, 0),
        h=jnp.where(sampled, h, 0),
        w=jnp.broadcast_to(jnp.where(sampled, objective.weight, 0), g.shape),
        lambda_w=problem.lambda_w,
        lambda_h=problem.lambda_h,
        learning_rate=rate,
        stride=jnp.zeros(len(g)) if state.stride is None else state.stride,
        index=state.index,
        state=state.method,
        kernels=plan.kernels,
        objective=objective,
        scores=scores,
        losses=objective.losses(scores) if moved else state.learnt.losses,
        outputs=jnp.arange(len(g), dtype=jnp.int32),
        sampled=sampled,
        sampled_units=sampled_units,
        first_minimum=plan.first_minimum,
    )


def _fit_learners(plan: Plan, problem: Problem, round: Round, seed: Array) -> tuple[Any, Array]:
    """The round's learners, and their values [outputs, rows]."""
    fit_one = problem.learner.fitter(plan.kernels, plan.method, round.sampled)

    def prepared(round: Round) -> Round:
        return plan.method.prepare(round) if plan.method.prepare else round

    def fit(round: Round, k: Array) -> tuple[Any, Array]:
        return fit_one(round, mix(seed, k))

    if plan.vector_leaves:
        grown, direction = fit(prepared(round), round.outputs[0])
        return jax.tree.map(lambda x: x[None], grown), direction

    def in_turn(scores: Array, k: Array) -> tuple[Array, tuple[Any, Array]]:
        own = (
            prepared(round.moved_to(scores)).only(k)
            if plan.method.prepare
            else round.only(k).moved_to(scores)
        )
        grown, direction = fit(own, k)
        return scores + own.widen(round.learning_rate * direction), (grown, direction)

    if plan.sequential:
        _, (grown, direction) = lax.scan(in_turn, round.scores, round.outputs)
    else:
        together = prepared(round)
        grown, direction = lax.map(lambda k: fit(together.only(k), k), round.outputs)
    return grown, direction[:, 0]


def _mean(plan: Plan, objective: Objective, losses: Array) -> Array:
    return plan.kernels.total(losses[None])[0] / objective.total_weight
