"""A table that is binned once and trained on many times."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxboost.checks import check_columns, check_integer
from jaxboost.data.agreement import agreed_rows, agreed_schema
from jaxboost.data.binning import find_edges
from jaxboost.data.rows import Rows
from jaxboost.data.schema import Schema
from jaxboost.kernels import backends as kernels
from jaxboost.kernels.layout import TILE
from jaxboost.shapes import Sizes, next_power, padded_rows, shareable_zeros
from jaxboost.sharding.deal import Deal
from jaxboost.sharding.peers import Peers
from jaxboost.sharding.shards import Shards

_padded_cells = Sizes(4 * TILE, least=24 * TILE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bins:
    """A table's bins, and where each feature lies in a histogram's flat axis of cells."""

    by_row: Array  # [rows, features], for histograms
    by_column: Array  # [features, rows], for routing
    offsets: Array  # int32[features + 1]: each feature's first cell, a multiple of TILE
    feature_of_tile: Array  # int32[cells / TILE]; padding counts as the last feature's
    n_bins: Array  # int32[features], not counting the missing bin
    categorical: Array | None  # bool[features], or None if there is no such feature
    subset_words: int = dataclasses.field(metadata={"static": True})
    has_missing: bool = dataclasses.field(
        metadata={"static": True}
    )  # in a feature that is not categorical

    def dealt(self, deal: Deal) -> Self:
        return dataclasses.replace(
            self, by_row=deal.put(self.by_row), by_column=deal.put(self.by_column, 1)
        )


class Dataset:
    """Rows for `fit`, binned once so that many fits can share the work.

    The arguments mean what they do in `fit`, and `schema=model.schema` reads the columns as that model
    does. As an `eval_set`, a Dataset is binned again with the training set's edges, so it keeps a
    copy of X. With `copy=False` it keeps a reference, and X must then stay unchanged.
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        max_bins: int = 255,
        categorical_features: Iterable[int | str] | None = None,
        backend: str = "auto",
        mesh: jax.sharding.Mesh | None = None,
        schema: Schema | None = None,
        copy: bool = True,
    ) -> None:
        self.max_bins = check_integer("max_bins", max_bins, 2, 65_535)
        shards = Shards.of(mesh)
        with shards.peers.together():
            self.rows = Rows.of(X, y, sample_weight, base_margin, group, copy=copy)
            categorical = check_columns("categorical_features", categorical_features)
            schema = schema or agreed_schema(
                Schema.of(self.rows.table, categorical), self.rows.table, shards.peers
            )
            self._bin(schema, kernels.choose(backend), shards)

    def __len__(self) -> int:
        """The number of rows of positive weight."""
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} rows, {len(self.schema.kinds):,} features, max_bins={self.max_bins})"

    def recoded(self, schema: Schema | None, kernels: kernels.Kernels, shards: Shards) -> Self:
        """The same rows, with their columns and codes as an earlier model knows them, and as the peers do."""
        if shards.peers == self.peers and schema in (None, self.schema):
            return self
        unlearnt = dataclasses.replace(self.schema, levels=((),) * len(self.schema.levels))
        other = copy.copy(self)
        other._bin(
            schema or agreed_schema(unlearnt, self.rows.table, shards.peers), kernels, shards
        )
        return other

    def _bin(self, schema: Schema, kernels: kernels.Kernels, shards: Shards) -> None:
        peers = shards.peers
        self.peers: Peers = peers
        peers.agree("max_bins", self.max_bins)
        self.rows = agreed_rows(self.rows, peers)
        self.schema = schema.learn_levels(self.rows.table)
        matrix = self.schema.encode(self.rows.table)
        self.edges = find_edges(matrix, self.schema, self.max_bins, peers)
        with jax.enable_x64(True):
            by_column = self.edges.bins(matrix, padded_rows.at_least(len(self)), kernels)
        self.bins = _lay_out(
            by_column, len(self), self.edges.n_bins, self.schema.categorical, shards
        )


def _lay_out(
    by_column: np.ndarray, n: int, n_bins: np.ndarray, categorical: np.ndarray, shards: Shards
) -> Bins:
    peers, by_row = shards.peers, shareable_zeros(by_column.T.shape, by_column.dtype)
    for first in range(0, n, 4096):  # a block at a time stays in the cache
        by_row[first : first + 4096] = by_column[:, first : first + 4096].T
    tiles = n_bins // TILE + 1
    offsets = TILE * np.cumsum([0, *tiles], dtype=np.int32)
    # Features with a full set of bins are as wide in every fold, and need no room to differ.
    cells = (
        offsets[-1]
        if len(n_bins) > 3 and (n_bins % 256 == 255).all()
        else _padded_cells.at_least(int(offsets[-1]))
    )
    feature_of_tile = np.searchsorted(
        offsets[1:-1], np.arange(0, peers.max(cells), TILE), side="right"
    )
    arrays: dict[str, Any] = {
        "offsets": offsets,
        "feature_of_tile": feature_of_tile.astype(np.int32),
    }
    arrays |= {"n_bins": n_bins, "categorical": categorical if categorical.any() else None}
    # Rows that are meant for a mesh may not fit on one device, so they wait on the host to be dealt.
    rows: dict[str, Any] = {"by_row": by_row, "by_column": by_column}
    return Bins(
        **(jax.device_put(rows) if shards.mesh is None else rows),
        **jax.device_put(arrays),
        subset_words=next_power(tiles[categorical].max()) if categorical.any() else 0,
        has_missing=bool(peers.max((by_column[:, :n].min(axis=1) == 0)[~categorical].any())),
    )
