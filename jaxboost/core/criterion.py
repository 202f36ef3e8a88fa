"""What a tree is grown to fit, and how a node's sums are scored."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.kernels.linalg import solve


class Criterion(NamedTuple):
    """The rows' statistics that a tree is grown on. G and C are their sums over a node."""

    g: Array  # [outputs, rows]
    curvature: Array  # [outputs, rows], or [outputs, outputs, rows]
    reg_lambda: Array  # [outputs]
    # score(G, C, row count) gives nodes' scores, summed over the first axis. None is G²/(C + λ).
    score: Callable[[Array, Array, Array], Array] | None = None
    exact: bool | Array = True  # False lets a large fit round rows by up to 1/512 of a typical one

    def by_output(self) -> "Criterion":
        """With no `score` and no matrices: each output's own criterion, along a new first axis."""
        g, curvature, reg_lambda = (x[:, None] for x in (self.g, self.curvature, self.reg_lambda))
        return Criterion(g, curvature, reg_lambda, exact=jnp.broadcast_to(self.exact, len(g)))

    def curvature_channels(self) -> Array:
        """The curvature as a histogram sums it: the diagonal, then any entries above it."""
        if self.curvature.ndim == 2:
            return self.curvature
        above = self.curvature[np.triu_indices(len(self.g), 1)]
        return jnp.concatenate([diagonal(self.curvature), above])

    def unpack(self, sums: Array) -> tuple[Array, Array, Array]:
        """The row count, G and C's diagonal, from a histogram's channels."""
        outputs = len(self.g)
        return sums[0], sums[1 : 1 + outputs], sums[1 + outputs : 1 + 2 * outputs]

    def plus_lambda(self, C: Array) -> Array:
        return C + self.reg_lambda.reshape(-1, *[1] * (C.ndim - 1))

    def node_score(self, sums: Array) -> Array:
        """G²/(C + λ), or Gᵀ(C + λ)⁻¹G for a matrix. It is not finite unless C + λ is positive."""
        count, G, C = self.unpack(sums)
        if self.curvature.ndim == 3:
            C = self._matrix(sums)
        if self.score is not None:
            return self.score(G, C, count)
        if self.curvature.ndim == 3:
            return jnp.sum(G * solve(C, self.plus_lambda(jnp.zeros_like(G)), G), axis=0)
        # Python's sum over the outputs fuses with what follows it, where XLA's would not.
        terms = zip(G, self.plus_lambda(C), strict=True)
        return sum((g * g / jnp.maximum(c, 0) for g, c in terms), jnp.zeros(()))

    def node_value(self, sums: Array) -> Array:
        """−G/(C + λ), or −(C + λ)⁻¹G for a matrix."""
        _, G, C = self.unpack(sums)
        if self.curvature.ndim == 3:
            return -solve(self._matrix(sums), self.plus_lambda(jnp.zeros_like(G)), G)
        return -G / self.plus_lambda(C)

    def squared_length(self, sums: Array, v: Array) -> Array:
        """vᵀ(C + λ)v: the score that a node loses with a value that is v from its best."""
        if self.curvature.ndim == 2:
            return jnp.sum(self.plus_lambda(self.unpack(sums)[2]) * v**2, axis=0)
        product = jnp.sum(self._matrix(sums) * v, axis=1) + self.plus_lambda(jnp.zeros_like(v)) * v
        return jnp.sum(v * product, axis=0)

    def _matrix(self, sums: Array) -> Array:
        return sums[1 + len(self.g) + _channel_of_entry(len(self.g))]


def diagonal(curvature: Array) -> Array:
    """[outputs, rows] from either form of curvature."""
    return curvature if curvature.ndim == 2 else jnp.moveaxis(jnp.diagonal(curvature), -1, 0)


def _channel_of_entry(outputs: int) -> np.ndarray:
    above = np.zeros((outputs, outputs), int)
    above[np.triu_indices(outputs, 1)] = outputs + np.arange(outputs * (outputs - 1) // 2)
    return above + above.T + np.diag(np.arange(outputs))
