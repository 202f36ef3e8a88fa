"""Finds where the branches of a function meet.

At such a point autodiff picks each branch separately, and can return a number that is no
derivative at all. The objective then takes the mean of the slopes on either side.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost import jax_compat
from jaxboost.jax_compat import Equation, Jaxpr
from jaxboost.objectives.stabilize import is_positive
from jaxboost.objectives.terms import Term, ancestors, constant, evaluate

_AT_ZERO = {"abs", "sign", "sqrt", "cbrt", "bitcast_convert_type"}  # the last is jnp.signbit
_AT_TIE = {"max", "min", "lt", "le", "gt", "ge", "lt_to", "le_to"}
_AT_WHOLE_NUMBER = {"floor", "ceil"}
_AT_TIED_MAXIMUM = {"reduce_max", "argmax"}
_AT_TIED_MINIMUM = {"reduce_min", "argmin"}
_AT_ANY_TIE = {"sort", "top_k", "cummax", "cummin"}
_ANYWHERE = {"scatter-max", "scatter-min", "reduce_window_max", "reduce_window_min"}
# Behind a stop_gradient, these leave the loss's slope continuous.
_CONTINUOUS = {"abs", "sqrt", "max", "min", "clamp", "reduce_max", "reduce_min", "cummax", "cummin"}


def find_kinks(outputs: Sequence[Term], in_rule: bool = False) -> list[Array]:
    """A flag for each kink that the outputs depend on. It is set if the scores may lie on it."""
    differentiated = set(ancestors(outputs, lambda term: term.operation != "stop_gradient"))
    flags = []
    # The results of one equation share their kinks.
    for term in {(id(x.equation), x.operands): x for x in ancestors(outputs)}.values():
        if term.equation is None or not term.varies:
            continue
        if term.operation in _CONTINUOUS and term not in differentiated:
            continue
        if term.operation in (jax_compat.CUSTOM_JVP, jax_compat.CUSTOM_VJP):
            if not in_rule and not jax_compat.is_logaddexp(term.equation):
                flags += _kinks_of_rule(term.equation, term.operands)
        elif bodies := jax_compat.bodies(term.equation):
            # We do not follow a loop's values, so any point may be on one of its kinks.
            if not in_rule and any(map(_has_kinks, bodies)):
                flags.append(jnp.array(True))
        elif (flag := _at_kink(term.equation, term.operands)) is not None:
            flags.append(jnp.any(flag))
    return flags


def _at_kink(equation: Equation, operands: tuple[Term, ...]) -> Array | None:
    name, x = equation.primitive.name, operands[0].value
    if not operands[0].has_dtype(jnp.floating):
        return None
    if name in _AT_ZERO:
        return None if _never_zero(operands[0]) else x == 0
    if name == "pow" and 0 < constant(operands[1]) < 1:
        return None if _never_zero(operands[0]) else x == 0
    if name in _AT_TIE:
        never_met = any(math.isinf(constant(operand)) for operand in operands)
        return None if never_met else x == operands[1].value
    if name == "clamp":
        low, x, high = (operand.value for operand in operands)
        return (x == low) | (x == high)
    if name in _AT_WHOLE_NUMBER:
        return x == jnp.floor(x)
    if name == "round":
        return x - jnp.floor(x) == 0.5
    if name == "rem":
        return jnp.fmod(x, operands[1].value) == 0
    if name in _AT_TIED_MAXIMUM | _AT_TIED_MINIMUM:
        axes = jax_compat.compared_axes(equation)
        extreme = jnp.max if name in _AT_TIED_MAXIMUM else jnp.min
        return jnp.sum(x == extreme(x, axes, keepdims=True), axes) > 1
    if name in _AT_ANY_TIE and operands[0].varies:
        (axis,) = jax_compat.compared_axes(equation)
        return jnp.diff(jnp.sort(x, axis), axis=axis) == 0
    return jnp.array(True) if name in _ANYWHERE else None


def _never_zero(term: Term) -> bool:
    """Whether the term is positive by construction, as the 1 + r² under a smooth loss's root is."""
    if term.operation != "add":
        return is_positive(term)
    a, b = term.operands
    return is_positive(term) or any(constant(x) > 0 and _is_square(y) for x, y in ((a, b), (b, a)))


def _is_square(term: Term) -> bool:
    if term.operation == "integer_pow" and term.equation is not None:
        return dict(jax_compat.settings(term.equation))["y"] == 2
    return term.operation == "square"


def _kinks_of_rule(equation: Equation, operands: tuple[Term, ...]) -> list[Array]:
    """A function with its own derivative has a kink where that derivative branches."""
    moving = [i for i, x in enumerate(operands) if x.varies and x.has_dtype(jnp.floating)]

    def derivative(*values: Array) -> Sequence[Array]:
        def call(*moved: Array) -> list[Array]:
            changed = dict(enumerate(values)) | dict(zip(moving, moved, strict=True))
            results = jax_compat.bind(equation, list(changed.values()))
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.floating)]

        point = [values[i] for i in moving]
        if equation.primitive.name == jax_compat.CUSTOM_JVP:
            return jax.jvp(call, point, [jnp.ones_like(x) for x in point])[1]
        results, pullback = jax.vjp(call, *point)
        return pullback([jnp.ones_like(x) for x in results])

    jaxpr = jax.make_jaxpr(derivative)(*(operand.value for operand in operands))
    inputs = [Term(operand.value, operand.varies) for operand in operands]
    return find_kinks(evaluate(jaxpr, inputs), in_rule=True)


def _has_kinks(body: Jaxpr) -> bool:
    def flags(*values: Array) -> list[Array]:
        return find_kinks(evaluate(body, [Term(value, varies=True) for value in values]))

    return bool(jax.eval_shape(flags, *jax_compat.input_shapes(body)))
