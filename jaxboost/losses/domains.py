"""Checks that targets and settings lie where a standard loss is defined."""

from collections.abc import Callable

import numpy as np

from jaxboost.checks import check_number

Check = Callable[[object], None]


def domain(
    loss: str, expected: str, inside: Callable[[np.ndarray], np.ndarray], name: str = "y"
) -> Check:
    """A check that a target has one finite number per row, each of them `inside`."""

    def check(y: object) -> None:
        if not isinstance(y, np.ndarray) or y.ndim != 1:
            given = f"shape {y.shape}" if isinstance(y, np.ndarray) else f"a {type(y).__name__}"
            raise ValueError(
                f"The {loss} loss needs {name} to be one number per row; got {given}. "
                "Pass one column."
            )
        outside = np.flatnonzero(~(np.isfinite(y) & inside(y)))
        if len(outside):
            raise ValueError(
                f"The {loss} loss needs {name} to be {expected}, but row {outside[0]} is "
                f"{y[outside[0]]} ({len(outside):,} of {len(y):,} rows are outside). Recode or "
                "drop them, or choose another loss."
            )

    return check


def real(loss: str) -> Check:
    return domain(loss, "finite", np.isfinite)


def non_negative(loss: str, name: str = "y") -> Check:
    return domain(loss, "non-negative", lambda y: y >= 0, name)


def positive(loss: str, name: str = "y") -> Check:
    return domain(loss, "positive", lambda y: y > 0, name)


def share(loss: str) -> Check:
    return domain(loss, "0 or 1, or a probability between", lambda y: (y >= 0) & (y <= 1))


def labels(loss: str, n_classes: int, name: str = "y") -> Check:
    expected = f"whole-number labels from 0 to {n_classes - 1}"
    return domain(loss, expected, lambda y: np.isin(y, np.arange(n_classes)), name)


def between(name: str, value: object, low: float, high: float) -> float:
    """A setting that must lie strictly between two numbers."""
    number = check_number(name, value, -np.inf)
    if not low < number < high:
        raise ValueError(f"{name} must lie strictly between {low} and {high}; got {value}.")
    return number
