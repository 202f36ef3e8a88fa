"""Splits and trees by brute force in NumPy, from rows and with no histogram."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxboost.kernels.layout import TILE, Bins

CATEGORICAL = 3  # the last of `binned_table`'s features


def binned_table(n):
    """Three numeric features, the first with missing values, and a categorical one with them."""
    rng = np.random.default_rng(0)
    n_bins = np.int32([20, 7, 12, 5])
    by_row = rng.integers([0, 1, 1, 0], n_bins + 1, (n, 4)).astype(np.uint8)
    offsets = TILE * np.cumsum([0, *(n_bins // TILE + 1)], dtype=np.int32)
    categorical = np.arange(4) == CATEGORICAL
    return Bins(by_row, by_row.T, offsets, n_bins, categorical, int(offsets[-1]), 1, True)


def left_sides(bins, rows, feature):
    """Every way in which one feature can part the rows, as a mask of those that go left."""
    column, n_bins = bins.by_row[rows, feature], bins.n_bins[feature]
    if bins.categorical[feature]:
        for size in range(1, n_bins + 1):
            for subset in itertools.combinations(range(n_bins + 1), size):
                yield np.isin(column, subset)
    else:
        for threshold, missing_left in itertools.product(range(1, n_bins + 1), (True, False)):
            yield np.where(column == 0, missing_left, column <= threshold)


def goes_left(bins, condition, split):
    """For every row of the table, what one `SplitCondition` says."""
    column = bins.by_column[condition.feature[split]].astype(int)
    if condition.threshold[split] < 0:
        return (condition.subset[split, column // 32] >> column % 32) % 2 == 1
    return np.where(
        column == 0, condition.missing_left[split], column <= condition.threshold[split]
    )


class Split(NamedTuple):
    gain: float
    feature: int
    left: np.ndarray  # of rows
    right: np.ndarray


def best_split(bins, rows, features, score, is_allowed):
    """The split of the rows with the largest score(left) + score(right) − score(rows), if any."""
    best, before = None, score(rows)
    for feature in features:
        for side in left_sides(bins, rows, feature):
            left, right = rows[side], rows[~side]
            if len(left) and len(right) and is_allowed(feature, left, right):
                gain = score(left) + score(right) - before
                if best is None or gain > best.gain + 1e-10:
                    best = Split(gain, feature, left, right)
    return best


def grow(rows, find_split, max_depth, max_leaves):
    """The leaves' rows and the splits' gains, taking the largest gain first."""
    leaves, gains = [(rows, 0, find_split(rows))], []
    while len(leaves) < max_leaves:
        open_leaves = [
            (split.gain, i)
            for i, (_, depth, split) in enumerate(leaves)
            if split and depth < max_depth
        ]
        if not open_leaves:
            break
        _, depth, split = leaves.pop(max(open_leaves)[1])
        leaves += [(child, depth + 1, find_split(child)) for child in (split.left, split.right)]
        gains.append(split.gain)
    return [rows for rows, _, _ in leaves], gains
