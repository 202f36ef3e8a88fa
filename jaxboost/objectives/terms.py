"""Evaluates a jaxpr while recording how each value was made, so that rules can rewrite it."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost import jax_compat
from jaxboost.jax_compat import Equation, Jaxpr, Literal, Variable

CASTS = frozenset({"convert_element_type", "copy"})
REARRANGEMENTS = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "rev", "split", "unstack"}
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Term:
    """A value, with the primitive and operands that made it. An input has neither."""

    value: Array
    varies: bool = False  # whether it changes with the scores f
    column: int | None = None  # for an input that is a target: its position among y's leaves
    operation: str = ""
    operands: tuple["Term", ...] = ()
    equation: Equation | None = None

    def has_dtype(self, kind: type) -> bool:
        return jnp.issubdtype(jax.typeof(self.value).dtype, kind)


Rule = Callable[[Equation, tuple[Term, ...]], list[Array] | None]
"""Computes an equation's results in its own way, or returns None to leave the equation alone."""


def evaluate(
    jaxpr: Jaxpr,
    inputs: Sequence[Term],
    rules: Sequence[Rule] = (),
    constants: Sequence[Array] | None = None,
) -> list[Term]:
    """The outputs, with calls and conditionals inlined. The first rule that applies is used."""
    if constants is None:
        constants = [_copied(constant) for constant in jaxpr.consts]
    terms = dict(zip(jaxpr.constvars, map(Term, constants), strict=True))
    terms |= dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Variable | Literal) -> Term:
        return Term(_copied(variable.val)) if isinstance(variable, Literal) else terms[variable]

    for equation in jaxpr.eqns:
        operands = tuple(map(read, equation.invars))
        if (body := jax_compat.called_jaxpr(equation)) is not None:
            results = evaluate(body, operands, rules)
        elif branches := jax_compat.branches(equation):
            results = _select_branch(branches, operands[0], operands[1:], rules)
        else:
            results = _apply(equation, operands, rules)
        terms |= dict(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(equation: Equation, operands: tuple[Term, ...], rules: Sequence[Rule]) -> list[Term]:
    for rule in rules:
        if (values := rule(equation, operands)) is not None:
            break
    else:
        values = jax_compat.bind(equation, [operand.value for operand in operands])
    name = equation.primitive.name
    varies = name != "stop_gradient" and any(operand.varies for operand in operands)
    return [Term(value, varies, None, name, operands, equation) for value in values]


def _select_branch(
    branches: Sequence[Jaxpr], index: Term, operands: Sequence[Term], rules: Sequence[Rule]
) -> list[Term]:
    """Evaluates every branch and selects one, as `vmap` would."""

    def guarded(term: Term, branch: int) -> Term:
        # Keeps a NaN in an unused branch out of the gradient.
        if not term.has_dtype(jnp.floating) or not jax_compat.is_tracer(term.value):
            return term
        value = jnp.where(index.value == branch, term.value, lax.stop_gradient(term.value))
        return Term(value, term.varies, None, "copy", (term,))

    def selected(cases: tuple[Term, ...]) -> Term:
        value = lax.select_n(index.value, *(case.value for case in cases))
        varies = any(term.varies for term in (index, *cases))
        return Term(value, varies, None, "select_n", (index, *cases))

    outputs = [
        evaluate(jaxpr, [guarded(term, branch) for term in operands], rules)
        for branch, jaxpr in enumerate(branches)
    ]
    return [selected(cases) for cases in zip(*outputs, strict=True)]


def _copied(value: Array) -> Array:
    """The user may change an array in place after it has been traced."""
    return value.copy() if isinstance(value, np.ndarray) else value


def ancestors(
    terms: Sequence[Term], through: Callable[[Term], bool] = lambda term: True
) -> Iterator[Term]:
    """The terms and all that they were made from, going on only past those that are `through`."""
    seen, pending = set(), list(terms)
    while pending:
        term = pending.pop()
        if term not in seen:
            seen.add(term)
            yield term
            if through(term):
                pending.extend(term.operands)


def constant(term: Term) -> float:
    """The term's value if it is a literal number, or else NaN."""
    if term.operation in CASTS:
        return constant(term.operands[0])
    value = term.value
    if term.operation or jax_compat.is_tracer(value) or np.ndim(value) or not np.isrealobj(value):
        return math.nan
    return float(value)


def source(term: Term) -> Term:
    """Where the values came from, before casts, reshapes and the wrapping of negative indices."""
    while True:
        if term.operation in CASTS | REARRANGEMENTS:
            term = term.operands[0]
        elif wraps_index(term):
            term = term.operands[1]
        else:
            return term


def wraps_index(term: Term) -> bool:
    """Whether it is where(i < 0, i + n, i), which JAX applies to every index i."""
    if term.operation != "select_n" or len(term.operands) != 3:
        return False
    negative, _, shifted = term.operands
    return (
        negative.operation == "lt"
        and shifted.operation == "add"
        and (constant(negative.operands[1]) == 0 and term.has_dtype(jnp.integer))
    )
