"""The features as a linear learner sees them."""

import dataclasses
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import GrownTree
from jaxboost.core.method import Method, Round
from jaxboost.core.objective import PyTree
from jaxboost.kernels.interface import Kernels

BLOCK_ROWS = 256  # rows are added in blocks, in order, so that threads cannot change the sums
SINGULAR = 1e-12  # eigenvalues under this share of the largest are rounding


class Terms(Protocol):
    """What a `line` rule gets: a linear learner's `Design`, or a linear tree's `LinearLeaves`."""

    @property
    def penalty(self) -> Array: ...

    def spread(self, values: Array, dtype: DTypeLike | None = None) -> Array: ...

    def solve(self, g: Array, curvature: Array, reg_lambda: Array) -> Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Design:
    """A linear learner's features. It takes the place of a tree's `Leaves`."""

    columns: Array  # float64[terms, rows]: ones for the intercept, then the centred features
    penalty: Array  # [terms]: the ridge is ½λ Σ penalty · coefficient²; 0 for the intercept
    kernels: Kernels = dataclasses.field(metadata={"static": True})

    @property
    def weight(self) -> None:
        return None

    def of_tree(self, k: Array) -> Self:
        return self

    def spread(self, values: Array, dtype: DTypeLike | None = None) -> Array:
        """Each row's value [outputs, rows], from coefficients [outputs, terms]."""
        return jnp.asarray(values @ self.columns, dtype)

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
        rounding = SINGULAR * abs(sizes).max(1, keepdims=True)
        inverse = jnp.where(
            sizes > rounding, 1 / sizes, jnp.where(sizes < -1e6 * rounding, jnp.nan, 0)
        )
        return -(jnp.einsum("sia,sa,sja,sj->si", axes, inverse, axes, b / scale) / scale).reshape(
            len(g), -1
        )

    def _normal_equations(self, g: Array, curvature: Array) -> tuple[Array, Array]:
        def blocks(x: Array) -> Array:
            padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK_ROWS)])
            return jnp.moveaxis(padded.reshape(*x.shape[:-1], -1, BLOCK_ROWS), -2, 0)

        def add(
            sums: tuple[Array, Array], block: tuple[Array, ...]
        ) -> tuple[tuple[Array, Array], None]:
            z, g, c = block
            return (sums[0] + jnp.einsum("sklr,ir,jr->skilj", c, z, z), sums[1] + g @ z.T), None

        b = jnp.zeros((*g.shape[:2], len(self.penalty)))
        A = jnp.zeros(b.shape + b.shape[1:])
        sums, _ = lax.scan(add, (A, b), (blocks(self.columns), blocks(g), blocks(curvature)))
        return jax.tree.map(self.kernels.psum, sums)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearLearner:
    design: Design

    def basis(self, round: Round, trees: GrownTree) -> Design:
        return self.design

    def fit(self, method: Method, round: Round, design: Design) -> Array:
        return fit_line(method, round, design)


def fit_line(method: Method, round: Round, design: Terms) -> Array:
    """The coefficients by the method's `line` rule, or else from its split rule's system."""
    if method.line is not None:
        return method.line(round, design)
    criterion = method.split(round)
    return design.solve(criterion.g, criterion.curvature, criterion.reg_lambda)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoTrees:
    """The grower of a linear learner, whose shape is fixed."""

    def grow(self, criterion: Criterion, sampled: Array, index: Array, k: Array) -> PyTree:
        return None
