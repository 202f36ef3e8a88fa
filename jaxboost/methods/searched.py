"""Leaves and steps that are found on the true loss."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.methods.protocol import Leaves, Round
from jaxboost.search import Ray
from jaxboost.sharding.sums import across

_MOST_SWEEPS = 50
_COSTLY_OUTPUTS, _COSTLY_SCORES = 4, 2**17


class Model(NamedTuple):
    """A quadratic model of each leaf's loss, which a search starts from. Arrays are [outputs, leaves]."""

    G: Array
    G_size: Array  # Σ|g|
    step: Array  # to the model's minimum
    curved: (
        Array  # whether the loss gave the curvature; if not, `step` is only a guess at the scale
    )
    loss: Array  # [leaves]


def quadratic_model(round: Round, leaves: Leaves, h: Array, start: Array | float = 0.0) -> Model:
    """With h [outputs, rows] not negative, for leaves that are already at `start`."""
    if round.objective.separable:
        G, G_size, H, loss = leaves.sum(round.g, abs(round.g), h, round.losses)
    else:
        G, G_size, H = leaves.sum(round.g, abs(round.g), h)
        loss = round.total(round.losses) * G_size.sum(0) / G_size.sum()
    G, H = G + round.lambda_h[:, None] * start, H + round.lambda_h[:, None]
    # A loss with no curvature still has a length: that over which its slopes would use it up.
    guess = G_size * G_size / jnp.where(loss == 0, jnp.where(G_size == 0, 1, G_size), abs(loss))
    curvature = jnp.where(H > 0, H, guess)
    step = -G / jnp.where(curvature == 0, 1, curvature)
    return Model(G, G_size, jnp.nan_to_num(step), H > 0, loss)


def search_leaves(
    round: Round,
    leaves: Leaves,
    model: Model,
    start: Array | float = 0.0,
    confirm: Array | float = 0.0,
    tolerance: Array | float = 0.0,
) -> Array:
    """How far each leaf goes along `model.step`, to the first minimum of its loss plus ½λv²."""
    step = model.step

    def ridge(t: Array) -> tuple[Array, Array]:
        pull = round.lambda_h[:, None] * (start + t * step)
        return jnp.sum(pull * (start + t * step), axis=0) / 2, jnp.sum(pull * step, axis=0)

    def probe(t: Array) -> tuple[Array, Array]:
        if round.objective.separable:
            value, slope = _unfinished_leaves(round, leaves, step, t)
        else:
            value, slope = _one_leaf_at_a_time(round, leaves, step, t)
        return value + ridge(t)[0], slope + ridge(t)[1]

    loss = (
        model.loss
        if round.objective.separable
        else jnp.full_like(model.loss, round.total(round.losses))
    )
    slope, size = jnp.sum(model.G * step, axis=0), jnp.sum(model.G_size * abs(step), axis=0)
    ray = Ray(
        loss + ridge(0 * slope)[0],
        slope,
        size,
        _eps(round),
        model.curved.all(0),
        confirm,
        tolerance,
    )
    return round.first_minimum(probe, ray) * step


def search_step(
    round: Round,
    direction: Array,
    ridge: Array | float = 0.0,
    confirm: Array | float = 0.0,
    tolerance: Array | float = 0.0,
) -> Array:
    """The first minimum over ρ ≥ 0 of the sample's loss at F + ρ · direction, plus ½ · ridge · ρ²."""

    def probe(rho: Array) -> tuple[Array, Array]:
        value, slope = _joint(round, rho.astype(wide.dtype) * wide, wide)
        return value + ridge * rho**2 / 2, slope + ridge * rho

    wide, slopes = round.widen(direction), round.g * direction.astype(round.g.dtype)
    slope, size = round.kernels.total(slopes).sum(), round.kernels.total(abs(slopes)).sum()
    return round.first_minimum(
        probe, Ray(round.total(round.losses), slope, size, _eps(round), True, confirm, tolerance)
    )


