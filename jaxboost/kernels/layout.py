"""The arrays that kernels take, and what each must hold. Kernels trust these invariants."""

from typing import NamedTuple

from jax import Array

LANES = 4
"""A histogram's channels are padded to a multiple of this, so that a bin is whole vectors."""

TILE = 32
"""Each feature's bins are padded to whole tiles, so that features of any size share one flat axis."""


class Rule(NamedTuple):
    """Tests on a row's bin, one per split. Bin 0 holds missing values."""

    feature: Array  # int32[splits]
    threshold: Array  # int32[splits]: bins 1…threshold go left; −1 for a categorical split
    missing_left: Array  # bool[splits]
    subset: Array  # uint32[splits, words]: if categorical, bit b is set where bin b goes left


class Tree(NamedTuple):
    """A tree as its splits. All rows start in leaf 0; split s moves those of leaf `parent[s]` that go
    right into the new leaf s + 1. Any list with 0 ≤ parent[s] ≤ s is a tree."""

    rule: Rule
    parent: Array  # int32[capacity]
    n_splits: Array  # int32[]: the entries in use, fewer than the capacity


class Trees(NamedTuple):
    """Many trees, end to end. Tree t has splits offsets[t]…offsets[t+1], and leaves from offsets[t] + t."""

    rule: Rule
    parent: Array  # int32[splits]
    offsets: Array  # int32[trees + 1]
    output: Array  # int32[trees]: the first output that the tree adds to
    value: Array  # float64[leaves, width]


class RunningSums(NamedTuple):
    """What would go left at each cut of each feature."""

    sums: (
        Array  # float64[channels, nodes, cells]: channels are the row count, then g, then curvature
    )
    place: Array  # int32[nodes, cells]: each level's place in the order summed, or −1 if it has no rows
