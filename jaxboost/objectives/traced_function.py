"""Freezes a user's function as it is now, in a form that is equal for functions that compute alike.

JAX's own caches go by a function's identity. They would reuse an old trace after a captured value
has changed, and compile again for every new lambda. So each fit traces afresh, passes captured
arrays as arguments, and keys compiled code on a fingerprint of the trace.
"""

import contextlib
import dataclasses
import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.tree_util import PyTreeDef

from jaxboost import jax_compat
from jaxboost.jax_compat import Jaxpr, PyTree
from jaxboost.objectives import booleans, indexing
from jaxboost.objectives.callbacks import with_working_callbacks
from jaxboost.objectives.derivatives import Arrays, Scalar, differentiable
from jaxboost.objectives.fingerprint import Fingerprint, array_digest, fingerprint
from jaxboost.objectives.kinks import find_kinks
from jaxboost.objectives.stabilize import masked_reads, stable_logarithms, unrolled_reductions
from jaxboost.objectives.terms import Rule, Term, evaluate

_MAX_CHEAP_STEPS = 24
_CHEAP_STEPS = {
    *("add", "sub", "mul", "neg", "square", "integer_pow", "abs", "sign", "max", "min", "clamp"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "select_n"),
    *("jit", "convert_element_type", "reshape", "slice", "squeeze"),
}
_MAX_CACHED = 16
_cache: OrderedDict[Fingerprint, "Code"] = OrderedDict()
_cache_lock = threading.Lock()


class DerivativeError(ValueError):
    """The function has no derivative to learn from."""


