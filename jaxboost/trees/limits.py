"""The options that shape a tree."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Limits:
    """Numbers are traced, so that changing one compiles nothing. Only array sizes are static."""

    max_depth: Any
    max_leaves: Any
    min_samples_leaf: Any
    min_child_weight: Any
    min_equivalent_samples: Any
    gamma: Any
    feature_index: (
        Any  # int32[features]: counts the features that sampling may drop; −1 for the others
    )
    feature_counts: (
        Any  # int32[3]: how many of those there are, in a tree's sample, and in a node's
    )
    monotone: Any | None  # [features]: +1, −1 or 0
    interactions: Any | None  # bool[sets, features]: a path uses features of one set only
    capacity: int = dataclasses.field(metadata={"static": True})  # leaves that the arrays can hold
    slots: int = dataclasses.field(
        metadata={"static": True}
    )  # histograms kept for nodes yet to be split
    batch: int = dataclasses.field(metadata={"static": True})  # nodes split in one step
    packs: bool = dataclasses.field(
        metadata={"static": True}
    )  # whether rounding the rows would save time
    best_first: bool = dataclasses.field(metadata={"static": True})
