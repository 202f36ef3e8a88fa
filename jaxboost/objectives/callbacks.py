"""Makes `jax.pure_callback` work in a fit, which maps it over rows and may run in float64.

XLA runs a callback on a thread where JAX's x64 mode is off, and JAX would cut its arguments and
results to 32 bits. So 64-bit values cross as pairs of 32-bit words.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost import jax_compat
from jaxboost.jax_compat import Equation, Jaxpr
from jaxboost.objectives.terms import Term, evaluate

_ONE_AT_A_TIME = (None, "sequential", "sequential_unrolled")


def with_working_callbacks(fn: Callable[..., Sequence[Array]]) -> Callable[..., list[Array]]:
    """The same values. Derivative rules around a callback are lost, so differentiate first."""
    return lambda *values: _run(jax.make_jaxpr(fn)(*values), jax.tree.leaves(values))


def _run(jaxpr: Jaxpr, values: Sequence[Array]) -> list[Array]:
    return [term.value for term in evaluate(jaxpr, [Term(x) for x in values], [_rule])]


def _rule(equation: Equation, operands: tuple[Term, ...]) -> list[Array] | None:
    name, values = equation.primitive.name, [operand.value for operand in operands]
    if name == jax_compat.CALLBACK:
        return _call_back(equation, values)
    inner = list(jax_compat.inner_jaxprs(equation))
    if not any(jax_compat.CALLBACK in jax_compat.primitive_names(jaxpr) for jaxpr in inner):
        return None
    if name in (jax_compat.CUSTOM_JVP, jax_compat.CUSTOM_VJP):
        return _run(inner[0], values)

    def rewritten(body: Jaxpr) -> Jaxpr:
        return jax.make_jaxpr(lambda *xs: _run(body, xs))(*jax_compat.input_shapes(body))

    return jax_compat.bind(jax_compat.with_inner_jaxprs(equation, rewritten), values)


def _call_back(equation: Equation, values: list[Array]) -> list[Array]:
    function, vmap_method = jax_compat.callback(equation)
    inputs = [jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype) for x in values]
    outputs = jax_compat.output_shapes(equation)
    x64 = jax_compat.is_x64()

    def row_by_row(*arrays: np.ndarray) -> list[np.ndarray]:
        batch = arrays[0].shape[: arrays[0].ndim - inputs[0].ndim] if arrays else ()
        results = [np.empty(batch + output.shape, output.dtype) for output in outputs]
        for row in np.ndindex(batch):
            parts = function(*(array[(*row, ...)] for array in arrays))
            for result, part in zip(results, parts, strict=True):
                result[row] = part
        return results

    def on_host(*words: Array) -> list[np.ndarray]:
        arrays = [_host_values(x, shape.dtype) for x, shape in zip(words, inputs, strict=True)]
        with jax.enable_x64(x64):
            results = row_by_row(*arrays) if vmap_method in _ONE_AT_A_TIME else function(*arrays)
        return [_host_words(x, shape.dtype) for x, shape in zip(results, outputs, strict=True)]

    words = jax.pure_callback(
        on_host,
        [jax.eval_shape(_words, output) for output in outputs],
        *map(_words, values),
        vmap_method="broadcast_all" if vmap_method in _ONE_AT_A_TIME else vmap_method,
    )
    return [
        lax.bitcast_convert_type(x, output.dtype) if _is_wide(output.dtype) else x
        for x, output in zip(words, outputs, strict=True)
    ]


def _is_wide(dtype: np.dtype) -> bool:
    return dtype in (np.float64, np.int64, np.uint64)


def _words(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32) if _is_wide(jax.typeof(x).dtype) else x


def _host_words(x: object, dtype: np.dtype) -> np.ndarray:
    array = np.array(x, dtype, order="C")
    return array[..., None].view(np.uint32) if _is_wide(dtype) else array


def _host_values(words: Array, dtype: np.dtype) -> np.ndarray:
    array = np.array(words, order="C")
    return array.view(dtype)[..., 0] if _is_wide(dtype) else array
