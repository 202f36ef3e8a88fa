"""The features as a linear learner sees them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.sharding.sums import across

_BLOCK = 256  # rows are added in blocks, in order, so that threads cannot change the sums
_SINGULAR = 1e-12  # eigenvalues under this share of the largest are rounding


class Design(NamedTuple):
    columns: Array  # float64[terms, rows]: ones for the intercept, then the centred features
    penalty: Array  # [terms]: the ridge is ½λ Σ penalty · coefficient²; 0 for the intercept

    def spread(self, coefficients: Array) -> Array:
        """Each row's value [outputs, rows], from coefficients [outputs, terms]."""
        return coefficients @ self.columns

    def solve(self, g: Array, curvature: Array, reg_lambda: Array) -> Array:
        """The coefficients that minimise Σ g·v + ½·curvature·v², plus the ridge.

        Where features are collinear it gives the shortest; where there is no minimum, NaN.
        """
        # A diagonal curvature is one system for each output; a full one is one system for all.
        systems, size = (len(g), 1) if curvature.ndim == 2 else (1, len(g))
        unknowns = size * len(self.penalty)
        A, b = self._normal_equations(
            g.reshape(systems, size, -1), curvature.reshape(systems, size, size, -1)
        )
        ridge = (reg_lambda[:, None] * self.penalty).reshape(systems, unknowns, 1) * jnp.eye(
            unknowns
        )
        A, b = A.reshape(systems, unknowns, unknowns) + ridge, b.reshape(systems, unknowns)
        scale = jnp.sqrt(abs(jnp.diagonal(A, axis1=1, axis2=2)))
        scale = jnp.where(scale > 0, scale, 1)
        # One at a time, since batched LAPACK calls can deadlock XLA's thread pool.
        sizes, axes = lax.map(jnp.linalg.eigh, A / scale[:, :, None] / scale[:, None])
        rounding = _SINGULAR * abs(sizes).max(1, keepdims=True)
        inverse = jnp.where(
            sizes > rounding, 1 / sizes, jnp.where(sizes < -1e6 * rounding, jnp.nan, 0)
        )
        return -(jnp.einsum("sia,sa,sja,sj->si", axes, inverse, axes, b / scale) / scale).reshape(
            len(g), -1
        )

    def _normal_equations(self, g: Array, curvature: Array) -> tuple[Array, Array]:
        def blocks(x: Array) -> Array:
            padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _BLOCK)])
            return jnp.moveaxis(padded.reshape(*x.shape[:-1], -1, _BLOCK), -2, 0)

        def add(
            sums: tuple[Array, Array], block: tuple[Array, ...]
        ) -> tuple[tuple[Array, Array], None]:
            z, g, c = block
            return (sums[0] + jnp.einsum("sklr,ir,jr->skilj", c, z, z), sums[1] + g @ z.T), None

        b = jnp.zeros((*g.shape[:2], len(self.penalty)))
        A = jnp.zeros(b.shape + b.shape[1:])
        return across(
            lax.scan(add, (A, b), (blocks(self.columns), blocks(g), blocks(curvature)))[0]
        )
