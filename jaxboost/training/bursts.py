"""Runs many rounds as one program.

On a GPU, starting a program or fetching an array takes about as long as growing a small tree.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.kernels.records import RecordArray
from jaxboost.training.history import Record
from jaxboost.training.whole_round import Carried, Plan, whole_round

MAX_BURST = 128  # rounds
MAX_RECORDED = 2**18  # numbers, which the host fetches after each burst
FIRST_BURST = 4
BURST_SECONDS = 0.25  # so that the progress bar moves, and Ctrl-C is heard


def run_burst(
    plan: Plan, carried: Carried, rates: Array, count: Array
) -> tuple[Carried, RecordArray[Record]]:
    """Runs `count` rounds, or as many as there is room to record."""

    @jax.jit  # so that it is traced only once
    def one_round(carried: Carried, rate: Array) -> tuple[Carried, Record]:
        carried, record, _ = whole_round(plan, carried, rate)
        return carried, jax.tree.map(lambda x: x[None], record)

    def step(r: Array, both: tuple[Carried, RecordArray]) -> tuple[Carried, RecordArray]:
        carried, record = one_round(both[0], rates[r])
        return carried, both[1].put(r[None], record)

    _, shapes = one_round.eval_shape(carried, rates[0])
    room = min(len(rates), max(1, MAX_RECORDED // sum(x.size for x in jax.tree.leaves(shapes))))
    records = RecordArray.like(shapes, room)
    return lax.fori_loop(jnp.int32(0), jnp.minimum(count, room), step, (carried, records))


def next_burst(rounds: int, seconds: float) -> int:
    """How many rounds to run next, when the last burst's took so long."""
    return int(min(MAX_BURST, max(1, rounds * BURST_SECONDS / seconds)))
