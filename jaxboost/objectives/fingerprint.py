"""Identifies what a jaxpr computes.

Printing a jaxpr is not enough: the text leaves out constants and custom derivative rules.
"""

import dataclasses
import hashlib
import re
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost import jax_compat
from jaxboost.jax_compat import Equation, Jaxpr, Literal, Variable

_RULE_DEPTH = 2  # the rules that decide g and h
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    digest: str  # the same in every process
    objects: tuple[Hashable, ...]  # what no text describes, such as Python callbacks
    primitives: frozenset[str] = dataclasses.field(compare=False)
    complete: bool = dataclasses.field(compare=False)  # whether it covers every derivative rule


def fingerprint(
    jaxpr: Jaxpr, *context: object, constants: bool = True, rules: bool = True
) -> Fingerprint:
    """Covers the repr of `context` too.

    The jaxpr's own `constants`, and the custom derivative `rules` in it, may be left out.
    """
    reader = _Reader()
    reader.text.append(repr(context))
    reader.read_jaxpr(jaxpr, _RULE_DEPTH if rules else 0, constants)
    digest = hashlib.sha256(" ".join(reader.text).encode()).hexdigest()
    return Fingerprint(digest, tuple(reader.objects), frozenset(reader.primitives), reader.complete)


def array_digest(value: Array | np.ndarray) -> str:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype.str}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def arrays_digest(tree: object) -> str:
    """A short stand-in for a pytree of arrays, by which to tell whether another is the same."""
    digests = " ".join(map(array_digest, jax.tree.leaves(tree)))
    return hashlib.sha256(digests.encode()).hexdigest()[:24]


class _Reader:
    def __init__(self) -> None:
        self.text: list[str] = []
        self.objects: list[Hashable] = []
        self.primitives: set[str] = set()
        self.complete = True

    def read_jaxpr(self, jaxpr: Jaxpr, depth: int, constants: bool = True) -> None:
        numbers: dict[Variable, int] = {}

        def name(variable: Variable | Literal) -> str:
            if isinstance(variable, Literal):
                return f"{variable.aval}={array_digest(variable.val)}"
            if variable in numbers:
                return str(numbers[variable])
            numbers[variable] = len(numbers)
            return repr(variable.aval)

        self.text += ["{", *map(name, jaxpr.constvars), ";", *map(name, jaxpr.invars)]
        if constants:
            self.read_value(jaxpr.consts, depth)
        for equation in jaxpr.eqns:
            self.primitives.add(equation.primitive.name)
            self.text += [equation.primitive.name, *map(name, equation.invars)]
            self.read_value(jax_compat.settings(equation), depth)
            self.read_rule(equation, depth)
            self.text += ["->", *map(name, equation.outvars)]
        self.text += ["return", *map(name, jaxpr.outvars), "}"]

    def read_rule(self, equation: Equation, depth: int) -> None:
        if equation.primitive.name == jax_compat.CUSTOM_VJP:
            self.complete = False
        elif equation.primitive.name != jax_compat.CUSTOM_JVP or depth == 0:
            return
        elif (name := jax_compat.library_rule(equation)) is not None:
            self.text.append(name)
        else:
            try:
                rule = jax_compat.jvp_rule(equation)
            except Exception:  # if the rule is needed, differentiating reports the fault
                self.complete = False
            else:
                self.read_jaxpr(rule, depth - 1)

    def read_value(self, value: object, depth: int) -> None:
        if (jaxpr := jax_compat.as_jaxpr(value)) is not None:
            self.read_jaxpr(jaxpr, depth)
        elif isinstance(value, tuple | list):
            self.text.append("(")
            for item in value:
                self.read_value(item, depth)
            self.text.append(")")
        elif jax_compat.is_tracer(value):
            self.complete = False
        elif isinstance(value, np.ndarray | jax.Array):
            self.text.append(array_digest(value))
        else:
            text, addresses = _ADDRESS.subn("", repr(value))
            self.text.append(text)
            if addresses or callable(value):
                self.objects.append(_Same(value))


class _Same:
    """Makes any object a key. It keeps the object alive, so that its id is not used again."""

    def __init__(self, value: object) -> None:
        self.value = value
        try:
            self.key: Hashable = hash(value), value
        except TypeError:
            self.key = id(value)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.key == other.key
