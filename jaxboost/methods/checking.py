"""Checks and casts what a method's rules return, as they are traced. Each error names its rule."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jaxboost.core.criterion import Criterion
from jaxboost.core.learner import Leaves
from jaxboost.core.method import Method, Proposal, Round, Step, increments
from jaxboost.core.objective import PyTree
from jaxboost.jax_compat import is_tracer
from jaxboost.methods.design import Terms

RESERVED_KEYS = ("train_loss", "valid_loss", "valid_metric", "rho", "output_rho", "n_leaves")

Score = Callable[[Array, Array, Array], Array]


def checked(method: Method) -> Method:
    """The same method, with only what is compiled, and with results that the engine can trust."""

    def split(round: Round) -> Criterion:
        return _criterion(method.split(round), round)

    def leaf(round: Round, leaves: Leaves) -> Array:
        shape = len(round.g), leaves.capacity
        values = _floats("leaf", "[outputs, leaves]", method.leaf(round, leaves), shape)
        # A symmetric tree may have empty leaves, where a rule might give 0/0.
        return jnp.where((leaves.weight > 0) | jnp.isfinite(values), values, 0)

    def sample(round: Round) -> Array:
        assert method.sample is not None
        return _multipliers(method.sample(round), round)

    def line(round: Round, design: Terms) -> Array:
        assert method.line is not None
        shape = len(round.g), len(design.penalty)
        return _floats("line", "[outputs, terms]", method.line(round, design), shape)

    def step(proposal: Proposal) -> Step:
        return _step(method.step(proposal), proposal)

    def prepare(round: Round) -> Round:
        assert method.prepare is not None
        return _prepared(method.prepare(round), round)

    def momentum(state: PyTree) -> Array:
        assert method.momentum is not None
        return _floats("momentum", "one number", method.momentum(state), ())

    return dataclasses.replace(
        method,
        split=split,
        leaf=leaf,
        step=step,
        state=None,
        settings=None,
        sample=method.sample and sample,
        grow=None,
        drop=None,
        reweight=None,
        line=method.line and line,
        prepare=method.prepare and prepare,
        momentum=method.momentum and momentum,
    )


def first_state(method: Method, scores: np.ndarray) -> PyTree:
    """The method's state as arrays. A Python integer becomes a float, since rules may halve it."""

    def array(leaf: object) -> Array | np.ndarray:
        if isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.clone(leaf)
        if isinstance(leaf, Array) and is_tracer(leaf):  # `replay` differentiates in the state
            return leaf
        value = np.array(leaf, float if type(leaf) is int else None)
        if value.dtype.kind not in "biuf":
            raise TypeError(f"A method's state must be a pytree of numbers; it holds {leaf!r}.")
        return value

    return jax.tree.map(array, method.state(scores) if callable(method.state) else method.state)


def settings_of(method: Method) -> dict[str, np.ndarray]:
    settings = {} if method.settings is None else method.settings
    if not isinstance(settings, Mapping):
        raise TypeError(f"A method's settings must be a dict of numbers; got {settings!r}.")
    for name, value in settings.items():
        if not isinstance(name, str) or np.asarray(value).dtype.kind not in "biuf":
            raise TypeError(f"A method's settings must be named numbers; got {name!r}: {value!r}.")
    return {name: np.array(value, float) for name, value in settings.items()}


def _floats(
    rule: str, meaning: str, value: object, shape: tuple[int, ...], dtype: DTypeLike = float
) -> Array:
    """`value` broadcast to the shape."""
    if not isinstance(value, Array | np.ndarray | np.number | int | float):
        raise TypeError(f"The method's {rule} rule must give {meaning}; got {value!r}.")
    fits = np.ndim(value) <= len(shape) and all(
        size in (1, wanted)
        for size, wanted in zip(np.shape(value)[::-1], shape[::-1], strict=False)
    )
    if not fits or jnp.iscomplexobj(value):
        raise ValueError(
            f"The method's {rule} rule must give {meaning}, real and of shape {shape}; got "
            f"{jnp.result_type(value)} of shape {np.shape(value)}."
        )
    return jnp.broadcast_to(jnp.asarray(value, dtype), shape)


def _multipliers(given: object, round: Round) -> Array:
    """A sample with no rows could fit nothing, so that round keeps them all."""
    shape, dtype = (1, len(round.sampled)), round.scores.dtype
    (multiplier,) = _floats("sample", "a multiplier for each row", given, shape, dtype)
    kept = round.sampled & (multiplier > 0)
    multiplier = jnp.where(round.sum(kept) > 0, jnp.where(kept, multiplier, 0), round.sampled)
    return jax.lax.stop_gradient(multiplier)


