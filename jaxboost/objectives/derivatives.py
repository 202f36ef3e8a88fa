"""Gives a loss first and second derivatives in both modes, if JAX has a gradient of it at all.

Forward mode cannot pass a custom_vjp, reverse mode cannot pass a while loop, and a hand-written
derivative may have no derivative of its own. A loss is a scalar, so its gradient is enough: the
slope along t is ⟨∇L, t⟩, and the Hessian times t is the gradient of that slope.

Functions here take flat arguments. `argnums` are the positions that are differentiated.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.custom_derivatives import SymbolicZero

from jaxboost import jax_compat
from jaxboost.jax_compat import Jaxpr
from jaxboost.objectives.callbacks import with_working_callbacks

Scalar = Callable[..., Array]
Arrays = Callable[..., Sequence[Array]]
Gradient = Callable[[tuple[int, ...]], Arrays]
"""From `argnums` to the function that gives the gradient in those arguments."""


def differentiable(
    loss: Scalar,
    shapes: Sequence[ShapeDtypeStruct],
    argnums: tuple[int, ...],
    primitives: frozenset[str],
    gradient: Gradient | None = None,
) -> tuple[Scalar, Jaxpr]:
    """The loss with all its derivatives, and a trace of those in `argnums`.

    `primitives` are those that the loss uses. `gradient` replaces autodiff's first derivative.
    """
    has_callbacks = jax_compat.CALLBACK in primitives
    needs_rules = has_callbacks or gradient is not None or jax_compat.CUSTOM_VJP in primitives

    def candidates() -> Iterator[Scalar]:
        if not needs_rules:
            yield loss
        for mode in (jax.grad, jax.jacfwd):
            first = gradient or functools.partial(mode, loss)
            if not has_callbacks:
                yield _with_gradient(loss, first)
            yield _with_gradient(loss, _with_hessian(first, mode))
        for mode in (jax.grad, jax.jacfwd):
            first = gradient or functools.partial(mode, loss)
            yield _with_gradient(loss, _with_hessian(first, None))

    errors = []
    for candidate in candidates():
        try:
            jaxpr = _trace_derivatives(candidate, shapes, argnums)
        except Exception as error:  # JAX has no one type of error for a missing rule
            errors.append(error)
            continue
        if not has_callbacks and jax_compat.CALLBACK in jax_compat.primitive_names(jaxpr):
            # Only a custom_vjp's backward pass has the callback.
            primitives |= {jax_compat.CALLBACK}
            return differentiable(loss, shapes, argnums, primitives, gradient)
        return candidate, jaxpr
    raise errors[-2]  # from the candidate that asks only for `jax.grad`


def _trace_derivatives(
    loss: Scalar, shapes: Sequence[ShapeDtypeStruct], argnums: tuple[int, ...]
) -> Jaxpr:
    def derivatives(*values: Array) -> tuple[Sequence[Array], Sequence[Array]]:
        def gradient(*moved: Array) -> Sequence[Array]:
            changed = dict(enumerate(values)) | dict(zip(argnums, moved, strict=True))
            return jax.grad(loss, argnums)(*changed.values())

        point = [values[i] for i in argnums]
        return jax.jvp(gradient, point, point)

    jaxpr = jax.make_jaxpr(derivatives)(*shapes)
    if jax_compat.REVERSE_ONLY in jax_compat.primitive_names(jaxpr):
        raise TypeError("forward mode cannot pass a custom_vjp")
    if any(map(jax_compat.is_tracer, jaxpr.consts)):
        raise TypeError("a custom derivative rule closes over a traced value")
    return jaxpr


def _with_gradient(loss: Scalar, gradient: Gradient) -> Scalar:
    @jax.custom_jvp
    def value(*values: Array) -> Array:
        return with_working_callbacks(lambda *xs: [loss(*xs)])(*values)[0]

    def rule(values: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        argnums, directions = _moving(tangents)
        result = value(*values)
        slope = _dot(gradient(argnums)(*values), directions) if argnums else 0
        return result, jnp.asarray(slope, result.dtype)

    value.defjvp(rule, symbolic_zeros=True)
    return value


def _with_hessian(gradient: Gradient, mode: Callable[..., Arrays] | None) -> Gradient:
    """`mode` is `jax.grad` or `jax.jacfwd`, or None to take the Hessian as 0."""

    def with_rule(argnums: tuple[int, ...]) -> Arrays:
        @jax.custom_jvp
        def first(*values: Array) -> list[Array]:
            return with_working_callbacks(gradient(argnums))(*values)

        def rule(
            values: Sequence[Array], tangents: Sequence[Array]
        ) -> tuple[list[Array], list[Array]]:
            moving, directions = _moving(tangents)
            result = first(*values)
            if mode is None or not moving:
                return result, [jnp.zeros_like(part) for part in result]

            def slope(*xs: Array) -> Array:
                return _dot(gradient(moving)(*xs[: len(values)]), xs[len(values) :])

            return result, with_working_callbacks(mode(slope, argnums))(*values, *directions)

        first.defjvp(rule, symbolic_zeros=True)
        return first

    return with_rule


def _moving(tangents: Sequence[Array]) -> tuple[tuple[int, ...], list[Array]]:
    argnums = tuple(
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    )
    return argnums, [tangents[i] for i in argnums]


def _dot(first: Sequence[Array], second: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, [jnp.sum(a * b) for a, b in zip(first, second, strict=True)])
