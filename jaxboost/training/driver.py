"""Runs many rounds in one compiled call, since each call pays again for its working memory."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost import methods
from jaxboost.jax_compat import FAST_COMPILE_OPTIONS
from jaxboost.kernels import portable
from jaxboost.packing import Table
from jaxboost.sharding.shards import SHARED, Shards
from jaxboost.training.round import Plan, Problem, State, boost

Rounds = Callable[[Problem, State, Any, Any], tuple[State, Table]]
"""(problem, state, rates, n) → the state after n rounds, and their records. It uses the old state up."""

_FEW_SCORES = 100_000
_MOST_COMPILED = 64
_compiled: OrderedDict[Any, Rounds] = OrderedDict()
_lock = threading.Lock()


def compile_rounds(
    plan: Plan, problem: Problem, state: State, rates: Any, shards: Shards
) -> Rounds:
    """Compiled code is kept for the most recent kinds of fit only, so that a long sweep does not pile it up."""
    arguments = problem, state, rates, np.int32(0)
    leaves, structure = jax.tree.flatten(arguments)

    @functools.cache
    def lower() -> jax.stages.Lowered:
        specs = shards.specs(arguments)
        on_shards = shards.map(functools.partial(_rounds, plan), specs, (specs[1], SHARED))
        return jax.jit(on_shards, donate_argnums=1).lower(*arguments)

    # A user's rule may have captured a value that has since changed, so it is known by what it computes.
    rules = plan if plan.method in methods.NAMED.values() else (lower().as_text(), lower().out_tree)
    key = rules, state.train.now.sharding, structure, tuple(map(jax.typeof, leaves))
    with _lock:
        rounds = _compiled.pop(key, None)
    scatters = plan.kernels.own is portable and state.train.now.size > _FEW_SCORES
    rounds = rounds or lower().compile(None if scatters else FAST_COMPILE_OPTIONS)
    with _lock:
        _compiled[key] = rounds
        if len(_compiled) > _MOST_COMPILED:
            _compiled.popitem(last=False)
    return rounds


def _rounds(
    plan: Plan, problem: Problem, state: State, rates: Array, n: Array
) -> tuple[State, Table]:
    one_round = jax.jit(
        functools.partial(boost, plan)
    )  # so that asking for its shapes does not trace it twice

    def advance(i: Array, carried: tuple[State, Table]) -> tuple[State, Table]:
        state, record = one_round(problem, carried[0], rates[i])
        return state, carried[1].put(i, record)

    records = Table.like(one_round.eval_shape(problem, state, rates[0])[1], len(rates))
    return lax.fori_loop(jnp.int32(0), n, advance, (state, records))
