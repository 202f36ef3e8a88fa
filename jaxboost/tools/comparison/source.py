"""The rows to compare on, from which each split's Datasets are cut."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.rows import Rows, read_weights
from jaxboost.tools.comparison.candidates import ROW_OPTIONS

BINNING_OPTIONS = ("max_bins", "categorical_features")


@dataclasses.dataclass(frozen=True)
class Source:
    rows: Rows
    counts: np.ndarray  # bool[the rows given]: whether each is among `rows`
    binning: dict[str, Any]  # a Dataset's own, which options override

    @classmethod
    def of(cls, X: Any, y: Any, options: Mapping[str, Any]) -> Self:
        row_options: dict[str, Any] = {name: options.get(name) for name in ROW_OPTIONS}
        if isinstance(X, Dataset):
            for name, value in ({"y": y} | row_options).items():
                if value is not None:
                    raise ValueError(
                        f"X is a jb.Dataset, which holds its own {name}. Pass {name} to it instead."
                    )
            categories = [name for name, kind in _columns(X) if kind == "category"]
            return cls(
                X.rows,
                np.ones(len(X), bool),
                {"max_bins": X.max_bins, "categorical_features": categories},
            )
        rows = Rows.of(X, y, **row_options)
        weight = row_options["sample_weight"]
        if weight is None:
            return cls(rows, np.ones(len(rows), bool), {})
        return cls(rows, read_weights(weight, len(weight)) > 0, {})

    def dataset(self, index: np.ndarray, options: Mapping[str, Any]) -> Dataset:
        """Those rows, binned on their own so that no others leak into the bin edges."""
        rows = self.rows

        def take(array: np.ndarray | None) -> np.ndarray | None:
            return array if array is None or array.ndim == 0 else array[index]

        y: Any = rows.named_y
        y = {key: take(array) for key, array in y.items()} if isinstance(y, dict) else take(y)
        if rows.y_fields:  # like the frame that it came as, a record array has names and an order
            y = np.rec.fromarrays(list(y.values()), dtype=list(rows.y_fields.items()))
        binning = self.binning | {
            name: options[name] for name in (*BINNING_OPTIONS, "backend") if name in options
        }
        return Dataset(
            rows.table[index],
            y,
            sample_weight=take(rows.weight),
            base_margin=take(rows.margin),
            group=take(rows.group),
            copy=False,
            **binning,
        )


def _columns(data: Dataset) -> list[tuple[int | str, str]]:
    names = data.schema.names or range(len(data.schema.kinds))
    return list(zip(names, data.schema.kinds, strict=True))
