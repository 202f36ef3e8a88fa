"""`TreeGrower.grow`, against growing the same tree by brute force."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import TreeGrower
from tests.core import oracle

N = 600
BINS = oracle.binned_table(N)
NUMERIC_BINS = dataclasses.replace(BINS, categorical=np.zeros(4, bool))
CAPACITY = 1024

grow = jax.jit(TreeGrower.grow)


def grower(kernels, bins, best_first, max_depth, max_leaves, min_samples_leaf, gamma):
    """Its steps are narrower than a level, and its pool holds few of the tree's histograms."""
    return TreeGrower(
        bins=bins,
        max_depth=np.int32(max_depth),
        max_leaves=np.int32(max_leaves),
        min_samples_leaf=np.float64(min_samples_leaf),
        min_child_weight=np.float64(0),
        min_equivalent_samples=np.float64(0),
        gamma=np.float64(gamma),
        seed=np.uint32(0),
        feature_rank=np.arange(4, dtype=np.int32),
        feature_counts=np.int32([4, 4, 4]),
        monotone=None,
        interactions=None,
        kernels=kernels,
        best_first=best_first,
        capacity=CAPACITY,
        batch=1 if best_first else 2,
        slots=5,
        n_steps=None,
        typical_steps=0,
    )


@pytest.mark.parametrize(
    ("best_first", "max_depth", "max_leaves", "min_samples_leaf", "gamma", "reg_lambda"),
    [
        (False, 1, CAPACITY, 1, 0, 1),
        (False, 5, CAPACITY, 1, 0, 0),
        (False, 6, CAPACITY, 8, 0, 1),
        (False, 99, CAPACITY, 2, 2.5, 1),
        (True, 99, 2, 1, 0, 1),
        (True, 99, 25, 1, 0, 0),
        (True, 4, 11, 8, 0, 1),
        (True, 99, 500, 2, 2.5, 1),
    ],
)
def test_a_tree_is_the_one_that_brute_force_grows(
    kernels, best_first, max_depth, max_leaves, min_samples_leaf, gamma, reg_lambda
):
    rng = np.random.default_rng(0)
    sampled, x = rng.random(N) < 0.8, BINS.by_column
    g = sampled * (rng.normal(size=N) + np.sin(x[0] / 3) + (x[1] > 3) * (x[3] % 2))
    h = sampled * rng.uniform(0.5, 1.5, N)
    # Only with λ = 0 and no limit on a leaf does sorting the categories find their best subset.
    bins = BINS if reg_lambda == 0 else NUMERIC_BINS

    def find_split(rows):
        split = oracle.best_split(
            bins,
            rows,
            range(4),
            score=lambda rows: g[rows].sum() ** 2 / (h[rows].sum() + reg_lambda),
            is_allowed=lambda _, left, right: min(len(left), len(right)) >= min_samples_leaf,
        )
        return split if split and split.gain > gamma else None

    leaves, gains = oracle.grow(np.flatnonzero(sampled), find_split, max_depth, max_leaves)

    options = best_first, max_depth, max_leaves, min_samples_leaf, gamma
    criterion = Criterion(g[None], h[None], np.float64([reg_lambda]))
    tree, gain, leaf, _ = jax.device_get(
        grow(grower(kernels, bins, *options), criterion, sampled, 0, 0)
    )

    assert tree.n_splits == len(gains)
    found = [np.flatnonzero(sampled & (leaf == i)).tolist() for i in range(tree.n_splits + 1)]
    assert sorted(found) == sorted(rows.tolist() for rows in leaves)
    in_order = np.asarray if best_first else np.sort
    assert_allclose(in_order(gain[: tree.n_splits] + gamma), in_order(gains), rtol=1e-9)

    # Rows outside the sample follow the same splits.
    expected, depth = np.zeros(N, int), np.zeros(CAPACITY, int)
    depths = []
    for split, parent in enumerate(tree.parent[: tree.n_splits]):
        expected[(expected == parent) & ~oracle.goes_left(bins, tree.condition, split)] = split + 1
        depths.append(depth[parent])
        depth[[parent, split + 1]] = depth[parent] + 1
    assert_array_equal(leaf, expected)
    assert best_first or depths == sorted(depths)
