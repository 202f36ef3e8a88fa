"""What jaxboost needs of JAX that carries no promise of stability.

That is the form of a jaxpr, the parameters of its primitives, debug information and XLA's flags.
Other modules know only the names of primitives. Tested on JAX 0.10.2 and 0.12.2.
"""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array, lax
from jax._src import config
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import PyTreeDef

# XLA's older CPU emitters compile twice as fast. Only their scatters, which the pure JAX kernels
# use, run slower. JAX 0.12 has no such option; drop this when 0.10 is no longer supported.
FAST_COMPILE_OPTIONS: dict[str, str | bool] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)

GPU_OPTIONS: dict[str, Any] = {
    # Tuning picks kernels by timing them, so a sum's order could change from run to run.
    "xla_gpu_autotune_level": 0,
    # Any two kernels in a row then take one launch, as a CUDA graph.
    "xla_gpu_graph_min_graph_size": 2,
}

Jaxpr: TypeAlias = core.ClosedJaxpr
Equation: TypeAlias = core.JaxprEqn
Literal: TypeAlias = core.Literal
Variable: TypeAlias = core.Var
PyTree: TypeAlias = Any

CUSTOM_JVP = "custom_jvp_call"
CUSTOM_VJP = "custom_vjp_call"
CALLBACK = "pure_callback"
# What forward mode leaves behind a custom_vjp. It can be transposed, but not evaluated.
REVERSE_ONLY = "custom_lin"

_UNOPTIMISED = "jax_disable_most_optimizations"
_JAX_FOLDER = str(Path(jax.__file__).parent / "_src")
_RULE_PARAMS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def has_scalar_log() -> bool:
    """Whether XLA takes float64 logarithms one at a time. That of JAX 0.12 vectorises them."""
    return jax.__version_info__ < (0, 12) and default_device().platform == "cpu"


def is_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def make_jaxpr(fn: Callable[..., PyTree], *arguments: PyTree) -> tuple[Jaxpr, PyTreeDef]:
    """A fresh trace of `fn`, and the structure of its result.

    JAX remembers its conversion of a NumPy array to 32 or 64 bits for as long as any trace holds
    the result, and reuses it in the other mode too. So a user's own float32 trace would corrupt our
    float64 one, and the reverse. We drop those conversions, and trace again if one was stale.
    """

    def trace() -> tuple[Jaxpr, PyTreeDef, bool]:
        jaxpr, shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*arguments)
        arrays = [x for x in _all_constants(jaxpr) if isinstance(x, np.ndarray)]
        for array in arrays:
            _forget_conversion(array)
        width = 8 if is_x64() else 4
        other_mode = any(x.dtype.kind in "fi" and x.dtype.itemsize != width for x in arrays)
        return jaxpr, jax.tree.structure(shapes), other_mode

    jaxpr, structure, maybe_stale = trace()
    if maybe_stale:
        # The default device is part of the key of JAX's caches, so jitted parts are traced anew.
        with jax.default_device(jax.local_devices()[0]):
            jaxpr, structure, _ = trace()
    return jaxpr, structure


def _forget_conversion(array: np.ndarray) -> None:
    """Tells jaxlib that the array has died, through the weak reference by which it remembers it."""
    for reference in weakref.getweakrefs(array):
        callback = reference.__callback__
        if type(callback).__module__ == "nanobind":
            callback(reference)


def _all_constants(jaxpr: Jaxpr) -> Iterator[object]:
    yield from jaxpr.consts
    for equation in jaxpr.eqns:
        for inner in inner_jaxprs(equation):
            yield from _all_constants(inner)


def run(jaxpr: Jaxpr) -> Callable[..., list[Array]]:
    return core.jaxpr_as_fun(jaxpr)


def keep_outputs(jaxpr: Jaxpr, positions: Sequence[int]) -> Jaxpr:
    """The same inputs, and only the work that these outputs need."""
    used = [i in positions for i in range(len(jaxpr.outvars))]
    return Jaxpr(dce_jaxpr(jaxpr.jaxpr, used, instantiate=True)[0], jaxpr.consts)


