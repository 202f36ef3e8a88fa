"""Leaves that are found on the true loss, by the line search."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.learner import Leaves
from jaxboost.core.line_search import Start
from jaxboost.core.method import Round, finite
from jaxboost.methods.prepared import follows_prepared_g

MAX_SWEEPS = 50
# With this many outputs and scores, picking out a few rows costs less than evaluating them all.
COSTLY_OUTPUTS = 4
COSTLY_SCORES = 2**17


class Quadratic(NamedTuple):
    """A model of each leaf's loss, from which a search starts. Arrays are [outputs, leaves]."""

    G: Array
    G_size: Array  # Σ|g|
    step: Array  # to the model's minimum
    curved: Array  # whether the loss gave the curvature; if not, `step` only guesses the scale
    loss: Array  # [leaves]


@follows_prepared_g
def exact_leaves(round: Round, leaves: Leaves) -> Array:
    """Friedman's leaves: the argmin over v of the leaf's loss plus ½λv².

    Vector leaves are found one output at a time, until they settle.
    """

    def settle(round: Round, start: Array) -> Array:
        model = quadratic_model(round, leaves, finite(abs(round.h)), start)
        return start + search_leaves(round, leaves, model, start)

    values = jnp.zeros((len(round.g), leaves.capacity))
    if len(values) == 1:
        return settle(round.for_output(jnp.int32(0)), values)

    def one_output(k: Array, values: Array) -> Array:
        moved = round.for_output(k).at(round.scores + round.pad_outputs(leaves.spread(values)))
        return values.at[k].set(settle(moved, values[k][None])[0])

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, _, sweeps = carry
        return lax.fori_loop(0, len(values), one_output, values), values, sweeps + 1

    def unsettled(carry: tuple[Array, Array, Array]) -> Array:
        new, old, sweeps = carry
        moving = abs(new - old).max(1) > _eps(round) ** 0.5 * abs(new).max(1)
        return (sweeps == 0) | (moving.any() & (sweeps < MAX_SWEEPS))

    return lax.while_loop(unsettled, sweep, (values, values, jnp.int32(0)))[0]


def quadratic_model(
    round: Round, leaves: Leaves, h: Array, start: Array | float = 0.0
) -> Quadratic:
    """With h [outputs, rows] not negative, for leaves whose values are already `start`."""
    objective = round.objective
    if objective.separable:
        G, G_size, H, loss = leaves.sum(round.g, abs(round.g), h, objective.weigh(round.losses))
    else:
        G, G_size, H = leaves.sum(round.g, abs(round.g), h)
        loss = objective.total(round.losses) * G_size.sum(0) / G_size.sum()
    G, H = G + round.lambda_h[:, None] * start, H + round.lambda_h[:, None]
    # With no curvature, start from the Polyak step, loss / |g|.
    guess = G_size * G_size / jnp.where(loss == 0, jnp.where(G_size == 0, 1, G_size), abs(loss))
    curvature = jnp.where(H > 0, H, guess)
    step = -G / jnp.where(curvature == 0, 1, curvature)
    return Quadratic(G, G_size, jnp.nan_to_num(step), H > 0, loss)


def search_leaves(
    round: Round,
    leaves: Leaves,
    model: Quadratic,
    start: Array | float = 0.0,
    wolfe: Array | float = 0.0,
    tolerance: Array | float = 0.0,
) -> Array:
    """How far each leaf goes along `model.step`, to the first minimum of its loss plus ½λv²."""
    objective, step = round.objective, model.step

    def ridge(t: Array) -> tuple[Array, Array]:
        pull = round.lambda_h[:, None] * (start + t * step)
        return jnp.sum(pull * (start + t * step), axis=0) / 2, jnp.sum(pull * step, axis=0)

    def probe(t: Array) -> tuple[Array, Array]:
        evaluate = _unfinished_leaves if objective.separable else _one_leaf_at_a_time
        (value, slope), (ridge_value, ridge_slope) = evaluate(round, leaves, step, t), ridge(t)
        return value + ridge_value, slope + ridge_slope

    loss = model.loss
    if not objective.separable:
        loss = jnp.full_like(loss, objective.total(round.losses))
    slope, size = jnp.sum(model.G * step, axis=0), jnp.sum(model.G_size * abs(step), axis=0)
    value, curved = loss + ridge(jnp.zeros_like(slope))[0], model.curved.all(0)
    at_zero = Start(value, slope, size, _eps(round), curved, wolfe, tolerance)
    return objective.first_minimum(probe, at_zero) * step


def _eps(round: Round) -> float:
    return float(jnp.finfo(round.scores.dtype).eps)


def _all_leaves(round: Round, leaves: Leaves, step: Array, t: Array) -> tuple[Array, Array]:
    """Each leaf's loss and its slope in t, with every leaf moved by t · step."""
    objective, dtype = round.objective, round.scores.dtype
    change = leaves.spread(t * step, dtype)
    # With one output, all rows can take the same direction, which spares looking theirs up.
    direction = jnp.ones_like(change) if len(step) == 1 else leaves.spread(step, dtype)
    scores = round.scores + round.pad_outputs(change)
    losses, slopes = objective.along(scores, round.pad_outputs(direction))
    value, slope = leaves.sum(objective.weight * losses, objective.weight * slopes)
    return value, slope * step[0] if len(step) == 1 else slope


def _unfinished_leaves(round: Round, leaves: Leaves, step: Array, t: Array) -> tuple[Array, Array]:
    """A search soon has only a few small leaves left, with t > 0. This may read only their rows."""
    outputs, n = round.scores.shape
    if outputs < COSTLY_OUTPUTS or round.scores.size < COSTLY_SCORES:
        return _all_leaves(round, leaves, step, t)
    objective, room = round.objective, n // 8
    order, count = objective.kernels.select_rows(leaves.spread(t[None] > 0)[0] & round.sampled)

    def few_rows() -> tuple[Array, Array]:
        rows = order[:room]
        y, weight = jax.tree.map(lambda column: column[rows], (objective.y, objective.weight))
        few = dataclasses.replace(objective, y=y, weight=weight)
        trees = leaves.trees._replace(leaf=leaves.trees.leaf[:, rows])
        return _all_leaves(
            dataclasses.replace(round, objective=few, scores=round.scores[:, rows]),
            dataclasses.replace(leaves, trees=trees, sampled=jnp.arange(room) < count),
            step,
            t,
        )

    too_many = objective.kernels.psum(jnp.int32(count > room)) > 0
    return lax.cond(too_many, lambda: _all_leaves(round, leaves, step, t), few_rows)


def _one_leaf_at_a_time(round: Round, leaves: Leaves, step: Array, t: Array) -> tuple[Array, Array]:
    """Where rows interact, a leaf's loss is the whole loss with only that leaf moved."""
    objective, number = round.objective, jnp.arange(leaves.capacity)

    def probe(leaf: Array, results: Array) -> Array:
        def moved() -> Array:
            own_step = jnp.where(number == leaf, step, 0)
            change = round.pad_outputs(leaves.spread(t * own_step))
            direction = round.pad_outputs(leaves.spread(own_step))
            parts = objective.along(round.scores + change, direction)
            return jnp.stack([objective.total(part) for part in parts])

        return results.at[:, leaf].set(lax.cond(t[leaf] > 0, moved, lambda: results[:, leaf]))

    value, slope = lax.fori_loop(jnp.int32(0), leaves.count, probe, jnp.zeros((2, leaves.capacity)))
    return value, slope
