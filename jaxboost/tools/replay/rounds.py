"""Runs training's rounds over trees whose splits are already chosen."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import GrownTree
from jaxboost.core.method import Proposal, Round, Step
from jaxboost.core.objective import PyTree
from jaxboost.core.round import Problem, RoundLog, State, boost
from jaxboost.data.padding import next_power
from jaxboost.kernels.layout import Tree
from jaxboost.methods.newton_first import recorded_leaves
from jaxboost.model.model import Model
from jaxboost.model.traced import Routes
from jaxboost.tools.replay.search import SAVED
from jaxboost.training.subsampling import Sampler, draw_sample
from jaxboost.training.whole_round import call_stage


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FixedTrees:
    """A `Grower` that looks a model's trees up."""

    routes: Routes
    x: Array  # [rows, features]
    first_leaf: Array  # int32[trees + 1]
    trees_per_round: int = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, model: Model, x: Array) -> Self:
        forest = model.forest
        n_leaves = forest.n_splits + 1
        return cls(
            routes=jax.device_put(Routes.of(forest, model.schema.categorical, x.dtype)),
            x=x,
            first_leaf=jnp.asarray(np.cumulative_sum(n_leaves, include_initial=True), jnp.int32),
            trees_per_round=model.n_outputs // forest.width,
            capacity=next_power(int(n_leaves.max())),
        )

    def grow(self, criterion: Criterion, sampled: Array, index: Array, k: Array) -> GrownTree:
        """A leaf rule needs only the number of leaves and each row's leaf."""
        number = index * self.trees_per_round + k
        first, end = self.first_leaf[number], self.first_leaf[number + 1]
        tree = Tree(condition=None, parent=None, n_splits=end - first - 1)  # type: ignore[arg-type]
        leaf = self.routes.leaves(number, self.x) - first
        return GrownTree(tree, jnp.zeros(self.capacity - 1), leaf)


class Schedule(NamedTuple):
    """What is given for each round."""

    rate: Array
    step_share: Array | None  # of ρ, as `safe_step` left it; None runs the method's own step rule
    output_shares: Array | None  # [outputs]: of the rate, if `safe_step` slowed a dispersion
    searched: Array | None  # whether `newton_first` searched, if the fit used it


def refit_rounds(
    problem: Problem,
    trees: FixedTrees,
    sampler: Sampler,
    scores: Array,
    method_state: PyTree,
    schedule: Schedule,
) -> RoundLog:
    """The rounds' logs, stacked, when boosting starts from `scores`."""
    config, objective = problem.config, problem.objective

    # Of arrays over the rows, reverse mode then keeps only each round's scores and losses.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(SAVED))
    def one_round(state: State, given: Schedule) -> tuple[State, RoundLog]:
        method = dataclasses.replace(config.method, split=_no_criterion)
        if given.step_share is not None:
            step = functools.partial(_recorded_step, given.step_share, given.output_shares)
            method = dataclasses.replace(method, step=step)
        if given.searched is not None:
            leaf = functools.partial(recorded_leaves, given.searched)
            method = dataclasses.replace(method, leaf=leaf)
        replayed = problem._replace(config=dataclasses.replace(config, method=method))
        sample = draw_sample(sampler, objective.weight, objective.unit_weight, state.n_rounds)
        state, _, log = boost(replayed, trees, state, sample, given.rate, call_stage)
        # An unused result that is NaN would still reach the derivatives.
        return state, log._replace(weight=None, train_loss=jnp.zeros(()), diagnostics={})

    previous_scores = None if config.method.momentum is None else scores
    first = State(jnp.int32(0), scores, previous_scores, objective.losses(scores), method_state)
    return lax.scan(one_round, first, schedule)[1]


def _no_criterion(round: Round) -> Criterion:
    """The splits are fixed, so the method's split rule need not be traced."""
    nothing = jnp.zeros((len(round.g), 0))
    return Criterion(nothing, nothing, jnp.zeros(len(round.g)), exact=jnp.array(True))


def _recorded_step(share: Array, output_shares: Array | None, proposal: Proposal) -> Step:
    """Like the splits, the choices to slow, halve or reject a step stay as training made them."""
    if output_shares is not None:
        proposal = dataclasses.replace(proposal, values=output_shares[:, None] * proposal.values)
    return proposal.take(proposal.rho * share)