@dataclasses.dataclass(frozen=True)
class Code:
    """The static part of a traced function. Its functions take captured arrays, then arguments."""

    fingerprint: Fingerprint
    result: PyTreeDef = dataclasses.field(compare=False)
    run: Arrays = dataclasses.field(compare=False)
    at_kink: Arrays | None = dataclasses.field(compare=False)
    lookups: frozenset[indexing.Lookup] = dataclasses.field(compare=False)
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)  # `run` without added derivatives


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A function of (y, f, ...), as a pytree whose leaves are the arrays that it captured."""

    captured: list[Array]
    code: Code = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: PyTree) -> PyTree:
        results = self.code.run(*self.captured, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.code.result, results)

    def at_kink(self, *arguments: PyTree) -> Array:
        """Whether the scores may lie exactly where two of the function's branches meet."""
        if self.code.at_kink is None:
            return jnp.zeros((), bool)
        return self.code.at_kink(*self.captured, *jax.tree.leaves(arguments))[0]

    @property
    def has_kinks(self) -> bool:
        return self.code.at_kink is not None

    @property
    def is_cheap(self) -> bool:
        """Whether it is a little arithmetic, which costs less to repeat than to branch around."""
        names = [x.primitive.name for x in jax_compat.all_equations(self.code.jaxpr)]
        return len(names) <= _MAX_CHEAP_STEPS and _CHEAP_STEPS.issuperset(names)

    @property
    def digest(self) -> str:
        """Covers the code, its derivative rules and the captured values, in any process."""
        parts = [self.code.fingerprint.digest, *map(array_digest, self.captured)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()


class _Trace(NamedTuple):
    """A function as the user wrote it. The fingerprint covers all the other fields."""

    fingerprint: Fingerprint
    jaxpr: Jaxpr
    result: PyTreeDef
    arguments: tuple[PyTree, ...]
    differentiated: tuple[int, ...]
    stabilize: bool


def trace(
    fn: Callable[..., PyTree],
    *arguments: PyTree,
    differentiated: tuple[int, ...] = (),
    stabilize: bool = True,
) -> TracedFunction:
    """Traces `fn(y, f, ...)`, for arguments of which only shapes and dtypes are read.

    Args:
        differentiated: for a scalar function, the positions of the arguments in which it must have
            derivatives.
        stabilize: whether to rewrite the function against overflow, and to look for its kinks.
    """
    shapes = jax.tree.map(_shape, arguments)
    y = jax.tree.map(lambda x: _shape(x, int) if x.dtype == bool else x, shapes[0])

    def frozen(fn: Callable[..., PyTree]) -> TracedFunction:
        jaxpr, result = jax_compat.make_jaxpr(fn, y, *shapes[1:])
        dtypes = [str(leaf.dtype) for leaf in jax.tree.leaves(shapes[0])]
        context = dtypes, [len(jax.tree.leaves(x)) for x in shapes], differentiated, stabilize
        key = fingerprint(jaxpr, context, result, jax_compat.is_x64(), constants=False)
        written = _Trace(key, jaxpr, result, shapes, differentiated, stabilize)
        captured = [_on_device(constant) for constant in jaxpr.consts]
        return TracedFunction(captured, _cached(written) if key.complete else _rewrite(written))

    try:
        return frozen(fn)
    except DerivativeError as error:
        # A custom rule that closes over y can run only while y is being traced.
        try:
            return frozen(jax.value_and_grad(fn, differentiated))
        except Exception:
            raise error from error.__cause__


def _shape(value: Array | ShapeDtypeStruct, dtype: type | None = None) -> ShapeDtypeStruct:
    canonical = jax.dtypes.canonicalize_dtype(dtype or value.dtype, allow_extended_dtype=True)
    return ShapeDtypeStruct(value.shape, canonical)


def _on_device(constant: Array) -> Array:
    return jax.device_put(np.array(constant)) if isinstance(constant, np.ndarray) else constant


def _cached(written: _Trace) -> Code:
    with _cache_lock:
        code = _cache.pop(written.fingerprint, None)
    code = code or _rewrite(written)
    with _cache_lock:
        _cache[written.fingerprint] = code
        if len(_cache) > _MAX_CACHED:
            _cache.popitem(last=False)
    return code


def input_terms(arguments: Sequence[PyTree], captured: Sequence[Array] = ()) -> list[Term]:
    """`captured` and the leaves of (y, f, ...), with the targets and the scores marked."""
    y, f, *rest = arguments
    return [
        *map(Term, captured),
        *(Term(x, column=column) for column, x in enumerate(jax.tree.leaves(y))),
        Term(f, varies=True),
        *map(Term, jax.tree.leaves(rest)),
    ]


def _rewrite(written: _Trace) -> Code:
    """Applies the rules, finds the kinks, and adds the derivatives that JAX lacks."""
    boolean = [i for i, x in enumerate(jax.tree.leaves(written.arguments[0])) if x.dtype == bool]
    rules: list[Rule] = [indexing.check_constant_index]
    if boolean:
        rules.append(booleans.boolean_rule(boolean))
    if written.stabilize:
        rules += [stable_logarithms, unrolled_reductions]
    # A loss has more than one result only if it was traced with its gradient.
    has_gradient = bool(written.differentiated) and written.result.num_leaves > 1
    kinks: list[Array] = []
    lookups: set[indexing.Lookup] = set()

    def rewritten(captured: list[Array], y: PyTree, *rest: PyTree) -> list[Array]:
        y = jax.tree.map(lambda x: x.astype(int) if x.dtype == bool else x, y)
        outputs = evaluate(written.jaxpr, input_terms([y, *rest]), rules, captured)
        if written.differentiated:
            if not outputs[0].varies:
                raise DerivativeError(
                    "The loss does not depend on f, its second argument, so there is nothing to "
                    "learn."
                )
            lookups.update(indexing.find_lookups(outputs[:1]))
        if written.differentiated and written.stabilize:
            with _differentiating():
                kinks.extend(find_kinks(outputs, in_rule=has_gradient))
        at_kink = functools.reduce(jnp.logical_or, kinks, jnp.zeros((), bool))
        return [*(term.value for term in outputs), at_kink]

    captured = [jax.typeof(constant) for constant in written.jaxpr.consts]
    whole = jax.make_jaxpr(rewritten)(captured, *written.arguments)
    n_results = written.result.num_leaves
    jaxpr = jax_compat.keep_outputs(whole, range(1 if has_gradient else n_results))
    at_kink = _runnable(jax_compat.keep_outputs(whole, [n_results])) if kinks else None
    if boolean:
        booleans.check_all_rewritten(jaxpr)
    if not written.differentiated:
        return Code(written.fingerprint, written.result, _runnable(jaxpr), None, frozenset(), jaxpr)

    # The check of the targets needs the reads as they were written, so `jaxpr` keeps them.
    faster = _with_masked_reads(jaxpr, written.arguments) if lookups else jaxpr
    with _differentiating():
        loss, derivatives = _differentiable(written, faster, whole if has_gradient else None)
    if boolean:
        booleans.check_all_rewritten(derivatives)
    key = written.fingerprint
    if not key.complete:
        covered = fingerprint(derivatives, key.digest, rules=False)
        key = dataclasses.replace(covered, objects=key.objects + covered.objects)
    scalar = jax.tree.structure(0)
    return Code(key, scalar, lambda *values: [loss(*values)], at_kink, frozenset(lookups), jaxpr)


def _with_masked_reads(jaxpr: Jaxpr, arguments: tuple[PyTree, ...]) -> Jaxpr:
    def rewritten(captured: list[Array], *own: PyTree) -> list[Array]:
        return [term.value for term in evaluate(jaxpr, input_terms(own, captured), [masked_reads])]

    n_captured = len(jaxpr.invars) - len(jax.tree.leaves(arguments))
    return jax.make_jaxpr(rewritten)(jax_compat.input_shapes(jaxpr)[:n_captured], *arguments)


def _runnable(jaxpr: Jaxpr) -> Arrays:
    if jax_compat.CALLBACK in jax_compat.primitive_names(jaxpr):
        return with_working_callbacks(jax_compat.run(jaxpr))
    return jax_compat.run(jaxpr)


def _differentiable(
    written: _Trace, jaxpr: Jaxpr, with_gradient: Jaxpr | None
) -> tuple[Scalar, Jaxpr]:
    """`with_gradient` gives the loss and then its gradient, if autodiff is not to find that."""
    owners = [None] * len(written.jaxpr.consts) + [
        position
        for position, argument in enumerate(written.arguments)
        for _ in jax.tree.leaves(argument)
    ]
    argnums = tuple(i for i, owner in enumerate(owners) if owner in written.differentiated)

    def traced_gradient(wanted: tuple[int, ...]) -> Arrays:
        if with_gradient is None or not set(wanted) <= set(argnums):
            raise DerivativeError(
                "A custom derivative rule closes over a traced value, so the loss has derivatives "
                "in f and params only. Pass that value to the function as an argument."
            )
        positions = [1 + argnums.index(i) for i in wanted]
        return jax_compat.run(jax_compat.keep_outputs(with_gradient, positions))

    return differentiable(
        lambda *values: jax_compat.run(jaxpr)(*values)[0],
        jax_compat.input_shapes(jaxpr),
        argnums,
        written.fingerprint.primitives,
        None if with_gradient is None else traced_gradient,
    )


@contextlib.contextmanager
def _differentiating() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DerivativeError(
            f"JAX cannot differentiate the loss: {error} Give that part a jax.custom_jvp."
        ) from error