def split(jaxpr: Jaxpr, n_fixed: int, max_size: int) -> tuple[Jaxpr, Jaxpr]:
    """The part that needs only the first `n_fixed` inputs, and the rest.

    The rest takes the first part's results and then the other inputs. It computes for itself any
    array of more than `max_size` entries.
    """
    known = {*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars[:n_fixed]}
    first = []
    for equation in jaxpr.eqns:
        if not equation.effects and all(
            isinstance(x, Literal) or x in known for x in equation.invars
        ):
            known.update(equation.outvars)
            first.append(equation)

    needed = dict.fromkeys(jaxpr.jaxpr.outvars)
    rest: list[Equation] = []
    for equation in reversed(jaxpr.eqns):
        is_large = any(shape.size > max_size for shape in output_shapes(equation))
        if needed.keys() & equation.outvars and (
            is_large or not known.issuperset(equation.outvars)
        ):
            known.difference_update(equation.outvars)
            needed |= dict.fromkeys(x for x in equation.invars if not isinstance(x, Literal))
            rest.insert(0, equation)
    passed = [x for x in needed if x in known]

    def part(inputs: list[Variable], equations: list[Equation], outputs: list[Variable]) -> Jaxpr:
        def run_equations(*values: Array) -> list[Array]:
            value_of = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))
            value_of |= zip(inputs, values, strict=True)
            for equation in equations:
                operands = [
                    x.val if isinstance(x, Literal) else value_of[x] for x in equation.invars
                ]
                value_of |= zip(equation.outvars, bind(equation, operands), strict=True)
            return [value_of[x] for x in outputs]

        return jax.make_jaxpr(run_equations)(*map(_shape, inputs))

    inputs, outputs = list(jaxpr.jaxpr.invars), list(jaxpr.jaxpr.outvars)
    return part(inputs[:n_fixed], first, passed), part(passed + inputs[n_fixed:], rest, outputs)


def input_shapes(jaxpr: Jaxpr) -> list[jax.ShapeDtypeStruct]:
    return [_shape(variable) for variable in jaxpr.invars]


def output_shapes(equation: Equation) -> list[jax.ShapeDtypeStruct]:
    return [_shape(variable) for variable in equation.outvars]


def _shape(variable: Variable | Literal) -> jax.ShapeDtypeStruct:
    aval: Any = variable.aval
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def bind(equation: Equation, values: Sequence[Array]) -> list[Array]:
    """Applies the equation's primitive to new operands."""
    primitive = equation.primitive
    results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def as_jaxpr(value: object) -> Jaxpr | None:
    """A parameter of an equation as a jaxpr, if it is one."""
    if isinstance(value, Jaxpr):
        return value
    return Jaxpr(value, ()) if isinstance(value, core.Jaxpr) else None


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    for parameter in equation.params.values():
        for value in parameter if isinstance(parameter, tuple) else (parameter,):
            if (jaxpr := as_jaxpr(value)) is not None:
                yield jaxpr


