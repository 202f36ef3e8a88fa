"""One tree of a forest as linked nodes, which is how people and other libraries read trees."""

from typing import NamedTuple, Self

import numpy as np

from jaxboost.model.forest import Forest


class Nodes(NamedTuple):
    """Arrays over a tree's nodes. Node 0 is the root, and children come after their parents."""

    left: np.ndarray  # the right child is the node after it; −1 at a leaf
    split: np.ndarray  # index among the forest's splits; −1 at a leaf
    leaf: np.ndarray  # index among the forest's leaves; −1 at a split
    weight: np.ndarray  # W

    @classmethod
    def of(cls, forest: Forest, mirrored: np.ndarray | None = None) -> list[Self]:
        """Every tree. The splits that `mirrored` marks have their two sides swapped."""
        mirrored = np.zeros(len(forest.parent), bool) if mirrored is None else mirrored
        return [
            cls._of_tree(forest, tree, first, mirrored)
            for tree, first in enumerate(forest.offsets[:-1])
        ]

    @classmethod
    def _of_tree(cls, forest: Forest, tree: int, first: int, mirrored: np.ndarray) -> Self:
        splits = range(first, first + forest.n_splits[tree])
        left, split, leaf = np.full((3, 2 * len(splits) + 1), -1)
        node_of_leaf = [0]
        for s in splits:
            node = node_of_leaf[forest.parent[s]]
            child = 2 * len(node_of_leaf) - 1
            left[node], split[node] = child, s
            stays, moves = (child + 1, child) if mirrored[s] else (child, child + 1)
            node_of_leaf[forest.parent[s]] = stays
            node_of_leaf.append(moves)
        leaf[node_of_leaf] = first + tree + np.arange(len(node_of_leaf))
        weight = forest.weight[leaf]
        for node in np.flatnonzero(left >= 0)[::-1]:
            weight[node] = weight[left[node]] + weight[left[node] + 1]
        return cls(left, split, leaf, weight)
