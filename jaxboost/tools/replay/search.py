"""Training's line search, with derivatives that reverse mode can take.

Where the search ends depends on the function only through the value and slope that it read at each
trial. So a forward-mode pass finds how the end responds to an error in each reading, and the result
is written as that linear combination of the readings. This is the derivative of what the search
returns, which matters because "auto" stops short of the minimum. A search that runs to the minimum
is differentiated there instead, by the implicit function theorem.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxboost.core import line_search
from jaxboost.core.line_search import Bracket, Point, Probe, Start
from jaxboost.core.method import finite

SAVED = "search"  # names the results that are cheaper to keep for reverse mode than to find again
MAX_READINGS = 16  # a search that takes more counts as having reached the minimum


class Search(NamedTuple):
    bracket: Bracket
    trials: Array  # [readings, functions]: where each reading was taken
    too_long: Array  # which functions needed more than MAX_READINGS


def first_minimum(probe: Probe, start: Start) -> Array:
    """What `line_search.first_minimum` returns, with its first derivatives."""
    # With its captured values cut off, the caller's derivatives do not enter the search.
    bare, captured = jax.closure_convert(probe, start.value)
    captured = lax.stop_gradient(captured)
    start = lax.stop_gradient(start)._replace(eps=start.eps)
    linearized = _linearize(lambda t: bare(t, *captured), start)
    best, trials, response = (checkpoint_name(x, SAVED) for x in linearized)

    def effect(reading: tuple[Array, Array]) -> Array:
        t, weights = reading

        def read() -> Array:
            # A trial that had no effect may be one at which the loss overflowed.
            values = jnp.stack(probe(jnp.where(weights.any(0), t, 0)))
            return jnp.sum(weights * (values - lax.stop_gradient(values)), axis=0)

        return lax.cond(weights.any(), read, lambda: jnp.zeros_like(t))

    return best + lax.map(jax.checkpoint(effect), (trials, response)).sum(0)


def _linearize(probe: Probe, start: Start) -> tuple[Array, Array, Array]:
    """The search's end, the points that it depends on, and its response to the readings there.

    The response is [readings, value or slope, functions].
    """

    def end(errors: Array) -> tuple[Array, tuple[Array, Search]]:
        best, search = _search(probe, start, errors)
        return best, (best, search)

    no_errors = jnp.zeros((MAX_READINGS, 2), start.value.dtype)
    response, (best, search) = jax.jacfwd(end, has_aux=True)(no_errors)
    response = jnp.moveaxis(response, (-2, -1), (0, 1))

    at_minimum = (search.too_long | (start.tolerance == 0)) & (best > 0)
    _, (_, curvature) = _reading(probe, best)
    implicit = jnp.zeros_like(response).at[0, 1].set(jnp.where(curvature > 0, -1 / curvature, 0))
    trials = jnp.where(at_minimum, best, search.trials)
    return best, trials, finite(jnp.where(at_minimum, implicit, response))


def _search(probe: Probe, start: Start, errors: Array) -> tuple[Array, Search]:
    """Where the search ends with errors added to its readings, of which the first is at t = 0."""
    start = start._replace(value=start.value + errors[0, 0], slope=start.slope + errors[0, 1])

    def step(old: Search) -> Search:
        t, index = old.bracket.trial, old.bracket.n_trials + 1
        reading, derivatives = _reading(probe, t)
        reading += finite(derivatives) * (t - lax.stop_gradient(t))
        value_error, slope_error = errors.at[index].get(mode="fill", fill_value=0)
        point = Point(t, reading[0] + value_error, reading[1] + slope_error)
        return Search(
            bracket=line_search.advance(old.bracket, point, start, jnp),
            trials=old.trials.at[index].set(t, mode="drop"),
            too_long=old.too_long | ((index >= MAX_READINGS) & (t > 0)),
        )

    shape = start.value.shape
    trials = jnp.zeros((MAX_READINGS, *shape), errors.dtype)
    first = Search(line_search.begin(start, jnp), trials, jnp.zeros(shape, bool))
    end = lax.while_loop(lambda x: line_search.goes_on(x.bracket, start, jnp), step, first)
    return line_search.best_point(end.bracket, start, jnp), end


def _reading(probe: Probe, t: Array) -> tuple[Array, Array]:
    """The value and slope at t, and their derivatives in t, with t held constant."""
    return jax.jvp(lambda t: jnp.stack(probe(t)), (lax.stop_gradient(t),), (jnp.ones_like(t),))
