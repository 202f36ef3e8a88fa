"""What a tree is grown to fit, and how a node's sums are scored."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Score = Callable[[Array, Array, Array], Array]
"""(G [outputs, …], C [outputs, …] or [outputs, outputs, …], row count […]) → a node's score […]."""


class Criterion(NamedTuple):
    """A split's gain is score(left) + score(right) − score(node) − γ, on sums of these rows."""

    g: Array  # [outputs, rows]
    curvature: Array  # [outputs, rows], or [outputs, outputs, rows]
    reg_lambda: Array  # [outputs]
    score: Score | None = None  # None is Gᵀ(C + λ)⁻¹G
    exact: bool = (
        True  # False lets a large fit round the rows' values, by up to 1/512 of a typical one
    )

    def curvature_channels(self) -> Array:
        """The diagonal, then for a matrix the entries above it."""
        if self.curvature.ndim == 2:
            return self.curvature
        return jnp.concatenate(
            [diagonal(self.curvature), self.curvature[np.triu_indices(len(self.g), 1)]]
        )

    def unpack(self, sums: Array) -> tuple[Array, Array, Array]:
        """The row count, G and C's diagonal, from a histogram's channels."""
        outputs = len(self.g)
        return sums[0], sums[1 : 1 + outputs], sums[1 + outputs : 1 + 2 * outputs]

    def regularised(self, C: Array) -> Array:
        return C + self.reg_lambda.reshape(-1, *[1] * (C.ndim - 1))

    def node_score(self, sums: Array, valid: Array | bool = True) -> Array:
        """−∞ where the node is not `valid`, C + λ is not positive, or the score is otherwise undefined."""
        count, G, C = self.unpack(sums)
        if self.curvature.ndim == 2 and self.score is None:
            # Output by output, and with the division last: XLA would fuse it into neither a sum nor a mask.
            parts = ((valid & (c > 0), g, c) for g, c in zip(G, self.regularised(C), strict=True))
            terms = (
                jnp.where(defined, g * g, -jnp.inf) / jnp.where(defined, c, 1)
                for defined, g, c in parts
            )
            return functools.reduce(jnp.add, terms)
        if self.curvature.ndim == 3:
            C = sums[1 + len(G) + _channel_of_entry(len(G))]
        if self.score is None:
            score = jnp.sum(G * solve(C, self.regularised(jnp.zeros_like(G)), G), axis=0)
        else:
            score = self.score(G, C, count)
        return jnp.where(valid & jnp.isfinite(score), score, -jnp.inf)


def diagonal(curvature: Array) -> Array:
    """[outputs, rows] from either form of curvature."""
    return curvature if curvature.ndim == 2 else jnp.moveaxis(jnp.diagonal(curvature), -1, 0)


def solve(C: Array, shift: Array, G: Array) -> Array:
    """(C + diag(shift))⁻¹G as [K, …], for C [K, K, …]; NaN where that matrix is not positive definite.

    This is Gauss-Jordan elimination. JAX's batched LAPACK calls wait on XLA's thread pool from inside
    it, and two of them at once can deadlock a small pool.
    """
    outputs = jnp.arange(len(G)).reshape(-1, *[1] * G.ndim)

    def eliminate(k: Array, system: Array) -> Array:
        row = system[k] / jnp.where(system[k, k] > 0, system[k, k], jnp.nan)
        return jnp.where(outputs == k, row, system - system[:, k, None] * row)

    shifted = C + jnp.where(outputs == outputs.swapaxes(0, 1), shift, 0)
    return lax.fori_loop(0, len(G), eliminate, jnp.concatenate([shifted, G[:, None]], axis=1))[
        :, -1
    ]


def _channel_of_entry(outputs: int) -> np.ndarray:
    above = np.zeros((outputs, outputs), int)
    above[np.triu_indices(outputs, 1)] = outputs + np.arange(outputs * (outputs - 1) // 2)
    return above + above.T + np.diag(np.arange(outputs))
