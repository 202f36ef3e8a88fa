"""The negative log-likelihood of a NumPyro family, or of any function that gives a distribution."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost import links
from jaxboost.checks import check_integer
from jaxboost.losses.distributions import Constraint, Distribution, Family, ScoreFunction
from jaxboost.losses.loss import Loss

WRITE_A_FUNCTION = (
    "write a function from the raw scores f to the distribution, and pass it with n_outputs="
)


def likelihood(
    family: Callable[..., Distribution], *, n_outputs: int | None = None, **fixed: object
) -> Loss:
    """−log p(y) under a distribution whose parameters are boosted. See docs/distributions.md.

    Args:
        family: a NumPyro distribution class. Each parameter that is not fixed is an output, with
            a link from its constraint, and `predict` gives them in the order of the class's
            arguments. Or any function from one row's raw scores to an object with `log_prob`.
        n_outputs: the number of raw scores. A function needs it, and so does a family with a
            vector or a matrix among its parameters.
        **fixed: values for parameters that are not to be learnt.

    Example:
        >>> import jaxboost as jb, numpyro.distributions as dist
        >>> loss = jb.losses.likelihood(dist.StudentT, df=4)
        >>> loss.n_outputs, loss.link
        (2, (None, 'exp'))
    """
    if not callable(family):
        raise TypeError(
            "family must be a NumPyro distribution class, such as dist.Normal without brackets, "
            f"or a function of the raw scores; got {family!r}."
        )
    if n_outputs is not None:
        n_outputs = check_integer("n_outputs", n_outputs, 1)
    if _is_numpyros(family):
        linked = NumPyroFamily.of(family, fixed, n_outputs)
        return Loss(
            _negative_log_likelihood(linked),
            n_outputs=linked.n_outputs,
            link=linked.link,
            check=linked.check,
            family=linked,
        )
    if hasattr(family, "log_prob") and not isinstance(family, type):
        raise TypeError(
            f"Pass the class {type(family).__name__} and not an instance of it, with the values "
            "of any fixed parameters as keywords."
        )
    if n_outputs is None:
        raise ValueError("A function as the family needs n_outputs=, its number of raw scores.")
    function = ScoreFunction(functools.partial(family, **fixed))
    return Loss(_negative_log_likelihood(function), n_outputs=n_outputs, family=function)


def _negative_log_likelihood(family: Family) -> Callable[[Array, Array], Array]:
    return lambda y, f: -jnp.sum(family.log_prob(y, f))


class Parameter(NamedTuple):
    name: str
    ndim: int  # 0, 1 for a vector, or 2 for a lower triangle
    links: tuple[str | None, ...]  # one for each of its outputs


@dataclasses.dataclass(frozen=True, eq=False)
class NumPyroFamily(Family):
    make: Callable[..., Distribution]
    fixed: Mapping[str, object]
    parameters: tuple[Parameter, ...]
    size: int  # of its vectors

    @classmethod
    def of(
        cls, make: Callable[..., Distribution], fixed: Mapping[str, object], n_outputs: int | None
    ) -> "NumPyroFamily":
        constraints = _free_constraints(make, fixed)
        if n_outputs is None and any(c.event_dim for c in constraints.values()):
            raise ValueError(
                f"{make.__name__} has a vector among its parameters, so pass n_outputs=. A vector "
                "of length d takes d outputs, and a Cholesky factor d(d + 1)/2."
            )
        for size in range(1, (n_outputs or 1) + 1):
            parameters = tuple(_parameter(name, c, size) for name, c in constraints.items())
            family = cls(make, fixed, parameters, size)
            if n_outputs in (None, family.n_outputs):
                return family
        raise ValueError(
            f"The parameters {list(constraints)} of {make.__name__} cannot take {n_outputs} "
            "outputs. A number takes one, a vector of length d takes d, and a Cholesky factor "
            "d(d + 1)/2."
        )

    @property
    def n_outputs(self) -> int:
        return sum(len(parameter.links) for parameter in self.parameters)

    @property
    def link(self) -> links.Link:
        names = tuple(name for parameter in self.parameters for name in parameter.links)
        return names[0] if len(names) == 1 or set(names) == {"softmax"} else names

    def of_row(self, f: Array) -> Distribution:
        return self._build(f, validate_args=False)

    def of_rows(self, scores: Array) -> Distribution:
        return self._build(scores)

    def log_prob(self, y: Array, f: Array) -> Array:
        distribution = self.of_row(f)
        return distribution.log_prob(y.astype(int) if distribution.support.is_discrete else y)

    def check(self, y: object) -> None:
        name, example = self.make.__name__, self.of_row(jnp.zeros(self.n_outputs))
        if not isinstance(y, np.ndarray) or y.shape[1:] != example.event_shape:
            given = f"shape {y.shape}" if isinstance(y, np.ndarray) else f"a {type(y).__name__}"
            shape = ", ".join(["rows", *map(str, example.event_shape)])
            raise ValueError(f"{name} needs y to be an array of shape ({shape}); got {given}.")
        outside = np.flatnonzero(~np.asarray(example.support(y)))
        if len(outside):
            raise ValueError(
                f"{name} needs y to be in its support, {example.support}, but row {outside[0]} is "
                f"{y[outside[0]]} ({len(outside):,} of {len(y):,} rows are outside). Recode or "
                "drop them, or choose another family."
            )

    def _build(self, scores: Array, **options: bool) -> Distribution:
        columns = links.apply(self.link, scores[..., None] if self.n_outputs == 1 else scores)
        values, first = dict(self.fixed), 0
        for name, ndim, own_links in self.parameters:
            own = columns[..., first : first + len(own_links)]
            first += len(own_links)
            if ndim == 2:
                position = np.zeros((self.size, self.size), int)
                position[np.tril_indices(self.size)] = np.arange(len(own_links))
                own = jnp.tril(own[..., position])
            values[name] = own[..., 0] if ndim == 0 else own
        return self.make(**options | values)


def _is_numpyros(family: Callable[..., Distribution]) -> bool:
    """A class, or one of the functions like `Bernoulli` that pick a class by their arguments."""
    sources = family.__mro__ if isinstance(family, type) else [family]
    if not (inspect.isfunction(family) or inspect.isclass(family)):
        return False
    return any(str(source.__module__).startswith("numpyro.") for source in sources)


def _free_constraints(
    make: Callable[..., Distribution], fixed: Mapping[str, object]
) -> dict[str, Constraint]:
    """The constraint of each parameter that is to be learnt, in the order of the arguments."""
    arguments = inspect.signature(make).parameters
    if unknown := fixed.keys() - arguments.keys():
        raise TypeError(
            f"{make.__name__} has no parameter {min(unknown)!r}. It has {list(arguments)}."
        )
    # Arguments that default to None are alternatives, such as probs and logits.
    optional = [name for name, a in arguments.items() if a.default is None]
    optional = [name for name in optional if name != "validate_args"]
    chosen = [name for name in optional if name in fixed or name == "scale_tril"] or optional
    required = [name for name, a in arguments.items() if a.default is a.empty]
    if isinstance(make, type):
        known = make.arg_constraints  # type: ignore[attr-defined]
    else:
        anything = dict.fromkeys([*required, *chosen[:1]], np.full(2, 0.5))
        known = make(**anything | dict(fixed), validate_args=False).arg_constraints
    unused = set(fixed) | set(optional) - set(chosen[:1])
    if fixed.keys() & optional:
        unused |= set(optional)
    free = [name for name in arguments if name not in unused]
    if missing := [name for name in free if name in required and name not in known]:
        raise ValueError(
            f"{make.__name__}'s {missing[0]} cannot be learnt. Give it as a keyword, or "
            f"{WRITE_A_FUNCTION}."
        )
    if not known.keys() & free:
        raise ValueError(f"{make.__name__} has no parameter left to learn. Fix fewer of them.")
    return {name: known[name] for name in free if name in known}


def _parameter(name: str, constraint: Constraint, size: int) -> Parameter:
    from numpyro.distributions import constraints  # an extra, but the caller's family is from it

    if constraint is constraints.simplex:
        return Parameter(name, 1, ("softmax",) * size)
    if constraint is constraints.lower_cholesky:
        entries = zip(*np.tril_indices(size), strict=True)
        return Parameter(name, 2, tuple("exp" if i == j else None for i, j in entries))
    entry: Constraint = getattr(constraint, "base_constraint", constraint)
    bounds = getattr(entry, "lower_bound", None), getattr(entry, "upper_bound", None)
    link_for = {(0, None): "exp", (0, 1): "sigmoid"}
    is_real = entry is constraints.real
    if not (is_real or (bounds in link_for and not entry.is_discrete)) or constraint.event_dim > 1:
        raise ValueError(
            f"No link gives the parameter {name}, which must be {constraint}. Give its value as a "
            f"keyword, or {WRITE_A_FUNCTION}."
        )
    link = None if is_real else link_for[bounds]  # type: ignore[index]
    return Parameter(name, constraint.event_dim, (link,) * size**constraint.event_dim)
