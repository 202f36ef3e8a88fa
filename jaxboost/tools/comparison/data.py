"""The rows to compare on, from which each split's Datasets are cut."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax
import numpy as np

from jaxboost.data.rows import Rows, read_weights
from jaxboost.tools.comparison.candidates import ROW_OPTIONS
from jaxboost.training.dataset import Dataset

BINNING_OPTIONS = ("max_bins", "categorical_features")


@dataclasses.dataclass(frozen=True)
class ComparisonData:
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

    def dataset(self, index: np.ndarray, options: Mapping[str, object]) -> Dataset:
        """Those rows, binned on their own so that no others leak into the bin edges."""
        rows = self.rows

        def take(array: np.ndarray | None) -> np.ndarray | None:
            return array if array is None or array.ndim == 0 else array[index]

        y = jax.tree.map(take, rows.named_y)
        if rows.y_fields:  # like the frame that it came as, a record array has names and an order
            columns = [y[name] for name in rows.y_fields]
            y = np.rec.fromarrays(columns, dtype=list(rows.y_fields.items()))
        given = {name: options[name] for name in BINNING_OPTIONS if name in options}
        return Dataset(
            rows.table[index],
            y,
            sample_weight=take(rows.weight),
            base_margin=take(rows.margin),
            group=take(rows.group),
            copy=False,
            **self.binning | given,  # type: ignore[arg-type]
        )
