"""The rows as they were given, from which each split's Datasets are cut."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax
import numpy as np

from jaxboost.checks import check_columns
from jaxboost.data.rows import Rows, read_weights
from jaxboost.data.schema import Schema
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.training.dataset import Dataset
from jaxboost.training.options import Options

ROW_OPTIONS = ("sample_weight", "base_margin", "group")
BINNING_OPTIONS = ("max_bins", "categorical_features")


@dataclasses.dataclass(frozen=True)
class SplittableData:
    rows: Rows
    is_kept: np.ndarray  # bool[the rows given]: whether each is among `rows`
    binning: dict[str, object]  # those of a Dataset given as X, which options override

    @classmethod
    def of(cls, X: object, y: object, options: Mapping[str, object]) -> Self:
        weight, margin, group = (options.get(name) for name in ROW_OPTIONS)
        if not isinstance(X, Dataset):
            rows = Rows.of(X, y, weight, margin, group)
            if weight is None:
                return cls(rows, np.ones(len(rows), bool), {})
            return cls(rows, read_weights(weight, np.shape(weight)[0]) > 0, {})  # type: ignore[call-overload]

        for name, value in zip(("y", *ROW_OPTIONS), (y, weight, margin, group), strict=True):
            if value is not None:
                raise ValueError(
                    f"X is a jb.Dataset, which holds its own {name}. Pass {name} to it instead."
                )
        names = X.schema.names or range(len(X.schema.kinds))
        categories = [names[j] for j in np.flatnonzero(X.schema.categorical)]
        binning = {"max_bins": X.max_bins, "categorical_features": categories}
        return cls(X.rows, np.ones(len(X), bool), binning)

    def for_loss(self, loss: Loss) -> Self:
        """Without the groups, unless the loss reads them. Otherwise they only shape the splits."""
        if loss.over == "group":
            return self
        return dataclasses.replace(self, rows=dataclasses.replace(self.rows, group=None))

    def schema(self, options: Mapping[str, object]) -> Schema:
        """Of all the rows, so that the models of different splits read a table alike."""
        if isinstance(previous := options.get("init_model"), Model):
            return previous.schema.learn_levels(self.rows.table)
        name = "categorical_features"
        categorical = check_columns(name, self._binning(options).get(name))
        return Schema.of(self.rows.table, categorical).learn_levels(self.rows.table)

    def max_bins(self, options: Mapping[str, object]) -> object:
        return self._binning(options).get("max_bins", Options.max_bins)

    def take(self, index: np.ndarray) -> Rows:
        rows = self.rows

        def take(array: np.ndarray | None) -> np.ndarray | None:
            return array if array is None or array.ndim == 0 else array[index]

        y = jax.tree.map(take, _given_y(rows))
        return Rows.of(rows.table[index], y, take(rows.weight), take(rows.margin), take(rows.group))

    def dataset(
        self, index: np.ndarray, options: Mapping[str, object], schema: Schema | None = None
    ) -> Dataset:
        """Those rows, binned on their own so that no others leak into the bin edges."""
        return binned(self.take(index), schema=schema, **self._binning(options))

    def _binning(self, options: Mapping[str, object]) -> dict[str, object]:
        return self.binning | {name: options[name] for name in BINNING_OPTIONS if name in options}


def binned(rows: Rows, **options: object) -> Dataset:
    given = dict(zip(ROW_OPTIONS, (rows.weight, rows.margin, rows.group), strict=True)) | options
    return Dataset(rows.table, _given_y(rows), copy=False, **given)  # type: ignore[arg-type]


def _given_y(rows: Rows) -> object:
    """Like the frame that y may have come as, a record array has names and an order."""
    if not rows.y_fields:
        return rows.y
    columns = [rows.y[:, j] for j in range(len(rows.y_fields))]
    return np.rec.fromarrays(columns, dtype=list(rows.y_fields.items()))
