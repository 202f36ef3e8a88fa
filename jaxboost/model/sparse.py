"""Evaluates trees on a sparse table, of which it expands a block of rows and columns at a time."""

from collections.abc import Iterator

import numpy as np

from jaxboost.data.sparse import SparseTable
from jaxboost.kernels.host import BinnedTrees, NumpyForest, prepare_forest

BLOCK_VALUES = 2**22


class SparseForest:
    """Expands only the columns that the trees split."""

    def __init__(self, trees: BinnedTrees) -> None:
        self._trees = trees
        self._kernel = prepare_forest(trees._replace(columns=np.arange(len(trees.columns))))

    def sums(self, table: SparseTable, coefficients: np.ndarray) -> np.ndarray:
        blocks = _blocks(table, self._trees.columns)
        return np.concatenate([self._kernel.sums(block, coefficients) for block in blocks])

    def leaves(self, tree: int, table: SparseTable) -> np.ndarray:
        """Each row's leaf in one tree, from just that tree's columns."""
        columns, kernel = self._one_tree(tree)
        blocks = _blocks(SparseTable(table.by_column), columns)
        return np.concatenate([kernel.leaves(0, kernel.bins(block)) for block in blocks])

    def _one_tree(self, tree: int) -> tuple[np.ndarray, NumpyForest]:
        trees = self._trees
        first, end = trees.offsets[tree : tree + 2]
        used, feature = np.unique(trees.feature[first:end], return_inverse=True)
        one = trees._replace(
            columns=np.arange(len(used)),
            edges=[trees.edges[j] for j in used],
            feature=feature,
            threshold=trees.threshold[first:end],
            missing_left=trees.missing_left[first:end],
            subset=trees.subset[first:end],
            parent=trees.parent[first:end],
            offsets=np.array([0, end - first]),
            output=trees.output[tree : tree + 1],
            value=trees.value[first + tree : end + tree + 1],
        )
        return trees.columns[used], prepare_forest(one)


def _blocks(table: SparseTable, columns: np.ndarray) -> Iterator[np.ndarray]:
    """These columns as dense arrays of some rows each. A table with no rows gives one."""
    part = table.matrix[:, columns].tocsr()
    size = max(512, BLOCK_VALUES // max(1, len(columns)))
    for first in range(0, max(1, len(table)), size):
        yield part[first : first + size].toarray(order="F")
