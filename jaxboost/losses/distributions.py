"""From raw scores to distributions: one row's for the loss, and all rows' for the user."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

# NumPyro is an extra, and a user's function may return another library's objects.
Distribution: TypeAlias = Any
Constraint: TypeAlias = Any

FISHER_DRAWS = 32
FISHER_COUNTS = 32  # the counts under this are summed exactly, since draws would miss rare ones


class Family(abc.ABC):
    """Distributions, indexed by raw scores."""

    @abc.abstractmethod
    def of_row(self, f: Array) -> Distribution: ...

    @abc.abstractmethod
    def of_rows(self, scores: Array) -> Distribution:
        """Batched over the first axis of the scores."""

    def log_prob(self, y: Array, f: Array) -> Array:
        return self.of_row(f).log_prob(y)

    def fisher(self, y: Array, f: Array) -> Array:
        """E[ggᵀ] over y drawn from the row's own distribution, with the same key for every row."""
        distribution = self.of_row(f)
        if not hasattr(distribution, "sample"):
            raise TypeError(
                'method="natural" needs a distribution with sample(key, shape), or a curvature='
            )
        draws = distribution.sample(jax.random.key(0), (FISHER_DRAWS,))
        shares = jnp.full(FISHER_DRAWS, 1 / FISHER_DRAWS, f.dtype)
        support = getattr(distribution, "support", None)
        if draws.ndim == 1 and getattr(support, "is_discrete", False):
            counts = jnp.arange(FISHER_COUNTS, dtype=draws.dtype)
            exact = jnp.exp(jax.vmap(self.log_prob, (0, None))(counts, f))
            drawn = shares * ((draws < 0) | (draws >= FISHER_COUNTS))
            shares = jnp.concatenate([jnp.where(distribution.support(counts), exact, 0), drawn])
            draws = jnp.concatenate([counts, draws])
        gradient = jax.jacfwd(lambda y, f: jnp.sum(self.log_prob(y, f)), argnums=1)
        g = jax.vmap(gradient, (0, None))(draws, f).reshape(len(draws), -1)
        g = jnp.where(jnp.isfinite(g) & (shares > 0)[:, None], g, 0)
        return jnp.sum(shares[:, None, None] * g[:, :, None] * g[:, None, :], axis=0)


@dataclasses.dataclass(frozen=True, eq=False)
class ScoreFunction(Family):
    """A user's function of one row's scores."""

    function: Callable[[Array], Distribution]

    def of_row(self, f: Array) -> Distribution:
        return self.function(f)

    def of_rows(self, scores: Array) -> "RowDistributions":
        return RowDistributions(self.function, scores)


@dataclasses.dataclass(frozen=True, eq=False)
class RowDistributions:
    """Maps a distribution's methods over the rows, with the shapes that NumPyro's batches have."""

    function: Callable[[Array], Distribution]
    scores: Array

    @property
    def mean(self) -> Array:
        return jax.vmap(lambda f: self.function(f).mean)(self.scores)

    @property
    def variance(self) -> Array:
        return jax.vmap(lambda f: self.function(f).variance)(self.scores)

    def log_prob(self, value: ArrayLike) -> Array:
        return self._each_row("log_prob", value)

    def cdf(self, value: ArrayLike) -> Array:
        return self._each_row("cdf", value)

    def icdf(self, q: ArrayLike) -> Array:
        return self._each_row("icdf", q)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        def one_row(key: Array, f: Array) -> Array:
            return self.function(f).sample(key, sample_shape)

        keys = jax.random.split(key, len(self.scores))
        return jax.vmap(one_row, out_axes=len(sample_shape))(keys, self.scores)

    def _each_row(self, method: str, value: ArrayLike) -> Array:
        """The value broadcasts against (rows, *event)."""
        event = tuple(getattr(self.function(self.scores[0]), "event_shape", ()))
        shape = jnp.broadcast_shapes(jnp.shape(value), (len(self.scores), *event))
        axis = len(shape) - len(event) - 1
        one_row = lambda value, f: getattr(self.function(f), method)(value)  # noqa: E731
        return jax.vmap(one_row, (axis, 0), axis)(jnp.broadcast_to(value, shape), self.scores)
