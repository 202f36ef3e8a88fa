"""The rows to compare on, from which each split's Datasets are cut."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.rows import Rows, numeric
from jaxboost.tools.comparison.candidates import ROW_OPTIONS

BINNING_OPTIONS = ("max_bins", "categorical_features")


@dataclasses.dataclass(frozen=True)
class Source:
    rows: Rows
    counts: np.ndarray  # bool[the rows given]: whether each is among `rows`
    binning: dict[str, Any]  # a Dataset's own, which options override

    @classmethod
    def of(cls, X: Any, y: Any, options: Mapping[str, Any]) -> Self:
        own = {name: options.get(name) for name in ROW_OPTIONS}
        if isinstance(X, Dataset):
            for name, value in ({"y": y} | own).items():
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
        rows, weight = Rows.of(X, y, **own), own["sample_weight"]
        counts = (
            np.ones(len(rows)) if weight is None else numeric("sample_weight", weight, len(weight))
        )
        return cls(rows, counts.ravel() > 0, {})

    def dataset(self, index: np.ndarray, options: Mapping[str, Any]) -> Dataset:
        """Those rows, binned on their own so that no others leak into the bin edges."""
        rows = self.rows
        y, weight, margin, group = jax.tree.map(
            lambda column: column[index] if column.ndim else column,
            (rows.y, rows.weight, rows.margin, rows.group),
        )
        binning = self.binning | {
            name: options[name] for name in (*BINNING_OPTIONS, "backend") if name in options
        }
        return Dataset(
            rows.table[index], y, sample_weight=weight, base_margin=margin, group=group, **binning
        )


def _columns(data: Dataset) -> list[tuple[int | str, str]]:
    names = data.schema.names or range(len(data.schema.kinds))
    return list(zip(names, data.schema.kinds, strict=True))
