"""multi_strategy="sequential": the outputs' trees are grown and fitted one after another."""

import jax
from jax import Array, lax

from jaxboost.core.grow import GrownTree
from jaxboost.core.learner import Grower
from jaxboost.core.round import Problem, State, begin_round
from jaxboost.core.sampling import Sample
from jaxboost.methods.output_rates import shared


def grow_in_turn(
    problem: Problem, grower: Grower, state: State, sample: Sample, rate: Array
) -> tuple[GrownTree, Array]:
    """Stage 2 where each output's tree sees those before it, so that it needs the loss."""
    method, learner = problem.config.method, problem.learner
    round = begin_round(problem, state, sample, rate)

    def fit_output(scores: Array, k: Array) -> tuple[Array, tuple[GrownTree, Array]]:
        if method.prepare:
            own = method.prepare(round.at(scores)).for_output(k)
        else:
            own = round.for_output(k).at(scores)
        tree = grower.grow(method.split(own), sample.rows, state.n_rounds, k)
        basis = learner.basis(own, jax.tree.map(lambda x: x[None], tree))
        values = learner.fit(method, own, basis)
        change = basis.spread(rate * shared(own, values))
        return scores + own.pad_outputs(change), (tree, values)

    return lax.scan(fit_output, round.scores, round.outputs)[1]
