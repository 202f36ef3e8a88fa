"""Steers which computations XLA fuses, and which it skips."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Result = TypeVar("Result")


def unfused(function: Callable[[], Result], counter: Array) -> Result:
    """function(), in loops and memory of its own. `counter` is any traced number that is 0 or more.

    On a CPU, XLA may not vectorise a loop that writes in place or that joins many steps, and it
    drops `optimization_barrier` before it fuses. It does stop at a branch, here one always taken.
    """
    traced_once = jax.jit(function, inline=True)
    return lax.platform_dependent(
        cpu=lambda: zeros_unless(counter >= 0, traced_once), default=traced_once
    )


def zeros_unless(wanted: Array, function: Callable[[], Result]) -> Result:
    """function() if that is `wanted`, and else zeros of the same shapes, without its work."""
    traced_once = jax.jit(function, inline=True)
    blank = lambda: jax.tree.map(jnp.zeros_like, traced_once.eval_shape())  # noqa: E731
    return lax.cond(wanted, traced_once, blank)


def repeat_if(wanted: Array, times: int, step: Callable[[Array, Array], Array], x: Array) -> Array:
    """x = step(i, x) for i = 0…times − 1, if that is `wanted`.

    A CPU skips the work if it is not. A GPU does it anyway, as one fused kernel, since it would
    otherwise wait for the host to read the condition.
    """
    step = jax.jit(step, inline=True)

    def in_loop() -> Array:
        trips = jnp.where(wanted, times, 0)
        return lax.fori_loop(0, trips, lambda i, x: unfused(lambda: step(i, x), i), x)

    def unrolled() -> Array:
        return jnp.where(wanted, lax.fori_loop(0, times, step, x, unroll=True), x)

    return lax.platform_dependent(cpu=in_loop, default=unrolled)
