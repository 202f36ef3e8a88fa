"""A loss bound to its targets and weights: values and derivatives as functions of the scores alone.

Scores are [outputs, rows] throughout. A loss is summed over *units*: rows, groups, or one batch.
Arrays over rows end in padding, which repeats the first row with weight 0.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core import line_search
from jaxboost.core.sampling import Sample
from jaxboost.kernels.interface import Kernels

PyTree: TypeAlias = Any  # arrays, nested in any way that JAX knows

MAX_AXES_AT_ONCE = 3  # outputs differentiated together; memory grows as their square


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective(abc.ABC):
    y: PyTree
    weight: Array  # [rows]
    unit_weight: Array | None = None  # [units], unless those are the rows
    params: PyTree
    args: dict[str, PyTree]
    curvature: Callable[..., Array] | None  # the user's stand-in for h
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    first_minimum: Callable[[line_search.Probe, line_search.Start], Array] = dataclasses.field(
        default=line_search.first_minimum, metadata={"static": True}
    )  # `replay` puts one here that reverse mode can pass through

    separable: ClassVar[bool] = False  # whether a row's loss depends on its own scores alone

    @property
    def has_kinks(self) -> bool:
        return False

    @abc.abstractmethod
    def losses(self, scores: Array) -> Array:
        """Each unit's loss, not weighted."""

    @abc.abstractmethod
    def autodiff(self, scores: Array, hessian: str, key: Array | None) -> tuple[Array, Array]:
        """g and h, not weighted."""

    def derivatives(
        self, scores: Array, hessian: str = "diagonal", key: Array | None = None
    ) -> tuple[Array, Array]:
        """Each row's weighted g [outputs, rows] and h.

        h is the Hessian's "diagonal", shaped like g; its "full" [outputs, outputs, rows]; or an
        "estimate" of the diagonal where that is much cheaper, drawn with the `key`.
        """
        if self.curvature is None:
            g, h = self.autodiff(scores, hessian, key)
            return self.weigh(g), self.weigh(h)
        g, h = self.autodiff(scores, "estimate", key)[0], self.each_row(self.curvature, scores)
        if h.ndim == 3 and hessian != "full":
            h = jnp.diagonal(h).T
        elif h.ndim == 2 and hessian == "full":
            h = h * jnp.eye(len(h), dtype=h.dtype)[..., None]
        return self.weigh(g), self.weigh(h)

    def derivatives_of_output(self, output: Array, scores: Array) -> tuple[Array, Array]:
        """The same for one output, as [1, rows]."""
        g, h = self.derivatives(scores)
        return g[output][None], h[output][None]

    def along(self, scores: Array, direction: Array) -> tuple[Array, Array]:
        """Each unit's loss and its slope along a direction, not weighted."""
        return jax.jvp(self.losses, (scores,), (direction,))

    def total(self, losses: Array) -> Array:
        """The weighted sum of values [units]. It is NaN if any is, whatever its weight."""
        weight = self.weight if self.unit_weight is None else self.unit_weight
        return self.kernels.total(losses, weight)

    def mean(self, losses: Array) -> Array:
        return self.total(losses) / self.kernels.total(self.weight)

    def weigh(self, values: Array) -> Array:
        """Values [..., rows] times the weights. A weight of 0 gives 0, even times NaN."""
        return jnp.where(self.weight > 0, self.weight * values, 0)

    def on(self, sample: Sample) -> Self:
        """The same loss, with weight 0 outside the sample."""
        return dataclasses.replace(self, weight=sample.weight, unit_weight=sample.unit_weight)

    def each_row(self, function: Callable[..., Array], scores: Array) -> Array:
        """function(y, f, params, args) for every row. The rows are the result's last axis."""
        one_row = lambda y, f: function(y, f, self.params, self.args)  # noqa: E731
        return jax.vmap(one_row, in_axes=(0, -1), out_axes=-1)(self.y, scores)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RowObjective(Objective):
    """The usual kind: one loss for each row."""

    loss: Callable[..., Array]  # (y, f, params, args) → a number

    separable: ClassVar[bool] = True

    def losses(self, scores: Array) -> Array:
        return self.each_row(self.loss, scores)

    def autodiff(self, scores: Array, hessian: str, key: Array | None) -> tuple[Array, Array]:
        axes = jnp.eye(len(scores), dtype=scores.dtype)
        if len(axes) <= MAX_AXES_AT_ONCE:
            g, h = jax.vmap(lambda axis: self.along_axis(scores, axis))(axes)
        else:
            g, h = lax.map(lambda axis: self.along_axis(scores, axis), axes)
        return g, self.each_row(
            jax.hessian(self.loss, argnums=1), scores
        ) if hessian == "full" else h

    def along_axis(self, scores: Array, axis: Array) -> tuple[Array, Array]:
        """Each row's first and second derivative along one output's axis.

        This is `jax.grad` and `jax.hessian` in forward mode, where a NaN in the unused branch of a
        `where` stays out of the result.
        """
        direction = jnp.broadcast_to(axis[:, None], scores.shape)
        return jax.jvp(lambda scores: self.along(scores, direction)[1], (scores,), (direction,))

    def derivatives_of_output(self, output: Array, scores: Array) -> tuple[Array, Array]:
        if self.curvature is not None:
            return super().derivatives_of_output(output, scores)
        g, h = self.along_axis(scores, jax.nn.one_hot(output, len(scores), dtype=scores.dtype))
        return self.weigh(g[None]), self.weigh(h[None])
