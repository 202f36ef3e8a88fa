"""Losses whose rows interact, within groups or over the whole batch.

The Hessian's diagonal comes from its products with P probe vectors. Row i belongs to probe i mod P,
with a random sign. That is exact for a unit of up to P rows, and unbiased for a longer one (Bekas,
Kokiopoulou and Saad, 2007).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.objective import Objective, PyTree
from jaxboost.data.groups import groups_at_once
from jaxboost.objectives.hoisting import BoundToTargets
from jaxboost.objectives.rows import perturbation, random_signs, seed_of
from jaxboost.objectives.tracing import TracedFunction

PROBES = 16
EXACT_ESTIMATE_ROWS = 8  # where an estimate will do, a longer unit gets one probe, new each round
# The longest units that get one probe for each row.
EXACT_GROUP_ROWS = 64
EXACT_BATCH_ROWS = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchObjective(Objective):
    """The user's function sees all the rows at once, and none of the padding."""

    loss: TracedFunction
    on_targets: BoundToTargets  # the same, given y
    n_rows: int = dataclasses.field(metadata={"static": True})

    @property
    def has_kinks(self) -> bool:
        return self.loss.has_kinks

    def losses(self, scores: Array) -> Array:
        return self._batch_loss(scores[:, : self.n_rows].T)[None]

    def autodiff(self, scores: Array, hessian: str, key: Array | None) -> tuple[Array, Array]:
        def padded(by_row: Array) -> Array:
            padding = [(0, scores.shape[1] - self.n_rows)] + [(0, 0)] * (by_row.ndim - 1)
            return jnp.moveaxis(jnp.pad(by_row, padding), 0, -1)

        f = scores[:, : self.n_rows].T
        g, h = _unit_derivatives(
            self._batch_loss, self.loss.has_kinks, f, hessian, key, EXACT_BATCH_ROWS
        )
        return padded(g), padded(h)

    def _batch_loss(self, f: Array) -> Array:
        return self.on_targets(f, self.params, self.args)


class LengthBucket(NamedTuple):
    """See `data.groups.GroupLayout`."""

    rows: Array  # int32[groups, length]
    mask: Array  # bool[groups, length]
    loss: TracedFunction
    on_targets: BoundToTargets  # the same, given each group's y and mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupObjective(Objective):
    unit_weight: Array
    buckets: tuple[LengthBucket, ...]
    position: Array  # int32[rows]: each row's place in the buckets, flattened and joined
    unit_of_row: Array  # int32[rows]

    @property
    def has_kinks(self) -> bool:
        return any(bucket.loss.has_kinks for bucket in self.buckets)

    def losses(self, scores: Array) -> Array:
        losses = jnp.concatenate(self._each_group(lambda loss, _, f: loss(f), scores))
        is_group = jnp.concatenate([bucket.mask[:, 0] for bucket in self.buckets])
        return jnp.where(is_group, losses, 0)

    def autodiff(self, scores: Array, hessian: str, key: Array | None) -> tuple[Array, Array]:
        def by_row(*buckets: Array) -> Array:
            joined = jnp.concatenate([bucket.reshape(-1, *bucket.shape[2:]) for bucket in buckets])
            return jnp.moveaxis(joined[self.position], 0, -1)

        derivatives = functools.partial(
            _unit_derivatives, hessian=hessian, key=key, exact_rows=EXACT_GROUP_ROWS
        )
        return jax.tree.map(by_row, *self._each_group(derivatives, scores))

    def mean(self, losses: Array) -> Array:
        return self.total(losses) / self.kernels.total(self.unit_weight)

    def _each_group(self, function: Callable[..., PyTree], scores: Array) -> list[PyTree]:
        """For each bucket, function(loss, has_kinks, f [length, outputs]) of each of its groups."""

        def on_group(has_kinks: bool, group: tuple[Array, Array, BoundToTargets]) -> PyTree:
            rows, mask, on_targets = group

            def loss(f: Array) -> Array:
                return on_targets(jnp.where(mask[:, None], f, 0), self.params, self.args)

            return function(loss, has_kinks, scores.T[rows])

        return [
            lax.map(
                functools.partial(on_group, loss.has_kinks),
                (rows, mask, on_targets),
                batch_size=groups_at_once(*rows.shape),
            )
            for rows, mask, loss, on_targets in self.buckets
        ]


def _unit_derivatives(
    loss: Callable[[Array], Array],
    has_kinks: bool,
    f: Array,
    hessian: str,
    key: Array | None,
    exact_rows: int,
) -> tuple[Array, Array]:
    """g [rows, outputs], and h [rows, outputs] or [rows, outputs, outputs], for one unit."""
    rows, outputs = f.shape
    probes, row = rows if rows <= exact_rows else PROBES, jnp.arange(rows)[:, None]
    seed = jnp.uint32(0)
    if hessian == "estimate" and rows > EXACT_ESTIMATE_ROWS and key is not None:
        probes, seed = 1, seed_of(key)
    if has_kinks:
        # Rows in one leaf tie, so they are moved a little to either side, each by its own amount.
        step = perturbation(f) * (1 + (row + jnp.arange(outputs)) % 64).astype(f.dtype)
        g, hessian_times = jax.linearize(jax.grad(loss), f + step)
        g = (g + jax.grad(loss)(f - step)) / 2
    else:
        g, hessian_times = jax.linearize(jax.grad(loss), f)
    sign = random_signs(row, seed, f.dtype)

    def column(axis: Array) -> Array:
        def add(probe: Array, h: Array) -> Array:
            probed = row % probes == probe
            return jnp.where(probed, sign * hessian_times(probed * sign * axis), h)

        return lax.fori_loop(0, probes, add, jnp.zeros_like(f), unroll=probes == 1)

    blocks = jnp.moveaxis(lax.map(column, jnp.eye(outputs, dtype=f.dtype)), 0, 1)
    if hessian == "full":
        return g, (blocks + blocks.mT) / 2
    return g, jnp.diagonal(blocks, axis1=1, axis2=2)
