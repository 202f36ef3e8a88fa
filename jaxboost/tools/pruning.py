"""What CART does to its one tree after growing it: centres the thresholds, and prunes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxboost.model.forest import Forest

Error = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""(targets [rows, outputs], predictions [rows, outputs] or [outputs]) → each row's error."""


class Sample(NamedTuple):
    matrix: np.ndarray  # [rows, features], as the model's schema encodes them
    targets: np.ndarray  # [rows, outputs]
    weight: np.ndarray

    def minus(self, constant: np.ndarray) -> "Sample":
        return self._replace(targets=self.targets - constant)


class Partition:
    """How a forest of one tree divides a sample's rows."""

    def __init__(self, tree: Forest, categorical: np.ndarray, matrix: np.ndarray) -> None:
        self.sides: list[tuple[np.ndarray, np.ndarray]] = []
        """The rows that each split sends left and right."""
        self.leaf = np.zeros(len(matrix), int)
        """Each row's leaf."""
        members = [np.arange(len(matrix))]
        for s, (parent, feature) in enumerate(zip(tree.parent, tree.feature, strict=True)):
            rows = members[parent]
            left = _goes_left(tree, s, matrix[rows, feature].astype(float), categorical[feature])
            members[parent], right = rows[left], rows[~left]
            members.append(right)
            self.sides.append((members[parent], right))
            self.leaf[right] = s + 1

    def rows(self, split: int) -> np.ndarray:
        return np.concatenate(self.sides[split])


def centre_thresholds(tree: Forest, categorical: np.ndarray, train: Sample) -> Forest:
    """Put each threshold midway between its node's nearest values. No training row changes leaf.

    Where the node has no missing values, they go to the larger side. On a tie they go right, as in
    scikit-learn.
    """
    threshold = tree.threshold.copy()
    missing_left = tree.missing_left.copy()
    needs_float64 = tree.needs_float64.copy()
    sides = Partition(tree, categorical, train.matrix).sides
    for s in np.flatnonzero(~categorical[tree.feature]):
        left, right = (train.matrix[rows, tree.feature[s]].astype(float) for rows in sides[s])
        below, above = float(np.fmax.reduce(left)), float(np.fmin.reduce(right))
        middle = below / 2 + above / 2
        # An infinity, rounding or a side of missing values may leave no point between.
        if below < middle < above:
            threshold[s] = middle
            if needs_float64[s]:
                needs_float64[s] = not float(np.float32(below)) <= middle < float(np.float32(above))
        if len(left) == len(right):
            missing_left[s] = np.isnan(left).any()
    return dataclasses.replace(
        tree, threshold=threshold, missing_left=missing_left, needs_float64=needs_float64
    )


def prune(
    tree: Forest, categorical: np.ndarray, train: Sample, held_out: Sample, error: Error
) -> Forest:
    """From the bottom up, replace each subtree by a leaf unless that raises the held-out error."""
    train_partition = Partition(tree, categorical, train.matrix)
    partition = Partition(tree, categorical, held_out.matrix)
    value, weight = tree.value.copy(), tree.weight.copy()
    kept = np.ones(len(tree.parent), bool)
    errors = error(held_out.targets, value[partition.leaf])
    for s in reversed(range(len(kept))):  # a split comes before all those under it
        train_rows, rows = train_partition.rows(s), partition.rows(s)
        mean = np.average(train.targets[train_rows], axis=0, weights=train.weight[train_rows])
        as_leaf = error(held_out.targets[rows], mean)
        if held_out.weight[rows] @ (as_leaf - errors[rows]) <= 0:
            kept[s], errors[rows] = False, as_leaf
            value[tree.parent[s]], weight[tree.parent[s]] = mean, train.weight[train_rows].sum()
    merged = dataclasses.replace(tree, value=value, weight=weight)
    return _with_splits(merged, _reachable(tree.parent, kept))


def _goes_left(tree: Forest, split: int, x: np.ndarray, categorical: bool) -> np.ndarray:
    if not categorical:
        return np.where(np.isnan(x), tree.missing_left[split], x <= tree.threshold[split])
    word, bit = np.divmod(np.where(np.isnan(x), 0, x + 1).astype(int), 32)
    return tree.subset[split, word] >> bit & 1 == 1


def _reachable(parent: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The splits that are kept, as are all those above them."""
    splittable = np.ones(len(parent) + 1, bool)
    for s, leaf in enumerate(parent):
        kept[s] &= splittable[leaf]
        splittable[leaf] = splittable[s + 1] = kept[s]
    return kept


def _with_splits(tree: Forest, kept: np.ndarray) -> Forest:
    leaves = np.append(True, kept)
    by_split = ("feature", "threshold", "missing_left", "needs_float64", "subset", "gain")
    by_leaf = ("value", "weight", "term", "centre", "slope")
    return dataclasses.replace(
        tree,
        n_splits=np.array([kept.sum()], np.int32),
        parent=(np.cumsum(leaves, dtype=np.int32) - 1)[tree.parent[kept]],
        **{name: getattr(tree, name)[leaves] for name in by_leaf},
        **{name: getattr(tree, name)[kept] for name in by_split},
    )