def with_inner_jaxprs(equation: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """The equation with each body or branch changed to another of the same signature."""

    def changed(value: object) -> object:
        if isinstance(value, Jaxpr):
            return change(value)
        return tuple(map(changed, value)) if type(value) is tuple else value

    return equation.replace(params={key: changed(x) for key, x in equation.params.items()})


def all_equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Those of loops, branches and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def primitive_names(jaxpr: Jaxpr) -> set[str]:
    return {equation.primitive.name for equation in all_equations(jaxpr)}


def called_jaxpr(equation: Equation) -> Jaxpr | None:
    """The body of a plain call, which `jax.jit` and `jax.checkpoint` are."""
    if equation.primitive.name in ("jit", "remat2", "closed_call", "eval_jaxpr"):
        return next(inner_jaxprs(equation))
    return None


def branches(equation: Equation) -> tuple[Jaxpr, ...]:
    """The branches of a `lax.cond` or `lax.switch`, if it is safe to evaluate them all."""
    if equation.primitive.name != "cond" or "branches_platforms" in equation.params:
        return ()
    jaxprs = equation.params["branches"]
    unsafe = any(primitive_names(jaxpr) & {CALLBACK, "while"} for jaxpr in jaxprs)
    return () if unsafe or equation.effects else jaxprs


def bodies(equation: Equation) -> list[Jaxpr]:
    """The jaxprs that compute the result of a loop or a conditional."""
    if equation.primitive.name == "while":
        return [equation.params["body_jaxpr"]]
    return list(inner_jaxprs(equation)) if equation.primitive.name in ("scan", "cond") else []


def settings(equation: Equation) -> list[tuple[str, object]]:
    """The equation's parameters in a fixed order, without its derivative rules."""
    return [item for item in sorted(equation.params.items()) if item[0] not in _RULE_PARAMS]


def library_rule(equation: Equation) -> str | None:
    """The name of a custom_jvp's rule, if JAX itself defines that rule."""
    source = equation.params["jvp_jaxpr_fun"].debug_info
    file = source.func_filename or ""
    # `defjvps` wraps the user's rules in a function of JAX's.
    if file.startswith(_JAX_FOLDER) and not file.endswith("custom_derivatives.py"):
        return source.func_name
    return None


def is_logaddexp(equation: Equation) -> bool:
    return equation.primitive.name == CUSTOM_JVP and library_rule(equation) == "_logaddexp_jvp"


def jvp_rule(equation: Equation) -> Jaxpr:
    """Traces a custom_jvp's rule. JAX keeps this trace, which fixes the values the rule reads."""
    inputs = len(equation.invars) - equation.params["num_consts"]
    jaxpr, constants, _ = equation.params["jvp_jaxpr_fun"].call_wrapped(*[False] * inputs)
    return Jaxpr(jaxpr, constants)


def callback(equation: Equation) -> tuple[Callable[..., Sequence[Array]], str | None]:
    """A pure_callback's function of flat arguments, and its `vmap_method`."""
    return equation.params["callback"], equation.params["vmap_method"]


def compared_axes(equation: Equation) -> tuple[int, ...]:
    """The axes along which a reduction, a running extreme or a sort works."""
    params = equation.params
    if "axes" in params:
        return tuple(params["axes"])
    return (params.get("axis", params.get("dimension", -1)),)


def indexed_axes(equation: Equation) -> list[tuple[int, int]]:
    """For each component of the index of a read or a scatter: its axis, and its valid values."""
    shape, params = _shape(equation.invars[0]).shape, equation.params
    if equation.primitive.name == "dynamic_slice":
        axes: Sequence[int] = range(len(shape))
    elif equation.primitive.name == "gather":
        axes = params["dimension_numbers"].start_index_map
    else:
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
    sizes = params.get("slice_sizes", [1] * len(shape))
    return [(axis, shape[axis] - sizes[axis] + 1) for axis in axes]


def slice_axes(equation: Equation) -> tuple[int, ...]:
    """The axes of a gather's result that run within a slice, and not over the indices."""
    return equation.params["dimension_numbers"].offset_dims


def clips_indices(equation: Equation) -> bool:
    return equation.params.get("mode") == lax.GatherScatterMode.CLIP


def fills_with_a_number(equation: Equation) -> bool:
    """Whether a read out of range gives a number of the user's choice, and not NaN."""
    fill = equation.params.get("fill_value")
    return fill is not None and not np.isnan(fill)


def default_device() -> jax.Device:
    chosen = jax.default_device.value  # a device, a platform's name or None
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_accelerator() -> bool:
    return default_device().platform != "cpu"


def kept_apart(results: PyTree) -> PyTree:
    """Tells XLA not to inline the jitted call that has just given these results."""
    return set_xla_metadata(results, inlineable="false")


def code_digest(lowered: jax.stages.Lowered) -> tuple[str, bool]:
    """A digest of what a function computes, and whether it also calls Python, which that omits."""
    text = lowered.as_text()
    return hashlib.sha256(text.encode()).hexdigest(), "callback" in text


def compiler_options(scatters_much: bool) -> dict[str, Any]:
    """For JAX's default device."""
    if on_accelerator():
        return GPU_OPTIONS
    return {
        "xla_cpu_prefer_vector_width": 512,
        # YNNPACK's sums over a short axis, such as a row's outputs, are slower than XLA's own.
        "xla_cpu_experimental_ynn_fusion_type": "",
        # These two take a third off the compile time, and the stages' simple loops run as fast.
        "xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1,
        "xla_backend_optimization_level": 0 if jax.config.values[_UNOPTIMISED] else 1,
    } | ({} if scatters_much else FAST_COMPILE_OPTIONS)


def compile_lowered(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    """JAX's persistent cache skips by default what compiles in under a second, as each stage does.

    A fit needs several, so they are all stored, unless the user has chosen another threshold.
    """
    threshold = config.persistent_cache_min_compile_time_secs
    with threshold(0.0 if threshold.value == 1 else threshold.value):
        return lowered.compile(options)
