"""The numeric input of `apply` and the exports: its categories, and when float32 will do."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxboost.data.columns import as_labels
from jaxboost.data.schema import Schema
from jaxboost.data.tables import as_dense_table
from jaxboost.model.ensemble import Ensemble


def labels_as_numbers(levels: tuple[str, ...]) -> np.ndarray | None:
    """The labels, if they are all numbers as `predict` would spell them."""
    try:
        numbers = np.array([float(label) for label in levels])
    except ValueError:
        return None
    return numbers if tuple(as_labels(numbers)[0][1:]) == levels else None


def level_numbers(levels: tuple[str, ...]) -> np.ndarray:
    """What stands for each level: its label if all are numbers, and else its position."""
    numbers = labels_as_numbers(levels)
    return np.arange(len(levels), dtype=float) if numbers is None else numbers


def encode(schema: Schema, X: object) -> np.ndarray:
    matrix = schema.encode(as_dense_table(X)).astype(float)
    for j in np.flatnonzero(schema.categorical):
        numbers = np.append(level_numbers(schema.levels[j]), np.nan)
        matrix[:, j] = numbers[np.nan_to_num(matrix[:, j], nan=-1).astype(int)]
    return matrix


def rounded(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.array(values, dtype)


def check_float32_input(model: Ensemble, remedy: str) -> None:
    forest, schema = model.forest, model.schema
    merged = set(forest.feature[forest.needs_float64])
    for j in np.unique(forest.feature):
        if len(set(rounded(level_numbers(schema.levels[j]), np.float32))) < len(schema.levels[j]):
            merged.add(j)
    if merged:
        names = ", ".join(f"{schema.labels[j]!r} (column {j})" for j in sorted(merged))
        raise ValueError(
            f"float32 would merge the bins either side of a split on {names}. {remedy}, or "
            "subtract an offset from such a feature and fit again."
        )


def check_exportable(model: Ensemble, name: str) -> None:
    if model.linear is not None:
        raise ValueError(
            f'{name} exports trees, and this model has base_learner="linear". '
            "dump() gives its slopes."
        )
    if model.forest.has_linear_leaves:
        raise ValueError(
            f'{name} exports constant leaves, and this model has base_learner="linear_tree". '
            "Serve it with jb.load, or read its slopes from dump()."
        )
    limits = np.finfo(np.float32)
    largest = abs(np.append(model.forest.shrunk_values(), model.constant)).max()
    if largest > limits.max or 0 < largest < float(limits.tiny) / float(limits.eps):
        raise ValueError(
            f"{name} stores scores in float32, which cannot hold {largest:.3g}. "
            "Rescale y and refit."
        )
