"""Runs the training round over trees whose splits are already chosen."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.backends import Kernels
from jaxboost.methods import Leaves, Method, Proposal, Round, Step
from jaxboost.model.traced import Routes
from jaxboost.objectives import parameters
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.start import scores_at
from jaxboost.sampling import draw
from jaxboost.tools.replay.search import SAVED
from jaxboost.training.learners import Fit
from jaxboost.training.round import Plan, Problem, Scores, State, boost


class Refitted(NamedTuple):
    values: Array  # [outputs, leaves]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FixedSplits:
    """A learner that looks its trees up and fits only their leaves."""

    routes: Routes
    x: Array  # [rows, features]
    first_leaf: Any  # int32[trees + 1]
    per_round: int = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})

    def fitter(self, kernels: Kernels, method: Method, sampled: Array) -> Fit:
        def fit(round: Round, seed: Array) -> tuple[Refitted, Array]:
            tree = round.index * self.per_round + round.outputs[0]
            first, end = self.first_leaf[tree], self.first_leaf[tree + 1]
            index = self.routes.leaves(tree, self.x) - first
            leaves = Leaves(
                kernels, index, jnp.where(sampled, index, -1), end - first, self.capacity
            )
            values = method.leaf(round, leaves)
            return Refitted(values), leaves.spread(values)

        return fit

    def diagnostics(self, refitted: Refitted) -> dict[str, Array]:
        return {}


class SameSamples(NamedTuple):
    """Training's samples of the rows. It dropped those of weight 0 first, so here they are not numbered."""

    sizes: Any  # int32[rows + 1]: the sample's size for each number of rows
    seed: Any

    def choose(self, objective: Objective, seed: Array) -> tuple[Array, Array]:
        real = objective.weight > 0
        rank = jnp.cumsum(real, dtype=jnp.int32) - 1
        size = self.sizes[rank[-1] + 1]
        rows = real & (draw(rank, rank[-1] + 1, size, seed) < size)
        return rows, rows if objective.separable else jnp.ones(1, bool)


def recorded_step(proposal: Proposal) -> Step:
    """Like the splits, the choices to halve or reject a step stay as training made them."""
    return proposal.take(proposal.rho * proposal.round.state)


@functools.partial(jax.jit, static_argnums=0)
def run(
    plan: Plan, problem: Problem, constant: Array, rates: Array, shares: Array
) -> tuple[Array, Array]:
    """Leaf values [rounds, trees, outputs, leaves], and each round's ρ. `shares` is what `recorded_step` takes."""

    # Of arrays over the rows, reverse mode then keeps only each round's scores and losses.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(SAVED))
    def one_round(state: State, inputs: tuple[Array, Array]) -> tuple[State, tuple[Array, Array]]:
        rate, share = inputs
        state, record = boost(plan, problem, state._replace(method=share), rate)
        return state._replace(method=None), (record.grown.values, record.history["rho"])

    scores = scores_at(problem.objective, constant)
    learnt = parameters.begin(None, problem.objective.losses(scores))
    return lax.scan(
        one_round, State(jnp.int32(0), Scores(scores, None), None, learnt, None), (rates, shares)
    )[1]
