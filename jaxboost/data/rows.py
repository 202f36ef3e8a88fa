"""Checks and tidies everything that comes with one entry per row."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxboost.data.columns import as_labels, as_numbers
from jaxboost.data.schema import Table, as_table


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of positive weight. The others count for nothing, and are dropped here."""

    table: Table
    y: Any  # an array, a dict of arrays or None; integers are int64
    weight: np.ndarray | None
    margin: np.ndarray | None
    group: np.ndarray | None  # codes 0…groups−1
    group_names: list[str]  # by code

    @classmethod
    def of(
        cls, X: Any, y: Any, sample_weight: Any = None, base_margin: Any = None, group: Any = None
    ) -> Self:
        table = as_table(X)
        n = len(table)
        if not n:
            raise ValueError("X has no rows.")
        weight = None if sample_weight is None else _weights(sample_weight, n)
        keep: Any = slice(None) if weight is None or weight.all() else np.flatnonzero(weight)

        def target(name: str, values: Any) -> np.ndarray:
            array = numeric(name, values, n)[keep]
            if np.isnan(array).any():
                row = np.arange(n)[keep][np.argwhere(np.isnan(array))[0, 0]]
                raise ValueError(
                    f"{name} is NaN in row {row}. Drop such rows, or give them sample_weight 0."
                )
            return array

        if isinstance(y, Mapping):
            y = {key: target(f"y[{key!r}]", values) for key, values in y.items()}
        elif y is not None:
            y = target("y", y)
        margin = None if base_margin is None else read_margin(base_margin, n, keep)
        groups = (None, []) if group is None else _groups(group, n, keep)
        return cls(table[keep], y, None if weight is None else weight[keep], margin, *groups)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def dtype(self) -> np.dtype:
        """The default precision of scores: float32 if all of y's floats are."""
        floats = {array.dtype for array in jax.tree.leaves(self.y) if array.dtype.kind == "f"}
        return np.dtype(np.float32 if floats == {np.dtype(np.float32)} else np.float64)


def numeric(name: str, values: Any, n: int) -> np.ndarray:
    """A new array of int64, float32 or float64, with n entries along its first axis."""
    values = nw.from_native(values, eager_only=True, allow_series=True, pass_through=True)
    try:
        if isinstance(values, nw.Series) and values.null_count():
            values = as_numbers(values, "number")
        elif isinstance(values, nw.Series) and values.dtype == nw.Categorical:
            values = values.to_list()
        elif isinstance(values, nw.Series | nw.DataFrame):
            values = values.to_numpy()
        array = (
            np.ma.filled(values.astype(float), np.nan)
            if np.ma.is_masked(values)
            else np.asarray(values)
        )
        if array.dtype == object:
            array = np.array(array.tolist())
        if array.dtype.kind not in "biufO":
            raise ValueError(f"found {array.dtype}")
        array = array.astype(
            np.int64 if array.dtype.kind in "biu" else "f4" if array.dtype == "f4" else "f8"
        )
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be numbers ({error}). Encode class labels as 0…K−1, or use JaxBoostClassifier."
        ) from error
    if array.shape[:1] != (n,):
        raise ValueError(
            f"{name} must have one entry for each of the {n} rows of X; got shape {array.shape}."
        )
    return array


def read_margin(base_margin: Any, n: int, keep: Any = slice(None)) -> np.ndarray:
    """Offsets as [rows] or [rows, outputs], or as one number for every score."""
    if np.isscalar(base_margin) or getattr(base_margin, "ndim", None) == 0:
        margin = numeric("base_margin", [base_margin], 1).reshape(())
    else:
        margin = numeric("base_margin", base_margin, n)[keep]
    if not np.isfinite(margin).all():
        raise ValueError("base_margin must be finite, but holds NaN or infinity.")
    return margin


def margin_scores(margin: np.ndarray | None, n: int, n_outputs: int) -> np.ndarray:
    """Offsets as [rows, outputs]."""
    if margin is None or margin.ndim == 0:
        return np.broadcast_to(0.0 if margin is None else margin, (n, n_outputs))
    if margin.shape != (n, n_outputs) and (margin.ndim, n_outputs) != (1, 1):
        raise ValueError(
            f"base_margin must have shape {(n, n_outputs)} for this loss; got {margin.shape}."
        )
    return margin.reshape(n, n_outputs)


def _weights(sample_weight: Any, n: int) -> np.ndarray:
    weight = numeric("sample_weight", sample_weight, n).astype(float)
    if weight.size != n:
        raise ValueError(f"sample_weight must have one number per row; got shape {weight.shape}.")
    weight = weight.reshape(n)
    if len(bad := np.flatnonzero(~np.isfinite(weight) | (weight < 0))):
        raise ValueError(
            f"sample_weight must be finite and not negative; row {bad[0]} has {weight[bad[0]]}."
        )
    if not weight.any():
        raise ValueError(
            "sample_weight is zero in every row; at least one weight must be positive."
        )
    return weight


def _groups(group: Any, n: int, keep: Any) -> tuple[np.ndarray, list[str]]:
    column = nw.from_native(group, series_only=True, pass_through=True)
    column = column if isinstance(column, nw.Series) else np.asarray(column)
    if column.shape != (n,):
        raise ValueError(
            f"group must give each of the {n} rows its group's id; got shape {column.shape}. From group "
            "sizes, use np.repeat(np.arange(len(sizes)), sizes)."
        )
    labels, index = as_labels(column)
    if np.array([label is None for label in labels])[index[keep]].any():
        raise ValueError("group has missing values; give every row a group.")
    present, codes = np.unique(index[keep], return_inverse=True)
    return codes, [str(labels[i]) for i in present]
