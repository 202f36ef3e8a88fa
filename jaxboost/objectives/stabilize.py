"""Re-evaluates a traced function so as to step round two traps of autodiff.

Overflow: the logarithm of anything built from exponentials, such as log(cosh r) or log(1 + eᶠ), is
computed without forming them.

Seams: where two branches of an `abs`, `max` or `where` meet, autodiff picks each branch separately
and can return a number that is no derivative at all. The evaluation reports such points.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal

from jaxboost.objectives import stable

_BRANCH_AT_ZERO = {"abs", "sign", "sqrt"}
_BRANCH_AT_TIE = {"max", "min", "lt", "le", "gt", "ge"}
_REDUCTIONS: dict[str, Any] = {"reduce_sum": jnp.add, "reduce_max": jnp.maximum}
_MOST_UNROLLED = 16
_KEEP_VALUES = {"convert_element_type", "copy"}


@dataclasses.dataclass(frozen=True)
class Term:
    value: Any
    varies: bool = False  # with the scores
    operation: str = ""
    operands: tuple["Term", ...] = ()


def evaluate(
    jaxpr: ClosedJaxpr, consts: Sequence[Any], inputs: Sequence[Term], seams: list[Array]
) -> list[Term]:
    """The outputs. Appends to `seams` a flag for each branch, set if the scores lie exactly on it."""
    terms = dict(zip(jaxpr.jaxpr.constvars, map(Term, consts), strict=True))
    terms |= dict(zip(jaxpr.jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Term:
        return Term(_unshared(var.val)) if isinstance(var, Literal) else terms[var]

    for equation in jaxpr.jaxpr.eqns:
        name, operands = equation.primitive.name, tuple(map(read, equation.invars))
        if name == "custom_jvp_call" and _is_logaddexp(equation):
            results = [
                Term(
                    stable.logaddexp(*(o.value for o in operands)), any(o.varies for o in operands)
                )
            ]
        elif name == "jit":
            inner = equation.params["jaxpr"]
            results = evaluate(inner, [_unshared(const) for const in inner.consts], operands, seams)
        else:
            varies = any(operand.varies for operand in operands) and name != "stop_gradient"
            if varies and (seam := _seam(name, operands)) is not None:
                seams.append(jnp.any(seam))
            results = [Term(value, varies, name, operands) for value in _apply(equation, operands)]
        terms |= dict(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.jaxpr.outvars]


def _unshared(value: Any) -> Any:
    """JAX remembers the precision in which a NumPy array was traced, for as long as any trace holds it."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _apply(equation: Any, operands: tuple[Term, ...]) -> list[Any]:
    primitive, dtype = (
        equation.primitive,
        equation.outvars[0].aval.dtype if equation.outvars else None,
    )
    if (
        primitive.name in ("log", "log1p")
        and _is_exponential(operands[0])
        and (log := _log_of(operands[0]))
    ):
        return [(log() if primitive.name == "log" else stable.softplus(log())).astype(dtype)]
    shape: Any = (
        np.shape(operands[0].value)
        if primitive.name in _REDUCTIONS and equation.params["axes"]
        else ()
    )
    if len(shape) == 1 and 0 < shape[0] <= _MOST_UNROLLED and operands[0].varies:
        # Term by term, a sum over a row's outputs fuses with its neighbours and is many times faster.
        result = functools.reduce(
            _REDUCTIONS[primitive.name], [operands[0].value[k] for k in range(shape[0])]
        )
        return [_computed_once(result) if primitive.name == "reduce_max" else result]
    values = primitive.bind(
        *(operand.value for operand in operands), **primitive.get_bind_params(equation.params)
    )
    return values if primitive.multiple_results else [values]


def _computed_once(x: Array) -> Array:
    """x itself. XLA would repeat cheap work for each output that reads it, but it does not repeat a division."""
    return (
        x / jax.lax.stop_gradient(jnp.where(jnp.isnan(x), x, 1))
        if jnp.issubdtype(x.dtype, jnp.floating)
        else x
    )


