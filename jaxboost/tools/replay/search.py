"""The training search, with derivatives that reverse mode can take.

Where the search ends depends on the function only through the value and slope that it read at each
trial. So a forward-mode pass finds how the end responds to an error in each reading, and the result is
written as that linear combination of the readings. This is the derivative of what the search returns,
which matters because "auto" stops short of the minimum. A search that runs to the minimum is
differentiated there instead, by the implicit function theorem.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxboost.methods.searched import finite
from jaxboost.search import Bracket, Point, Probe, Ray, advance, begin

SAVED = "search"  # names the results that are cheaper to keep for reverse mode than to find again
_READINGS = 16  # followed one by one; a search that takes more counts as having reached the minimum


def first_minimum(probe: Probe, ray: Ray) -> Array:
    """What `search.first_minimum` returns, with its first derivatives."""
    # With its captured values cut off, the search is invisible to whatever differentiates the caller.
    bare, captured = jax.closure_convert(probe, ray.value)
    captured = lax.stop_gradient(captured)
    ray = ray._replace(
        **{name: lax.stop_gradient(x) for name, x in ray._asdict().items() if name != "eps"}
    )
    best, trials, response = (
        checkpoint_name(x, SAVED) for x in _linearised(lambda t: bare(t, *captured), ray)
    )

    def effect(reading: tuple[Array, Array]) -> Array:
        t, weights = reading

        def read() -> Array:
            # A trial that had no effect may be one at which the loss overflowed.
            values = jnp.stack(probe(jnp.where(weights.any(0), t, 0)))
            return jnp.sum(weights * (values - lax.stop_gradient(values)), axis=0)

        return lax.cond(weights.any(), read, lambda: jnp.zeros_like(t))

    return best + lax.map(jax.checkpoint(effect), (trials, response)).sum(0)


def _linearised(probe: Probe, ray: Ray) -> tuple[Array, Array, Array]:
    """The search's end, the points that it depends on, and its response [readings, value or slope, functions]."""
    errors = jnp.zeros((_READINGS, 2), ray.value.dtype)
    response, (best, trials, cut_off) = jax.jacfwd(
        lambda errors: _search(probe, ray, errors), has_aux=True
    )(errors)
    response = jnp.moveaxis(response, (-2, -1), (0, 1))

    at_minimum = (cut_off | (ray.tolerance == 0)) & (best > 0)
    curvature = _reading(probe, best)[1][1]
    implicit = jnp.zeros_like(response).at[0, 1].set(jnp.where(curvature > 0, -1 / curvature, 0))
    return (
        best,
        jnp.where(at_minimum, best, trials),
        finite(jnp.where(at_minimum, implicit, response)),
    )


def _search(probe: Probe, ray: Ray, errors: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    """The search with errors added to its readings, of which the first is at t = 0.

    Besides its end, it gives the trials, and which functions needed more readings than are followed.
    """
    ray = ray._replace(value=ray.value + errors[0, 0], slope=ray.slope + errors[0, 1])

    def step(state: tuple[Bracket, Array, Array]) -> tuple[Bracket, Array, Array]:
        bracket, trials, cut_off = state
        t, index = bracket.trial, bracket.count + 1
        values, slopes = _reading(probe, t)
        value, slope = values + finite(slopes) * (t - lax.stop_gradient(t))
        error = errors.at[index].get(mode="fill", fill_value=0)
        bracket_after = advance(bracket, Point(t, value + error[0], slope + error[1]), ray, jnp)
        return (
            bracket_after,
            trials.at[index].set(t, mode="drop"),
            cut_off | ((index >= _READINGS) & ~bracket.done),
        )

    start = (
        begin(ray, jnp),
        jnp.zeros((_READINGS, *ray.value.shape), errors.dtype),
        jnp.zeros(ray.value.shape, bool),
    )
    bracket, trials, cut_off = lax.while_loop(lambda state: ~state[0].done.all(), step, start)
    return bracket.best, (bracket.best, trials, cut_off)


def _reading(probe: Probe, t: Array) -> tuple[Array, Array]:
    """The value and slope at t, and their derivatives in t, with t held constant."""
    return jax.jvp(lambda t: jnp.stack(probe(t)), (lax.stop_gradient(t),), (jnp.ones_like(t),))
