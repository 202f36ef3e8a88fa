"""Freezes a user's function as it is now, in a form that is equal for functions that compute alike.

JAX's own caches go by a function's identity. That would reuse an old trace after a captured value has
changed, and compile again for every new lambda. So each fit traces afresh, passes captured arrays as
arguments, and keys compiled code on a digest of the lowered function and its derivatives.
"""

import dataclasses
import gc
import hashlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, jaxprs_in_params

from jaxboost.objectives.stabilize import Term, evaluate

_SCORES = 1  # the position of f among every traced function's arguments

_ADVICE: dict[type, str] = {
    jax.errors.TracerArrayConversionError: "uses NumPy or SciPy on its arguments. Use jax.numpy or jax.scipy "
    "instead: jnp.log for np.log, and so on. To index a NumPy array by y, wrap it in jnp.asarray",
    jax.errors.TracerBoolConversionError: "uses a Python if, and, or, min or max on its arguments. Use "
    "jnp.where(condition, a, b), &, |, jnp.minimum or jnp.maximum instead",
    jax.errors.ConcretizationTypeError: "needs an argument as a Python number, as float() and math do. Use "
    "jax.numpy instead: jnp.log for math.log, and so on",
    jax.errors.NonConcreteBooleanIndexError: "indexes by a boolean mask. Use jnp.where(mask, x, 0) instead",
}


@dataclasses.dataclass(frozen=True)
class Code:
    digest: str
    outputs: Any  # the result's tree structure
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False)
    primitives: frozenset[str] = dataclasses.field(compare=False)
    has_seams: bool = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    captured: list[Array]
    code: Code = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        return jax.tree.unflatten(self.code.outputs, self._run(arguments)[1:])

    def on_seam(self, *arguments: Any) -> Array:
        """Whether the scores lie exactly where two of the function's branches meet."""
        return self._run(arguments)[0]

    def derivative(
        self, f: Array, direction: Array, of: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """A scalar's value and slope along a direction.

        Forward mode keeps a NaN in the unused branch of a `where` out of it, but cannot pass a custom_vjp.
        """
        if "custom_vjp_call" in self.code.primitives:
            value, gradient = jax.value_and_grad(of)(f)
            return value, jnp.sum(gradient * direction)
        return jax.jvp(of, (f,), (direction,))

    def _run(self, arguments: tuple[Any, ...]) -> list[Array]:
        return jaxpr_as_fun(self.code.jaxpr)(*self.captured, *jax.tree.leaves(arguments))


def trace(
    what: str, fn: Callable[..., Any], *arguments: Any, differentiated: bool = False
) -> Program:
    """`arguments` need only shapes and dtypes. `what` names the function in errors."""
    try:
        return _trace(what, fn, arguments, differentiated)
    except ValueError as error:
        if "verifier" not in str(error):
            raise
    # A live float32 trace of the user's holds a NumPy array that `fn` captures, and JAX gave us its copy.
    jax.clear_caches()
    gc.collect()
    return _trace(what, fn, arguments, differentiated)


def _trace(
    what: str, fn: Callable[..., Any], arguments: tuple[Any, ...], differentiated: bool
) -> Program:
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    try:
        raw, result = jax.make_jaxpr(lambda *arguments: fn(*arguments), return_shape=True)(
            *arguments
        )
    except Exception as error:
        if advice := _ADVICE.get(type(error)):
            raise TypeError(f"The {what} {advice}.") from error
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"The {what} failed: {error}. It was given {_describe(arguments)}.") from error
    seams: list[Array] = []

    def rewritten(captured: list[Array], *arguments: Any) -> list[Array]:
        inputs = [
            Term(x, i == _SCORES)
            for i, argument in enumerate(arguments)
            for x in jax.tree.leaves(argument)
        ]
        outputs = evaluate(raw, captured, inputs, seams)
        if differentiated and not outputs[0].varies:
            raise ValueError(
                f"The {what} does not depend on f, its second argument, so there is nothing to learn."
            )
        return [sum(seams, jnp.zeros((), bool)), *(term.value for term in outputs)]

    captured = [jax.device_put(np.array(c)) if isinstance(c, np.ndarray) else c for c in raw.consts]
    jaxpr = jax.make_jaxpr(rewritten)(captured, *arguments)
    code = Code(
        "", jax.tree.structure(result), jaxpr, frozenset(_primitives(jaxpr.jaxpr)), bool(seams)
    )
    run = _with_derivatives if differentiated else Program.__call__
    jitted = jax.jit(
        lambda captured, *arguments: run(Program(captured, code), *arguments), keep_unused=True
    )
    return Program(
        captured, dataclasses.replace(code, digest=digest(jitted.lower(captured, *arguments)))
    )


def digest(lowered: jax.stages.Lowered) -> str:
    text = lowered.as_text()
    # The text does not say which Python function a callback runs.
    return (
        f"callback {uuid.uuid4()}"
        if "callback" in text
        else hashlib.sha256(text.encode()).hexdigest()
    )


def _with_derivatives(program: Program, y: Any, f: Array, *rest: Any) -> Any:
    """Brings custom derivative rules into the digest, and has them read their captured values now."""

    def slope(f: Array) -> Array:
        return program.derivative(f, f, lambda f: program(y, f, *rest))[1]

    return program(y, f, *rest), program.on_seam(y, f, *rest), jax.jvp(slope, (f,), (f,))


def _primitives(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(inner)


def _describe(arguments: tuple[Any, ...]) -> str:
    y, f = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", arguments[:2])
    return f"y = {y} and f = {f} (n_outputs sets f's shape; f[y] needs integer labels)"