def exact_leaves(round: Round, leaves: Leaves) -> Array:
    """Friedman's leaves: the argmin over v of the leaf's loss plus ½λv²."""

    def settle(round: Round, start: Array) -> Array:
        model = quadratic_model(round, leaves, finite(abs(round.h)), start)
        return start + search_leaves(round, leaves, model, start)

    values = jnp.zeros((len(round.g), leaves.capacity))
    if len(values) == 1:
        return settle(round.only(jnp.int32(0)), values)

    def one_output(k: Array, values: Array) -> Array:
        moved = round.only(k).moved_to(round.scores + round.widen(leaves.spread(values)))
        return values.at[k].set(settle(moved, values[k][None])[0])

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return lax.fori_loop(0, len(values), one_output, state[0]), state[0], state[2] + 1

    def unsettled(state: tuple[Array, Array, Array]) -> Array:
        new, old, sweeps = state
        moving = abs(new - old).max(1) > _eps(round) ** 0.5 * abs(new).max(1)
        return (sweeps == 0) | (moving.any() & (sweeps < _MOST_SWEEPS))

    return lax.while_loop(unsettled, sweep, (values, values, jnp.int32(0)))[0]


def finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def _eps(round: Round) -> float:
    return float(jnp.finfo(round.scores.dtype).eps)


def _joint(round: Round, change: Array, direction: Array) -> tuple[Array, Array]:
    value, slope = round.objective.along(round.scores + change, direction)
    return round.total(value), round.total(slope)


def _all_leaves(round: Round, leaves: Leaves, step: Array, t: Array) -> tuple[Array, Array]:
    change = leaves.spread((t * step).astype(round.scores.dtype))
    # With one output, all rows can take the same direction, which spares looking theirs up.
    each, common = (jnp.ones_like(change), step[0]) if len(step) == 1 else (leaves.spread(step), 1)
    value, slope = leaves.sum(
        *round.objective.along(round.scores + round.widen(change), round.widen(each))
    )
    return value, slope * common


def _unfinished_leaves(round: Round, leaves: Leaves, step: Array, t: Array) -> tuple[Array, Array]:
    """A search soon has only a few small leaves left, with t > 0. If rows cost much, it reads only theirs."""
    outputs, n = round.scores.shape
    if outputs < _COSTLY_OUTPUTS or round.scores.size < _COSTLY_SCORES:
        return _all_leaves(round, leaves, step, t)
    order, count = round.kernels.select_rows(leaves.spread(t[None] > 0)[0] & round.sampled)

    def few() -> tuple[Array, Array]:
        rows, objective = order[: n // 8], round.objective
        y, weight, index = jax.tree.map(
            lambda column: column[rows], (objective.y, objective.weight, leaves.index)
        )
        own = dataclasses.replace(
            round, objective=objective.replace(y=y, weight=weight), scores=round.scores[:, rows]
        )
        real = jnp.where(jnp.arange(len(rows)) < count, index, -1)
        return _all_leaves(
            own, dataclasses.replace(leaves, index=index, sampled_index=real), step, t
        )

    return lax.cond(
        across(jnp.int32(count > n // 8)) > 0, lambda: _all_leaves(round, leaves, step, t), few
    )


def _one_leaf_at_a_time(round: Round, leaves: Leaves, step: Array, t: Array) -> Array:
    """Where rows interact, a leaf's loss is the whole loss with only that leaf moved."""
    change, direction = round.widen(leaves.spread(t * step)), round.widen(leaves.spread(step))

    def probe(leaf: Array, results: Array) -> Array:
        def moved() -> Array:
            return jnp.stack(
                _joint(round, *(jnp.where(leaves.index == leaf, x, 0) for x in (change, direction)))
            )

        return results.at[:, leaf].set(lax.cond(t[leaf] > 0, moved, lambda: results[:, leaf]))

    return lax.fori_loop(jnp.int32(0), leaves.count, probe, jnp.zeros((2, leaves.capacity)))
