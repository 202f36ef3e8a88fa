"""A table that is binned once and trained on many times."""

import copy as copying
import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxboost.checks import check_columns, check_integer
from jaxboost.data.binning import find_edges
from jaxboost.data.partition import Shard
from jaxboost.data.rows import Rows
from jaxboost.data.schema import SPARSE_REFUSED, Schema
from jaxboost.data.sparse import SparseTable
from jaxboost.kernels.layout import Bins
from jaxboost.training.bins import lay_out
from jaxboost.training.device_bins import bin_on_device, can_bin_on_device
from jaxboost.training.devices import Devices, devices_for


class Dataset:
    """Rows for `fit`, binned once so that many fits can share the work.

    The arguments mean what they do in `fit`, and `schema=model.schema` reads the columns as that
    model does. As an `eval_set`, a Dataset is binned again with the training set's edges, so it
    keeps a copy of X. With `copy=False` it keeps a reference, and X must then stay unchanged.
    """

    def __init__(
        self,
        X: object,
        y: object = None,
        *,
        sample_weight: ArrayLike | None = None,
        base_margin: ArrayLike | None = None,
        group: ArrayLike | None = None,
        max_bins: int = 255,
        categorical_features: Iterable[int | str] | None = None,
        mesh: Mesh | None = None,
        schema: Schema | None = None,
        copy: bool = True,
    ) -> None:
        self.max_bins = check_integer("max_bins", max_bins, 2, 65_535)
        devices = devices_for(mesh)
        with devices.failing_together():
            categorical = check_columns("categorical_features", categorical_features)
            stays = can_bin_on_device(X) and not categorical and mesh is None and schema is None
            given = X, y, sample_weight, base_margin, group
            self.rows = Rows.of(*given, copy=copy, stays_on_device=stays)
            check_dense_on_mesh(self.rows, devices)
            if schema is not None:
                _check_categorical(schema, schema.positions(categorical, "categorical_features"))
            if stays:
                self._bin_on_device()
            else:
                self._bin(schema or Schema.of(self.rows.table, categorical), devices)

    def __len__(self) -> int:
        """The number of rows of positive weight."""
        return len(self.rows)

    def __repr__(self) -> str:
        features = len(self.schema.kinds)
        return f"Dataset({len(self):,} rows, {features:,} features, max_bins={self.max_bins})"

    def for_fit(self, schema: Schema | None, devices: Devices) -> Self:
        """@private The rows, binned again if an earlier model's schema or the processes differ."""
        check_dense_on_mesh(self.rows, devices)
        if devices.n_processes == self.n_processes and schema in (None, self.schema):
            return self
        if schema is None:
            schema = dataclasses.replace(self.schema, levels=((),) * len(self.schema.levels))
        else:
            labels = self.schema.names or range(len(self.schema.kinds))
            columns = [
                x for x, kind in zip(labels, self.schema.kinds, strict=True) if kind == "category"
            ]
            known = [
                x for x in columns if not schema.names or x in schema.names or isinstance(x, int)
            ]
            _check_categorical(schema, schema.positions(known, "categorical_features"))
        other = copying.copy(self)
        other._bin(schema, devices)
        return other

    def bins_of(self, shard: Shard) -> Bins:
        """@private The bins of one device's rows."""
        if shard.size == len(self) and shard.length == len(self.bins.by_row):
            return self.bins
        by_row, by_column = np.asarray(self.bins.by_row), np.asarray(self.bins.by_column)
        return dataclasses.replace(
            self.bins, by_row=shard.take(by_row), by_column=shard.take(by_column, 1)
        )

    def _bin_on_device(self) -> None:
        X, self.n_processes = self.rows.source, 1
        self.schema = Schema.of(np.zeros((0, X.shape[1])))
        self.edges, self.bins = bin_on_device(X, self.schema, self.max_bins)

    def _bin(self, schema: Schema, devices: Devices) -> None:
        self.n_processes = devices.n_processes
        if devices.n_processes == 1:
            self.schema, matrix = schema.learn_and_encode(self.rows.table)
            self.edges = find_edges(matrix, self.schema, self.max_bins)
        else:
            from jaxboost.distributed import agreement

            self.rows = agreement.agreed_rows(self.rows)
            self.schema = agreement.agreed_schema(schema, self.rows.table)
            matrix = self.schema.encode(self.rows.table)
            self.edges = agreement.agreed_edges(matrix, self.schema, self.max_bins)
        bins = lay_out(matrix, self.edges, self.schema.categorical)
        has_missing = bool(devices.concatenate(np.array([bins.has_missing])).any())
        self.bins = dataclasses.replace(bins, has_missing=has_missing)


def check_dense_on_mesh(rows: Rows, devices: Devices) -> None:
    if devices.axis is not None and isinstance(rows.source, SparseTable):
        raise TypeError(SPARSE_REFUSED)


def _check_categorical(schema: Schema, declared: list[int]) -> None:
    for j in declared:
        if schema.kinds[j] != "category":
            raise ValueError(
                f"categorical_features has the column {schema.labels[j]!r}, which init_model was "
                f"trained on as a {schema.kinds[j]}. Leave it out, or train a new model."
            )