def _criterion(criterion: object, round: Round) -> Criterion:
    if not isinstance(criterion, Criterion):
        raise TypeError(f"The method's split rule must give a Criterion; got {criterion!r}.")
    rows, dtype = len(round.sampled), round.scores.dtype
    if np.ndim(criterion.g) != 2:
        raise ValueError(
            f"The method's split rule must give g as [outputs, rows], such as {round.g.shape}; got "
            f"shape {np.shape(criterion.g)}."
        )
    outputs = len(criterion.g)
    full = np.ndim(criterion.curvature) == 3
    shape = (outputs, outputs, rows) if full else (outputs, rows)
    g = _floats("split", "g for each row", criterion.g, (outputs, rows), dtype)
    curvature = _floats("split", "a curvature for each row", criterion.curvature, shape, dtype)
    return Criterion(
        g=jnp.where(round.sampled, g, 0),
        curvature=jnp.where(round.sampled, curvature, 0),
        reg_lambda=_floats(
            "split", "a reg_lambda for each output", criterion.reg_lambda, (outputs,)
        ),
        score=criterion.score and _closed(criterion.score, shape[:-1]),
        exact=jnp.asarray(criterion.exact, bool),
    )


def _closed(score: Score, curvature_shape: tuple[int, ...]) -> Score:
    """The score as a pytree of the arrays that it captured, so that it can pass between stages."""

    def of_one_node(G: Array, C: Array, count: Array) -> Array:
        return _floats("split", "a score for each node", score(G, C, count), ())

    dtype = jnp.result_type(float)
    shapes = [
        ShapeDtypeStruct(shape, dtype) for shape in (curvature_shape[:1], curvature_shape, ())
    ]
    bare, captured = jax.closure_convert(
        of_one_node, *(jnp.zeros(x.shape, x.dtype) for x in shapes)
    )

    def of_many_nodes(captured: list[Array], G: Array, C: Array, count: Array) -> Array:
        function = lambda *sums: bare(*sums, *captured)  # noqa: E731
        for _ in range(count.ndim):
            function = jax.vmap(function, -1, -1)
        return function(G, C, count)

    return Partial(of_many_nodes, captured)


def _prepared(new: object, old: Round) -> Round:
    if not isinstance(new, Round):
        raise TypeError(f"The method's prepare rule must give a Round; got {new!r}.")
    fields: PyTree = {}
    for name in ("g", "h", "w", "lambda_w", "lambda_h"):
        given, like = getattr(new, name), getattr(old, name)
        shape = like.shape
        if name == "h":  # it may turn a diagonal into a matrix, or the reverse
            shape = (len(old.g), *old.g.shape) if np.ndim(given) == 3 else old.g.shape
        fields[name] = _floats("prepare", f"{name} like the round's", given, shape, like.dtype)
    return dataclasses.replace(new, **fields, g_changed=new.g is not old.g)


def _step(step: object, proposal: Proposal) -> Step:
    round = proposal.round
    if not isinstance(step, Step):
        raise TypeError(f"The method's step rule must give a Step, from `take`; got {step!r}.")
    first: object = jax.tree.structure(round.state)
    if first != (now := jax.tree.structure(step.state)):
        raise TypeError(
            f"The method's step rule must give a state like the first, {first}; got {now}."
        )
    values = _floats("step", "values like the proposal's", step.values, proposal.values.shape)
    rho, diagnostics = jnp.asarray(step.rho), _diagnostics(step.diagnostics)
    if rho.size > 1:  # a model has one ρ for each round, so these go into the leaves
        values, diagnostics["output_rho"] = increments(values, jnp.ones(()), rho), rho.ravel()
        rho = rho.any()
    return step._replace(
        rho=_floats("step", "numbers as rho", rho.reshape(()), ()),
        values=values,
        state=jax.tree.map(_like, step.state, round.state),
        diagnostics=diagnostics,
    )


def _like(new: Array, old: Array) -> Array:
    if jnp.shape(new) != old.shape:
        raise ValueError(
            f"The method's step rule must keep the shapes in its state, but {old.shape} became "
            f"{jnp.shape(new)}."
        )
    if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
        return new
    if jnp.issubdtype(jnp.result_type(new), jnp.inexact) and not jnp.issubdtype(
        old.dtype, jnp.inexact
    ):
        raise TypeError(
            f"The method's step rule turns {old.dtype} in its state into {jnp.result_type(new)}. "
            "Start that part of the state as a float."
        )
    return jnp.asarray(new, old.dtype)


def _diagnostics(diagnostics: object) -> dict[str, Array]:
    if not isinstance(diagnostics, Mapping) or not all(isinstance(key, str) for key in diagnostics):
        raise TypeError(
            f"The method's step rule must give diagnostics as a dict from names to numbers; got "
            f"{diagnostics!r}."
        )
    for key in diagnostics.keys() & RESERVED_KEYS:
        raise ValueError(
            f"The method's step rule has a diagnostic named {key!r}, which `history` already uses. "
            "Give it another name."
        )
    checked = {}
    for key, value in diagnostics.items():
        values = _floats("step", f"numbers as the diagnostic {key!r}", value, np.shape(value))
        checked[key] = values.reshape(()) if values.size == 1 else values
    return checked
