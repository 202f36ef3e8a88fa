"""A loss bound to its targets and weights: values and derivatives as functions of the scores alone.

Scores are [outputs, rows] throughout. A loss is summed over units: rows, groups, or the one batch.
"""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.objectives.tracing import TracedFunction as Program

_AXES_AT_ONCE = 3


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    y: Any
    weight: Array  # [rows]; 0 marks padding
    margin: Array  # [outputs, rows], or [outputs, 1] if the same for all
    params: Any
    args: dict[str, Array]
    curvature: Program | None
    total_weight: Array  # what divides the summed loss to give its mean

    separable: ClassVar[bool] = False
    """Whether each row's loss depends on its own scores alone."""

    @abc.abstractmethod
    def along(self, scores: Array, direction: Array) -> tuple[Array, Array]:
        """Each unit's weighted loss, and its slope along the direction."""

    @abc.abstractmethod
    def autodiff(self, scores: Array, full: bool) -> tuple[Array, Array]:
        """g and h: [outputs, rows], or for h if `full`, [outputs, outputs, rows]."""

    def losses(self, scores: Array) -> Array:
        return self.along(scores, scores)[0]

    def derivatives(self, scores: Array, full: bool = False) -> tuple[Array, Array]:
        """Weighted g and h, with the loss's own curvature for h if it has one."""
        g, h = self.autodiff(scores, full and self.curvature is None)
        if self.curvature is None:
            return g, h
        h = self.each_row(self.curvature, scores)
        if h.ndim == 3 and not full:
            h = jnp.diagonal(h).T
        elif h.ndim == 2 and full:
            h = h * jnp.eye(len(h), dtype=h.dtype)[..., None]
        return g, self.weigh(h)

    def derivatives_in(self, output: Array, scores: Array) -> tuple[Array, Array]:
        """The same for one output, as [1, rows]."""
        g, h = self.derivatives(scores)
        return g[output][None], h[output][None]

    def each_row(self, function: Any, *scores: Array) -> Any:
        """Maps function(y, *f, params, args) over the rows, which become the results' last axis."""
        axes = (0, *[-1] * len(scores))
        return jax.vmap(lambda y, *f: function(y, *f, self.params, self.args), axes, -1)(
            self.y, *scores
        )

    def weigh(self, values: Array) -> Array:
        return jnp.where(self.weight > 0, self.weight * values, 0)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def nudge(scores: Array) -> Array:
    """A step or two of rounding; at 0, the least whose square does not underflow."""
    limits = jnp.finfo(scores.dtype)
    return jnp.maximum(abs(scores) * limits.eps, 2**10 * float(limits.tiny) ** 0.5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowObjective(Objective):
    program: Program

    separable: ClassVar[bool] = True

    def along(self, scores: Array, direction: Array) -> tuple[Array, Array]:
        value, slope = self._unweighted(scores, direction)
        return self.weigh(value), self.weigh(slope)

    def losses(self, scores: Array) -> Array:
        return self.weigh(self.each_row(self.program, scores))

    def autodiff(self, scores: Array, full: bool) -> tuple[Array, Array]:
        return self._along_axes(scores, jnp.eye(len(scores), dtype=scores.dtype), full)

    def derivatives_in(self, output: Array, scores: Array) -> tuple[Array, Array]:
        if self.curvature is not None:
            return super().derivatives_in(output, scores)
        return self._along_axes(
            scores, jax.nn.one_hot(output[None], len(scores), dtype=scores.dtype), False
        )

    def _along_axes(self, scores: Array, axes: Array, full: bool) -> tuple[Array, Array]:
        def weighted(scores: Array) -> tuple[Array, Array]:
            g, h = self._diagonal(scores, axes)
            return self.weigh(g), self.weigh(self.each_row(self._hessian, scores) if full else h)

        if not self.program.has_kinks:
            return weighted(scores)
        on_seam = self.each_row(self.program.at_kink, scores) & (self.weight > 0)

        def across_seams(g: Array, h: Array) -> tuple[Array, Array]:
            """The mean of both sides: the derivative if the loss is smooth, else the middle subgradient."""
            step = nudge(scores) * jnp.arange(1, len(scores) + 1, dtype=scores.dtype)[:, None]
            (g_up, h_up), (g_down, h_down) = weighted(scores + step), weighted(scores - step)
            h_mean = jnp.where(
                jnp.isfinite(h), (h_up + h_down) / 2, 0
            )  # at a cusp, h says nothing of use
            return jnp.where(on_seam, (g_up + g_down) / 2, g), jnp.where(on_seam, h_mean, h)

        return lax.cond(on_seam.any(), across_seams, lambda g, h: (g, h), *weighted(scores))

    def _diagonal(self, scores: Array, axes: Array) -> tuple[Array, Array]:
        def along_axis(axis: Array) -> tuple[Array, Array]:
            axis = jnp.broadcast_to(axis[:, None], scores.shape)
            return jax.jvp(lambda scores: self._unweighted(scores, axis)[1], (scores,), (axis,))

        # All at once, the axes share their work, but take memory by the square of their number.
        return (
            jax.vmap(along_axis)(axes) if len(axes) <= _AXES_AT_ONCE else lax.map(along_axis, axes)
        )

    def _unweighted(self, scores: Array, direction: Array) -> tuple[Array, Array]:
        def row(y: Any, f: Array, direction: Array, *rest: Any) -> tuple[Array, Array]:
            return jax.jvp(lambda f: self.program(y, f, *rest), (f,), (direction,))

        return self.each_row(row, scores, direction)

    def _hessian(self, y: Any, f: Array, *rest: Any) -> Array:
        return jax.hessian(lambda f: self.program(y, f, *rest))(f)
