"""Steers which computations XLA fuses."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.jax_compat import kept_apart

Result = TypeVar("Result")


def unfused(function: Callable[[], Result]) -> Result:
    """function(), in loops and memory of its own.

    On a CPU, XLA may not vectorise a loop that looks values up, writes in place or joins many
    steps. And it hoists a `while` loop's constants into loops that each take time to compile. It
    drops `optimization_barrier` before it fuses, but it does stop at a call.
    """
    call = jax.jit(function)
    return lax.platform_dependent(cpu=lambda: kept_apart(call()), default=call)


def repeat_if(wanted: Array, times: int, step: Callable[[Array, Array], Array], x: Array) -> Array:
    """x = step(i, x) for i = 0…times − 1, if that is `wanted`.

    A CPU skips the work if it is not. A GPU does it anyway, as one fused kernel, since it would
    otherwise wait for the host to read the condition.
    """
    step = jax.jit(step, inline=True)

    def in_loop() -> Array:
        trips = jnp.where(wanted, times, 0)
        return lax.fori_loop(0, trips, lambda i, x: unfused(lambda: step(i, x)), x)

    def unrolled() -> Array:
        return jnp.where(wanted, lax.fori_loop(0, times, step, x, unroll=True), x)

    return lax.platform_dependent(cpu=in_loop, default=unrolled)
