"""Finds indices that are out of range.

JAX clamps an index that is too large and wraps a negative one. With `f[y]`, either would train on
the wrong class without a word.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxboost import jax_compat
from jaxboost.jax_compat import Equation
from jaxboost.objectives.terms import (
    CASTS,
    REARRANGEMENTS,
    Rule,
    Term,
    ancestors,
    constant,
    source,
    wraps_index,
)

_READS = ("dynamic_slice", "gather")
_ASSEMBLE_INDICES = CASTS | {"broadcast_in_dim", "reshape", "concatenate"}
_ARITHMETIC = {"add", "sub", "mul", "neg", "div", "round", "floor", "select_n", "concatenate"}


class Lookup(NamedTuple):
    """An axis that is indexed by a target."""

    column: int | None  # the target's position among y's leaves, or None if the index is computed
    length: int


def check_constant_index(equation: Equation, operands: tuple[Term, ...]) -> None:
    """A rule that rewrites nothing."""
    if equation.primitive.name != "dynamic_slice":
        return
    for index, (axis, valid) in zip(operands[1:], jax_compat.indexed_axes(equation), strict=True):
        position, length = constant(source(index)), jnp.shape(operands[0].value)[axis]
        if valid == length and (position >= length or position < -length):
            raise IndexError(f"index {position:.0f} is out of range for an axis of length {length}")


def find_lookups(outputs: Sequence[Term]) -> frozenset[Lookup]:
    return frozenset(
        Lookup(source(index).column, length)
        for term in ancestors(outputs)
        if term.equation is not None
        for index, _, length in _target_indices(term.equation, term.operands)
    )


def shift_bad_reads(shift: Array) -> Rule:
    """Adds `shift` to whatever is read out of range. If the loss then changes, the read matters."""

    def rule(equation: Equation, operands: tuple[Term, ...]) -> list[Array] | None:
        indices = list(_target_indices(equation, operands))
        if not indices or not operands[0].has_dtype(jnp.number):
            return None
        (result,) = jax_compat.bind(equation, [operand.value for operand in operands])
        for index, component, length in indices:
            position = _unwrapped(index)
            bad = (position < 0) | (position >= length)
            if equation.primitive.name == "gather":
                bad = jnp.expand_dims(bad[..., component], jax_compat.slice_axes(equation))
            shifted = jnp.nan_to_num(result) + shift.astype(result.dtype)
            result = jnp.where(bad, shifted, result)
        return [result]

    return rule


def _target_indices(
    equation: Equation, operands: tuple[Term, ...]
) -> Iterator[tuple[Term, int, int]]:
    """Each index that comes from a target by arithmetic, its component, and its valid values."""
    if equation.primitive.name not in _READS or jax_compat.clips_indices(equation):
        return
    passable = _ARITHMETIC | CASTS | REARRANGEMENTS
    for component, (_, length) in enumerate(jax_compat.indexed_axes(equation)):
        index = operands[1] if equation.primitive.name == "gather" else operands[1 + component]
        made_from = ancestors([index], lambda term: term.operation in passable)
        if any(term.column is not None for term in made_from):
            yield index, component, length


def _unwrapped(index: Term) -> Array:
    """A negative label is out of range. A computed index, such as y − 1, may wrap on purpose."""
    if index.equation is not None and index.operation in _ASSEMBLE_INDICES:
        return jax_compat.bind(index.equation, [_unwrapped(x) for x in index.operands])[0]
    if wraps_index(index) and source(index).column is not None:
        return index.operands[1].value
    return index.value