def _seam(name: str, operands: tuple[Term, ...]) -> Array | None:
    # logsumexp holds branches that are never met: max(−∞, ·), and abs and sign of a sum of exponentials.
    if any(math.isinf(_constant(o)) for o in operands) or (
        name in ("abs", "sign") and _is_positive(operands[0])
    ):
        return None
    if name in _BRANCH_AT_ZERO | _BRANCH_AT_TIE and jnp.issubdtype(
        jnp.result_type(operands[0].value), jnp.floating
    ):
        return jnp.equal(operands[0].value, operands[1].value if name in _BRANCH_AT_TIE else 0)
    return None


def _is_positive(term: Term) -> bool:
    return term.operation == "exp" or (
        term.operation in {"reduce_sum"} | _KEEP_VALUES and _is_positive(term.operands[0])
    )


def _is_exponential(term: Term, depth: int = 4) -> bool:
    """Whether it holds an exponential that can overflow. exp(−|x|) is the user's own guard against that."""
    if term.operation == "exp":
        (power,) = term.operands
        return not (power.operation == "neg" and power.operands[0].operation == "abs")
    if depth and term.operation in {"add", "sub", "mul", "div"} | _KEEP_VALUES:
        return any(_is_exponential(operand, depth - 1) for operand in term.operands)
    return term.operation in ("cosh", "logistic")


def _constant(term: Term) -> float:
    """Its value if it is a literal number, else NaN."""
    if term.operation in _KEEP_VALUES:
        return _constant(term.operands[0])
    known = (
        not isinstance(term.value, jax.core.Tracer)
        and np.ndim(term.value) == 0
        and np.isrealobj(term.value)
    )
    return float(term.value) if known else math.nan


def _log_of(term: Term) -> Callable[[], Any] | None:
    """A safe way to compute the logarithm of a term that is positive by construction, if it is."""
    name, operands = term.operation, term.operands
    if _constant(term) > 0:
        return lambda: math.log(_constant(term))
    if name in _LOG_OF_FUNCTION:
        return lambda: _LOG_OF_FUNCTION[name](operands[0].value)
    if name in _KEEP_VALUES:
        return _log_of(operands[0])
    if name == "sub" and _constant(operands[0]) == 1 and (log := _log_of_complement(operands[1])):
        return log
    if (
        name in _LOG_OF_PAIR
        and (first := _log_of(operands[0]))
        and (second := _log_of(operands[1]))
    ):
        return lambda: _LOG_OF_PAIR[name](first(), second())
    return None


def _log_of_complement(term: Term) -> Callable[[], Any] | None:
    """log(1 − p), for p = sigmoid(x) or p = 1 / (1 + u)."""
    if term.operation == "logistic":
        return lambda: -stable.softplus(term.operands[0].value)
    if (
        term.operation == "div"
        and _constant(term.operands[0]) == 1
        and term.operands[1].operation == "add"
    ):
        one, u = sorted(term.operands[1].operands, key=lambda operand: _constant(operand) != 1)
        if _constant(one) == 1 and (log := _log_of(u)):
            return lambda: -stable.softplus(-log())
    return None


def _is_logaddexp(equation: Any) -> bool:
    source = equation.params["call_jaxpr"].jaxpr.debug_info
    return (
        source.func_name == "logaddexp"
        and Path(jax.__file__).parent in Path(source.func_filename or "").parents
    )


_LOG_OF_FUNCTION: dict[str, Callable[[Any], Any]] = {
    "exp": lambda x: x,
    "cosh": stable.log_cosh,
    "logistic": lambda x: -stable.softplus(-x),
}
_LOG_OF_PAIR: dict[str, Callable[[Any, Any], Any]] = {
    "add": jnp.logaddexp,
    "mul": jnp.add,
    "div": jnp.subtract,
}
