"""Loops for code that runs both under `jit` and on the host; `xp` is `jax.numpy` or `numpy`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.jax_compat import kept_apart, on_accelerator

Carry = TypeVar("Carry")
Arguments = ParamSpec("Arguments")


def while_loop(
    going: Callable[[Carry], Array], step: Callable[[Carry], Carry], carry: Carry, xp: ModuleType
) -> Carry:
    if xp is jnp:
        return eager_loop(going, step, carry)
    while going(carry):
        carry = step(carry)
    return carry


def eager_loop(
    going: Callable[[Carry], Array], step: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop`, for a step that does no harm if the loop should not have begun.

    A GPU waits for the host at each test of the condition, so it makes the first trip untested.
    """
    return lax.while_loop(going, step, step(carry) if on_accelerator() else carry)


def bounded_loop(
    going: Callable[[Carry], Array], step: Callable[[Carry], Carry], carry: Carry, trips: int | None
) -> Carry:
    """`lax.while_loop`; or with no test, so many `trips`, of which any spare ones do no harm."""
    if trips is None:
        return lax.while_loop(going, step, carry)
    return lax.fori_loop(0, trips, lambda _, carry: step(carry), carry)


def quick_to_compile(step: Callable[Arguments, Carry]) -> Callable[Arguments, Carry]:
    """For a loop's step whose last argument is `xp`. It is traced only once, and stays a call.

    Otherwise XLA hoists whatever the step derives from constants, and compiles a loop for each.
    """
    traced = jax.jit(step, static_argnames="xp")

    @functools.wraps(step)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Carry:
        if args[-1] is not jnp:
            return step(*args, **kwargs)
        run = functools.partial(traced, *args, **kwargs)
        return lax.platform_dependent(cpu=lambda: kept_apart(run()), default=run)

    return call
