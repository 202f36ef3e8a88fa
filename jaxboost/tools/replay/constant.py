"""f0 by training's own descent, with its derivative from the implicit function theorem."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.method import finite
from jaxboost.core.objective import Objective
from jaxboost.objectives import initial_score
from jaxboost.objectives.initial_score import Totals, scores_at


@dataclasses.dataclass(frozen=True)
class TracedConstantLoss:
    """An `initial_score.ConstantLoss` that runs under `jit`."""

    objective: Objective
    margin: Array

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.margin.dtype).eps)

    @property
    def balance(self) -> float:
        return initial_score.balance_for(self.objective)

    def totals(self, constant: Array) -> Totals:
        losses = self.objective.losses(scores_at(self.objective, self.margin, constant))
        return initial_score.totals_of(self.objective, losses, *self.derivatives(constant))

    def along(self, constant: Array, direction: Array) -> tuple[Array, Array]:
        value, slope = initial_score.total_along(self.objective, self.margin, constant, direction)
        return value, slope

    def derivatives(self, constant: Array) -> tuple[Array, Array]:
        return self.objective.derivatives(scores_at(self.objective, self.margin, constant))


@jax.jit
def refit_constant(objective: Objective, margin: Array, start: Array) -> Array:
    """The minimum reached from `start`, or NaN if there is none. Its derivative is −H⁻¹·dG.

    Along a direction in which the loss is flat, such as a shift of all of softmax's scores, it
    stays at `start`. So does an output that would saturate.
    """
    fixed = TracedConstantLoss(*lax.stop_gradient((objective, margin)))
    start = lax.stop_gradient(start)

    def descend(free: Array, _: None) -> tuple[Array, initial_score.Descent]:
        end = initial_score.descend(fixed, start, free, jnp)
        held = initial_score.saturated_outputs(fixed, start, end.constant, end.totals, free, jnp)
        return free & ~held, end

    # The second descent holds the outputs that saturated in the first.
    free, ends = lax.scan(descend, jnp.ones(len(start), bool), length=2)
    end = jax.tree.map(lambda both: both[1], ends)

    def total_gradient(constant: Array) -> tuple[Array, Array]:
        g, _ = fixed.derivatives(constant)
        return g.sum(1), g

    H, g = jax.jacfwd(total_gradient, has_aux=True)(end.constant)
    # No row's gradient has any part along a flat direction.
    gram = finite(g @ g.T)
    _, flat = _pseudo_inverse(gram, jnp.diagonal(gram), 1e3 * fixed.eps)
    constant = jnp.where(end.unbounded, jnp.nan, end.constant - flat @ (end.constant - start))

    H = finite(H) * jnp.outer(free, free)
    inverse, _ = _pseudo_inverse(H, end.totals.H_size, fixed.eps**0.6)
    G = TracedConstantLoss(objective, margin).derivatives(constant)[0].sum(1)
    return constant - inverse @ (G - lax.stop_gradient(G))


def _pseudo_inverse(matrix: Array, scale: Array, tolerance: float) -> tuple[Array, Array]:
    """That of a symmetric matrix's positive part, and the projection on that part's null space.

    An eigenvalue under `tolerance` counts as 0, once each output is divided by its `scale`.
    """
    root = jnp.sqrt(jnp.where(scale > 0, scale, 1))[:, None]
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix / root / root.T)
    positive, axes = eigenvalues > tolerance, eigenvectors / root
    null_axes = jnp.where(positive, 0, axes)
    projection = null_axes @ jnp.linalg.pinv(null_axes)
    axes -= projection @ axes
    return axes * jnp.where(positive, 1 / eigenvalues, 0) @ axes.T, projection
