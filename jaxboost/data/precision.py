"""Chooses float32 scores only where they resolve the targets."""

from collections.abc import Sequence

import numpy as np

from jaxboost.data.columns import sample

MIN_STEPS = 2**16
"""How many float32 values should span the targets' variation."""

MAX_MARGIN = 2**24 / MIN_STEPS
"""Beyond this, a float32 score has fewer than MIN_STEPS values to a unit."""


def score_dtype(targets: Sequence[np.ndarray], margin: np.ndarray | None) -> np.dtype:
    """float32 if all of the targets' floats are, and scores in it would lose nothing of note.

    A float32 score near 1e6 moves in steps of 0.06, so a smaller update is lost altogether.
    """
    if {array.dtype.name for array in targets if array.dtype.kind == "f"} != {"float32"}:
        return np.dtype(np.float64)
    resolved = all(
        _resolves(column)
        for array in targets
        if array.dtype.kind != "b"
        for column in array.reshape(len(array), -1).T
    )
    if resolved and margin is not None:
        resolved = _resolves_beside(margin, targets)
    return np.dtype(np.float32 if resolved else np.float64)


def _resolves(column: np.ndarray) -> bool:
    """Whether the values are many float32 steps apart, also where they are densest.

    The gap between neighbours times the number of values estimates the local spread, whatever the
    size of the sample. Unlike the standard deviation, it sees narrow clusters that lie far apart.
    """
    values = np.unique(np.append(np.asarray(sample(column)), [column.min(), column.max()]))
    values = values[np.isfinite(values)].astype(float)
    if len(values) < 2:
        return True
    steps = np.diff(values) / _spacing(np.maximum(abs(values[1:]), abs(values[:-1])))
    return bool(np.quantile(steps, 0.1, method="lower") * len(values) >= MIN_STEPS)


def _resolves_beside(margin: np.ndarray, targets: Sequence[np.ndarray]) -> bool:
    """Whether what is left to learn is many float32 steps at the size of the margin."""
    size = max(margin.max(), -margin.min())
    if size > MAX_MARGIN:
        return False
    for array in targets:
        if array.dtype.kind == "f" and array.size == margin.size:
            residuals = np.asarray(sample(array.ravel())) - np.asarray(sample(margin.ravel()))
            if np.isfinite(residuals).all() and np.ptp(residuals) < MIN_STEPS * _spacing(size):
                return False
    return True


def _spacing(size: np.ndarray | float) -> np.ndarray:
    """The distance between float32 values of this size, to within a factor of two."""
    limits = np.finfo(np.float32)
    return np.maximum(size, float(limits.tiny)) * float(limits.eps)
