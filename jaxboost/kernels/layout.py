"""The arrays that kernels take and return, and what each must hold."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

LANES = 4
"""A histogram's channels are padded to a multiple of this, so that a cell is whole vectors."""

TILE = 8
"""Cuts are listed in tiles of this many. The cuts of a tile are all of one node and one feature."""

MISSING_UNSEEN, MISSING_LEFT, MISSING_RIGHT = range(3)
"""Where a cut sends the node's missing values, if it has any."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseColumns:
    """Bins by column, where a numeric feature may list only the rows outside its default bin.

    Such a feature is sparse. Its entries lie from `start[f]` to `start[f + 1]`, in order of bin.
    The other features are dense, and have no entries. At least one feature is dense.
    """

    start: Array  # int32[features + 1]
    row: Array  # int32[entries or more]
    bin: Array  # uint16[entries or more]
    default_bin: Array  # int32[features]
    dense: Array  # [dense features, rows]
    dense_features: Array  # int32[dense features], rising
    place: Array  # int32[features]: the index in `dense_features`, or −1
    n_rows: Array  # int32[]: later rows are padding, and go where row 0 goes
    # At least the cells of a histogram of all the features.
    cells: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bins:
    """A binned table. Bin 0 of every feature holds its missing values.

    A histogram has one flat axis of cells, so a feature with thousands of bins does not widen the
    others. Bin b of feature f is cell `offsets[f] + b`. A sparse feature has no cells.
    """

    by_row: Array  # [rows, dense features], for histograms
    by_column: Array | SparseColumns  # [features, rows], for routing
    offsets: Array  # int32[features + 1], multiples of TILE
    n_bins: Array  # int32[features], not counting the missing bin
    categorical: Array | None  # bool[features], or None if no feature is
    cells: int = dataclasses.field(metadata={"static": True})  # at least offsets[-1]
    subset_words: int = dataclasses.field(metadata={"static": True})  # see SplitCondition.subset
    has_missing: bool = dataclasses.field(metadata={"static": True})  # in a numeric feature

    def room_for_cuts(self, nodes: int) -> int:
        """The most places that the cuts of this many nodes can take in a list."""
        room = nodes * self.cells
        if isinstance(columns := self.by_column, SparseColumns):
            # Each entry gives at most one cut, and each node and feature one unfilled tile.
            entries = len(columns.row)
            unfilled = (TILE - 1) * min(entries, nodes * len(self.n_bins))
            room += min(nodes * columns.cells, entries + unfilled)
        return room * (2 if self.has_missing else 1)


class SplitCondition(NamedTuple):
    """Tests on a row's bin, one for each split."""

    feature: Array  # int32[splits]
    threshold: Array  # int32[splits]: bins 1…threshold go left; −1 for a categorical split
    missing_left: Array  # bool[splits]
    subset: Array  # uint32[splits, words]: if categorical, bit b is set where bin b goes left


class Tree(NamedTuple):
    """A tree as a list of splits.

    All rows start in leaf 0. Split s moves the rows of leaf `parent[s]` that go right into the new
    leaf s + 1. So any list with 0 ≤ parent[s] ≤ s is a tree.
    """

    condition: SplitCondition
    parent: Array  # int32[capacity − 1]
    n_splits: Array  # int32[]: the entries in use


class Quantized(NamedTuple):
    """Rows' g and curvature, rounded to whole steps and held in one integer. See quantize.py."""

    words: Array  # int32[rows]: g's steps · 2¹⁶ + curvature's; 0 for a row that stays exact
    steps: Array  # float64[2]: the size of a step of each; 0 if no row is rounded


class RowValues(NamedTuple):
    """What a histogram adds up. Its channels are the row count, then g, then the curvature."""

    g: Array  # [outputs, rows]
    curvature: Array  # [outputs or more, rows]; its first channels go with those of g
    quantized: Quantized | None
    magnitude: Array | None = None  # float64[channels − 1]: Σ|value| over all rows, if it is known

    @property
    def channels(self) -> int:
        return 1 + len(self.g) + len(self.curvature)

    @property
    def lanes(self) -> int:
        return -(-self.channels // LANES) * LANES


class NodeRows(NamedTuple):
    """Some nodes' rows. Node i has those in `order[start[i]:start[i] + size[i]]`."""

    order: Array  # int32[rows]
    start: Array  # int32[nodes]
    size: Array  # int32[nodes]


class CutRequest(NamedTuple):
    """Which cuts to list. Nodes 2i and 2i + 1 are siblings."""

    slot: Array  # int32[nodes]: where the pool is to keep the node's histogram, or −1
    subtract: Array  # bool[nodes]: the slot holds the parent's histogram; take the sibling's off
    allowed: Array  # bool[nodes, features]: the features to list, all of them `in_tree`
    in_tree: Array  # bool[features]: the features that any node of the tree may ask for
    min_rows: Array  # float64[]: list only cuts with this many rows on each side, at least 1
    smoothing: Array  # float64[outputs]: added to a category's curvature when they are sorted


class Cuts(NamedTuple):
    """The ways to split some nodes, in no particular order.

    A numeric feature has a cut after each bin that holds rows, for each side that the node's
    missing values can go to. A categorical one has a cut after each of its categories in order of
    G/C, where missing is one more category. Entries that are no cut have NaN in `left`.
    """

    left: Array  # float64[channels, tiles, TILE]: the sums over the rows that go left
    total: Array  # float64[channels, tiles]: the sums over the node
    owner: Array  # int32[tiles]: node · features + feature
    label: Array  # int32[tiles, TILE]: 3 · (the last bin or rank to go left) + MISSING_…
    n_tiles: Array  # int32[]: the tiles in use
    rank: Array  # int32[nodes, cells or 0]: each category's place in the order; −1 with no rows
    n_categories: Array  # int32[nodes, features]: those that hold rows; 0 for a numeric feature
    span: Array | None = None  # int32[owners, 2]: each one's first and end tile, if they adjoin
