"""Evaluates a forest on a matrix: bins it at the thresholds in use, and runs the host kernels."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.data.sparse import Matrix, SparseTable
from jaxboost.kernels.host import BinnedTrees, prepare_forest
from jaxboost.model.forest import Forest
from jaxboost.model.sparse import SparseForest


class Predictor:
    """Takes matrices that the schema has encoded. It is safe to share between threads."""

    def __init__(self, forest: Forest, schema: Schema, n_outputs: int) -> None:
        self._forest, self._n_outputs = forest, n_outputs
        self._kernel = prepare_forest(_binned(forest, schema, n_outputs))
        self._final_coefficients = forest.coefficients()
        self._first_leaf = forest.offsets + np.arange(len(forest.offsets))

    def sums(self, matrix: Matrix, rounds: int | None) -> np.ndarray:
        """The trees' part of the scores after that many rounds, or all, as [rows, outputs]."""
        forest = self._forest
        coefficients = self._final_coefficients if rounds is None else forest.coefficients(rounds)
        if isinstance(matrix, SparseTable):
            return self._sparse.sums(matrix, coefficients)
        sums = self._kernel.sums(matrix, coefficients)
        if forest.has_linear_leaves:
            leaves_in = self._router(matrix)
            for tree in np.flatnonzero(coefficients).tolist():
                self._add_slopes(tree, coefficients[tree], matrix, leaves_in(tree), sums)
        return sums

    def stages(self, matrix: Matrix) -> Iterator[np.ndarray]:
        """The same after each round."""
        forest, leaves_in = self._forest, self._router(matrix)
        first_tree = np.cumulative_sum(forest.n_trees, include_initial=True).tolist()
        sums = change = np.zeros((len(matrix), self._n_outputs))
        weights = forest.step

        def add_round(r: int, coefficient: float, scores: np.ndarray) -> None:
            for tree in range(first_tree[r], first_tree[r + 1]):
                leaves = leaves_in(tree)
                self._kernel.add_tree(tree, coefficient, leaves, scores)
                if forest.has_linear_leaves:
                    self._add_slopes(tree, coefficient, matrix, leaves, scores)

        for r, momentum in enumerate(forest.momentum):
            change = momentum * change
            add_round(r, weights[r], change)
            sums = sums + change
            for i in range(*forest.reweighted[:, 0].searchsorted([r, r + 1])):
                for earlier in range(*forest.reweighted[i, 1:]):
                    add_round(earlier, (forest.factor[i] - 1) * weights[earlier], sums)
                    weights[earlier] *= forest.factor[i]
            yield sums

    def leaves(self, matrix: Matrix) -> np.ndarray:
        """Each row's leaf in each tree, as [rows, trees]."""
        leaves_in = self._router(matrix)
        leaves = np.empty((len(self._forest.n_splits), len(matrix)), np.int32)
        for tree in range(len(leaves)):
            leaves[tree] = leaves_in(tree)
        return leaves.T

    @functools.cached_property
    def _sparse(self) -> SparseForest:
        return SparseForest(self._kernel.trees)

    def _router(self, matrix: Matrix) -> Callable[[int], np.ndarray]:
        """A function from a tree's index to each row's leaf in it."""
        if isinstance(matrix, SparseTable):
            return functools.partial(self._sparse.leaves, table=matrix)
        return functools.partial(self._kernel.leaves, by_column=self._kernel.bins(matrix))

    def _add_slopes(
        self,
        tree: int,
        coefficient: float,
        matrix: Matrix,
        leaves: np.ndarray,
        scores: np.ndarray,
    ) -> None:
        """Adds to scores [rows, outputs] what a tree's linear leaves give besides their values."""
        assert isinstance(matrix, np.ndarray)  # `Model.matrix_of` sees to that
        forest, rows = self._forest, np.arange(len(matrix))
        leaf = self._first_leaf[tree] + leaves
        outputs = scores[:, forest.output[tree] : forest.output[tree] + forest.width]
        for j in range(forest.term.shape[1]):
            term = forest.term[leaf, j]
            x = matrix[rows, term] - forest.centre[leaf, j]
            x = np.where((term >= 0) & np.isfinite(x), x, 0)
            outputs += coefficient * x[:, None] * forest.slope[leaf, j]


def _binned(forest: Forest, schema: Schema, n_outputs: int) -> BinnedTrees:
    """The trees on just the columns that they split, with their thresholds as the bins' edges."""
    columns, feature = np.unique(forest.feature, return_inverse=True)
    by_feature = np.argsort(feature)
    bounds = np.cumulative_sum(np.bincount(feature), include_initial=True)
    edges, threshold = [], np.full(len(feature), -1)
    for column, start, end in zip(columns, bounds[:-1], bounds[1:], strict=True):
        if schema.kinds[column] == "category":
            edges.append(np.arange(len(schema.levels[column]) - 1.0))  # code c is in bin c + 1
        else:
            splits = by_feature[start:end]
            distinct, index = np.unique(forest.threshold[splits], return_inverse=True)
            edges.append(distinct)
            threshold[splits] = index + 1
    return BinnedTrees(
        columns=columns,
        edges=edges,
        feature=feature,
        threshold=threshold,
        missing_left=forest.missing_left,
        subset=forest.subset,
        parent=forest.parent,
        offsets=forest.offsets,
        output=forest.output,
        value=forest.value,
        n_outputs=n_outputs,
    )
