"""Linear trees: each leaf is a ridge fit on the numeric features of its path, as in LightGBM.

A tree's coefficients are [outputs, terms]: every leaf's intercept, then every leaf's first slope,
and so on. The method's `line` rule sets them, as it does a linear learner's.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import GrownTree
from jaxboost.core.learner import Grower, Leaves, TreeLearner, spread
from jaxboost.core.method import Method, Round
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.layout import Tree
from jaxboost.kernels.linalg import solve
from jaxboost.methods.design import fit_line

MAX_SLOPES = 16  # of a longer path, a leaf uses the features that came into it last
JITTER = 1e-10  # of a leaf's curvature, on each slope, so that collinear features have a solution


class Numbers(NamedTuple):
    """The features as they are, without bins."""

    x: Array  # [features, rows]
    variance: Array  # [features]; 0 for those that no leaf may use, such as categories


def centred(x: Array, leaf: Array, feature: Array, centre: Array) -> Array:
    """Each row's terms [slopes, rows] in one tree. A value that is not finite is at the centre."""
    own = feature.T[:, leaf]
    values = jnp.take_along_axis(x, jnp.maximum(own, 0), axis=0) - centre.T[:, leaf]
    return jnp.where((own >= 0) & jnp.isfinite(values), values, 0)


def columns_of(x: Array, leaf: Array, terms: tuple[Array, Array]) -> Array:
    """[trees, 1 + slopes, rows]: ones for the intercept, then the terms."""
    columns = lax.map(lambda tree: centred(x, *tree), (leaf, *terms))
    return jnp.concatenate([jnp.ones_like(columns[:, :1]), columns], axis=1)


def spread_lines(values: Array, leaf: Array, columns: Array) -> Array:
    """Each row's value [outputs, rows], from coefficients [outputs, terms]."""
    by_column = values.reshape(len(values), columns.shape[1], -1)
    terms = (spread(by_column[:, j], leaf) * columns[:, j] for j in range(columns.shape[1]))
    return sum(terms, jnp.zeros(()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearTreeGrower:
    """Gives another grower's trees their `terms`.

    Those are each leaf's features, with −1 for none, and their means in it, as [leaves, slopes].
    """

    grower: Grower
    numbers: Numbers
    weight: Array  # [rows]
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    slopes: int = dataclasses.field(metadata={"static": True})

    def grow(self, criterion: Criterion, sampled: Array, index: Array, k: Array) -> GrownTree:
        grown = self.grower.grow(criterion, sampled, index, k)
        feature = self._path_features(grown.tree)
        x = jnp.take_along_axis(self.numbers.x, jnp.maximum(feature.T[:, grown.leaf], 0), axis=0)
        weight = jnp.where(jnp.isfinite(x), self.weight, 0).astype(float)
        arrays = [jnp.where(weight > 0, weight * x, 0), weight]
        sums, W = self.kernels.leaf_sums(grown.leaf, sampled, arrays, len(feature))
        usable = (feature >= 0) & (W.T > 0)
        terms = jnp.where(usable, feature, -1), jnp.where(usable, (sums / W).T, 0)
        return grown._replace(terms=terms)

    def _path_features(self, tree: Tree) -> Array:
        def split(s: Array, paths: Array) -> Array:
            path, feature = paths[tree.parent[s]], tree.condition.feature[s]
            is_new = (self.numbers.variance[feature] > 0) & jnp.all(path != feature)
            path = jnp.where(is_new, jnp.append(feature, path[:-1]), path)
            return paths.at[jnp.stack([tree.parent[s], s + 1])].set(path)

        none = jnp.full((len(tree.parent) + 1, self.slopes), -1, jnp.int32)
        return lax.fori_loop(jnp.int32(0), tree.n_splits, split, none)


@dataclasses.dataclass(frozen=True)
class LinearLeaves:
    """The terms of a round's linear trees. `penalty` and `solve` are for one tree's."""

    leaves: Leaves
    columns: Array  # [trees, 1 + slopes, rows]
    variance: Array  # [trees, 1 + slopes, leaves]: 1 for the intercept, and 0 for no feature

    @property
    def weight(self) -> Array:
        """[trees, terms]: W for the intercepts, and 0 for the slopes."""
        weight = self.leaves.weight
        return jnp.pad(weight, ((0, 0), (0, self.variance[0].size - weight.shape[1])))

    @property
    def penalty(self) -> Array:
        """The ridge is ½λ Σ penalty · coefficient², so the features' units do not matter."""
        return self.variance[0].ravel()

    def of_tree(self, k: Array) -> Self:
        if len(self.columns) == 1:
            return self
        return type(self)(self.leaves.of_tree(k), self.columns[k][None], self.variance[k][None])

    def spread(self, values: Array, dtype: DTypeLike | None = None) -> Array:
        return jnp.asarray(spread_lines(values, self.leaves.trees.leaf, self.columns), dtype)

    def solve(self, g: Array, curvature: Array, reg_lambda: Array) -> Array:
        """In each leaf, the minimum of Σ g·v + ½·curvature·v² plus the ridge, or else NaN."""
        if curvature.ndim == 3:
            raise ValueError('base_learner="linear_tree" cannot go with hessian="full".')
        columns, variance = self.columns[0], self.variance[0]
        is_slope = jnp.arange(len(columns))[:, None] > 0

        def one_output(own: tuple[Array, Array, Array]) -> Array:
            g, c, reg_lambda = own
            A = lax.map(lambda column: self.leaves.sum(c * column * columns)[0], columns)
            (b,) = self.leaves.sum(g * columns)
            ridge = (reg_lambda + JITTER * abs(A[0, 0]) * is_slope) * variance + (variance == 0)
            return jnp.where(b.any(0), -solve(A, ridge, b), 0).ravel()

        return lax.map(one_output, (g, curvature, reg_lambda))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearTreeLearner:
    numbers: Numbers

    def basis(self, round: Round, trees: GrownTree) -> LinearLeaves:
        assert trees.terms is not None
        feature = trees.terms[0].mT
        variance = jnp.where(feature >= 0, self.numbers.variance[feature], 0)
        variance = jnp.concatenate([jnp.ones_like(variance[:, :1]), variance], axis=1)
        leaves = TreeLearner().basis(round, trees)
        return LinearLeaves(leaves, columns_of(self.numbers.x, trees.leaf, trees.terms), variance)

    def fit(self, method: Method, round: Round, leaves: LinearLeaves) -> Array:
        return fit_line(method, round, leaves)
