"""Takes the work that does not depend on the scores out of a coupled loss, to be done once.

A loss over many rows often sorts or ranks its targets, which can cost more than all the rest.
"""

import dataclasses
import functools

import jax
from jax import Array, lax

from jaxboost import jax_compat
from jaxboost.data.groups import groups_at_once
from jaxboost.jax_compat import Jaxpr, PyTree
from jaxboost.objectives.traced_function import Code, TracedFunction

MAX_ROW_MULTIPLE = 8  # an array larger than this many times the scores is not worth keeping


@dataclasses.dataclass(frozen=True)
class Halves:
    """It is equal for losses that compute alike, so that they share compiled code."""

    code: Code
    fixed: Jaxpr = dataclasses.field(
        compare=False
    )  # (captured, y, any mask) → what the rest needs of them
    rest: Jaxpr = dataclasses.field(compare=False)  # (that, f, params, args) → the loss


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundToTargets:
    """The loss of a batch or a group, as a function of (f, params, args)."""

    known: list[Array]
    halves: Halves = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: PyTree) -> Array:
        return jax_compat.run(self.halves.rest)(*self.known, *jax.tree.leaves(arguments))[0]


def bind_batch(loss: TracedFunction, y: PyTree) -> BoundToTargets:
    halves = _halves(loss.code, len(loss.captured) + len(jax.tree.leaves(y)), has_mask=False)
    return BoundToTargets(_of_batch(halves, [*loss.captured, *jax.tree.leaves(y)]), halves)


def bind_groups(loss: TracedFunction, y: PyTree, mask: Array) -> BoundToTargets:
    """With a first axis over the groups, as y [groups, length, ...] and the mask have."""
    halves = _halves(loss.code, len(loss.captured) + len(jax.tree.leaves(y)), has_mask=True)
    return BoundToTargets(_of_groups(halves, loss.captured, [*jax.tree.leaves(y), mask]), halves)


@functools.lru_cache(maxsize=16)
def _halves(code: Code, f_position: int, has_mask: bool) -> Halves:
    shapes = jax_compat.input_shapes(code.jaxpr)
    f = shapes.pop(f_position)
    n_fixed = f_position + has_mask

    def with_f_after_the_mask(*values: Array) -> list[Array]:
        others = [*values[:n_fixed], *values[n_fixed + 1 :]]
        return list(code.run(*others[:f_position], values[n_fixed], *others[f_position:]))

    whole = jax.make_jaxpr(with_f_after_the_mask)(*shapes[:n_fixed], f, *shapes[n_fixed:])
    return Halves(code, *jax_compat.split(whole, n_fixed, MAX_ROW_MULTIPLE * f.size))


@functools.partial(jax.jit, static_argnums=0)
def _of_batch(halves: Halves, given: list[Array]) -> list[Array]:
    return jax_compat.run(halves.fixed)(*given)


@functools.partial(jax.jit, static_argnums=0)
def _of_groups(halves: Halves, captured: list[Array], by_group: list[Array]) -> list[Array]:
    def of_group(own: list[Array]) -> list[Array]:
        return jax_compat.run(halves.fixed)(*captured, *own)

    return lax.map(of_group, by_group, batch_size=groups_at_once(*by_group[-1].shape))
