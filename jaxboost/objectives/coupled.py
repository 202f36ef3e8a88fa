"""Losses whose rows interact, within groups or over the whole batch.

The Hessian's diagonal comes from products with probe vectors. Row i belongs to probe i mod P, with a
random sign. That is exact for a unit of up to P rows, and unbiased for a longer one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.objectives.objective import Objective, nudge
from jaxboost.objectives.tracing import TracedFunction as Program
from jaxboost.sampling import mix

_PROBES = 16
_EXACT_GROUP, _EXACT_BATCH = 64, 256  # the longest units that get one probe per row
_PAIRS = 2**20  # groups are evaluated together up to this many pairs of rows


def _unit_derivatives(
    program: Program, loss: Callable[[Array], Array], f: Array, full: bool, exact_up_to: int
) -> tuple[Array, Array]:
    """g [rows, outputs] and h [rows, outputs] or [rows, outputs, outputs], for one unit."""
    rows, outputs = f.shape
    probes, row = rows if rows <= exact_up_to else _PROBES, jnp.arange(rows)[:, None]
    # Rows in one leaf tie, so a loss with seams is met just either side, with each row moved differently.
    step = nudge(f) * (1 + (row + jnp.arange(outputs)) % 64).astype(f.dtype) * program.has_kinks
    g, hessian_times = jax.linearize(jax.grad(loss), f + step)
    if program.has_kinks:
        g = (g + jax.grad(loss)(f - step)) / 2
    sign = jnp.where(mix(row, 0) >> 31 == 1, 1, -1).astype(f.dtype)

    def column(axis: Array) -> Array:
        def add(probe: Array, h: Array) -> Array:
            own = row % probes == probe
            return jnp.where(own, sign * hessian_times(own * sign * axis), h)

        return lax.fori_loop(0, probes, add, jnp.zeros_like(f))

    blocks = jnp.moveaxis(lax.map(column, jnp.eye(outputs, dtype=f.dtype)), 0, 1)
    return g, (blocks + blocks.mT) / 2 if full else jnp.diagonal(blocks, axis1=1, axis2=2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BatchObjective(Objective):
    program: Program

    def _loss(self, f: Array) -> Array:
        return self.program(self.y, f, self.params, self.args)

    def along(self, scores: Array, direction: Array) -> tuple[Array, Array]:
        value, slope = jax.jvp(self._loss, (scores.T,), (direction.T,))
        return value[None], slope[None]

    def autodiff(self, scores: Array, full: bool) -> tuple[Array, Array]:
        g, h = _unit_derivatives(self.program, self._loss, scores.T, full, _EXACT_BATCH)
        return g.T, jnp.moveaxis(h, 0, -1)


class Shelf(NamedTuple):
    """Groups of about one length, so that a long group does not pad all the others."""

    rows: Any  # int32[groups, length]; padding repeats the group's first row
    mask: Any  # bool[groups, length]
    program: Program


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupObjective(Objective):
    shelves: tuple[Shelf, ...]
    position: Any  # int32[rows]: each row's place in the shelves, flattened and joined
    unit: Any  # int32[rows]: its group's place there
    unit_weight: Array
    unit_rank: Any  # int32[units]: numbers the groups of all shards from 0, with −1 for filler
    n_groups: Any

    def _each_group(self, function: Callable[..., Any], *arrays: Array) -> list[Any]:
        """Maps function(program, loss, *blocks) over each shelf; blocks are [length, outputs] of the arrays."""

        def on_shelf(shelf: Shelf) -> Any:
            def on_group(group: tuple[Array, Array]) -> Any:
                rows, mask = group
                y = jax.tree.map(lambda column: column[rows], self.y)

                def loss(f: Array) -> Array:
                    return shelf.program(
                        y, jnp.where(mask[:, None], f, 0), mask, self.params, self.args
                    )

                return function(shelf.program, loss, *(array.T[rows] for array in arrays))

            return lax.map(
                on_group, (shelf.rows, shelf.mask), batch_size=groups_at_once(*shelf.rows.shape)
            )

        return [on_shelf(shelf) for shelf in self.shelves]

    def along(self, scores: Array, direction: Array) -> tuple[Array, Array]:
        parts = self._each_group(
            lambda program, loss, f, d: jax.jvp(loss, (f,), (d,)), scores, direction
        )
        value, slope = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        real = self.unit_weight > 0
        return jnp.where(real, self.unit_weight * value, 0), jnp.where(
            real, self.unit_weight * slope, 0
        )

    def autodiff(self, scores: Array, full: bool) -> tuple[Array, Array]:
        def by_row(*shelves: Array) -> Array:
            joined = jnp.concatenate([shelf.reshape(-1, *shelf.shape[2:]) for shelf in shelves])
            return self.weigh(jnp.moveaxis(joined[self.position], 0, -1))

        parts = self._each_group(
            functools.partial(_unit_derivatives, full=full, exact_up_to=_EXACT_GROUP), scores
        )
        return jax.tree.map(by_row, *parts)


def groups_at_once(groups: int, length: int) -> int:
    """How many groups to evaluate at once: all, or a power of two."""
    return min(groups, 1 << max(0, (_PAIRS // length**2).bit_length() - 1))
