"""Lets a boolean target serve both as a truth value and as a number.

JAX refuses `-y` and `f[y]` on a boolean, and makes `y + y` an or. So the user's function is traced
with integers 0 and 1. That leaves two things to put right: `~y`, and `y` used as a mask.
"""

from collections.abc import Collection

import jax.numpy as jnp
from jax import Array

from jaxboost import jax_compat
from jaxboost.jax_compat import Equation, Jaxpr
from jaxboost.objectives.terms import Rule, Term, ancestors, constant, source

# These give a truth value if all their operands are truth values.
_LOGICAL = {"not", "and", "or", "xor", "mul", "min", "max", "concatenate", "stack", "pad"}
_LOGICAL |= {"reduce_and", "reduce_or", "reduce_min", "reduce_max", "cummin", "cummax"}
_MOVE_VALUES = {"gather", "dynamic_slice", "stop_gradient", "tile"}
_REMEDY = "Write jnp.logical_not(y) in place of ~y."


def boolean_rule(columns: Collection[int]) -> Rule:
    """`columns` are the positions of the boolean targets among y's leaves."""

    def is_derived(term: Term) -> bool:
        made_from = ancestors([term], lambda term: term.has_dtype(jnp.integer))
        return any(ancestor.column in columns for ancestor in made_from)

    def is_truth_value(term: Term) -> bool:
        term = source(term)
        if term.column in columns or term.has_dtype(jnp.bool_) or constant(term) in (0, 1):
            return True
        if term.operation in _MOVE_VALUES:
            return is_truth_value(term.operands[0])
        if term.operation == "select_n":
            return all(map(is_truth_value, term.operands[1:]))
        if term.operation == "sub" and constant(term.operands[0]) == 1:
            return is_truth_value(term.operands[1])
        return term.operation in _LOGICAL and all(map(is_truth_value, term.operands))

    def rule(equation: Equation, operands: tuple[Term, ...]) -> list[Array] | None:
        name = equation.primitive.name
        if name == "not" and operands[0].has_dtype(jnp.integer):
            (x,) = operands
            if not is_derived(x):
                return [x.value ^ jnp.full_like(x.value, -1)]
            if not is_truth_value(x):
                raise TypeError(
                    f"~ is applied to a number that was computed from a boolean target. {_REMEDY}"
                )
            return [x.value ^ jnp.ones_like(x.value)]
        if name == "gather" or name.startswith("scatter"):
            index = operands[1]
            if _could_be_mask(equation, operands) and is_derived(index) and is_truth_value(index):
                raise TypeError(
                    "A boolean target is used as a mask, as in f[y], which JAX cannot trace. "
                    "Write jnp.where(y, f, 0) instead."
                )
        return None

    return rule


def _could_be_mask(equation: Equation, operands: tuple[Term, ...]) -> bool:
    """Whether the index is as long as the axis that it reads. Two entries are a table by class."""
    (_, length), *others = jax_compat.indexed_axes(equation) or [(0, 0)]
    return not others and length > 2 and jnp.shape(operands[1].value)[:1] == (length,)


def check_all_rewritten(jaxpr: Jaxpr) -> None:
    """The rule leaves no ~ on integers where it can reach."""
    for equation in jax_compat.all_equations(jaxpr):
        if equation.primitive.name != "not":
            continue
        if jax_compat.output_shapes(equation)[0].dtype != bool:
            raise TypeError(
                "~ is used inside a loop or a custom derivative rule, where a boolean target is "
                f"the integer 0 or 1. {_REMEDY}"
            )
