"""Checks of single arguments, with errors that name them."""

import math
import numbers
from collections.abc import Collection, Iterable, Set
from typing import Any

import numpy as np


def _plain(value: Any) -> Any:
    """The number in a NumPy or JAX array of no dimensions, and anything else as it is."""
    is_array = hasattr(value, "item") and not isinstance(value, np.generic)
    return value.item() if is_array and getattr(value, "ndim", None) == 0 else value


def check_integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}; got {value}.")
    return int(value)


def check_number(
    name: str, value: Any, least: float = 0, most: float = math.inf, strict: bool = False
) -> float:
    """A finite number from `least` (or above it, if `strict`) to `most`."""
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}.")
    if not (math.isfinite(value) and least <= float(value) <= most) or (strict and value == least):
        bounds = f"{'(' if strict else '['}{least}, {most}]"
        raise ValueError(f"{name} must be a finite number in {bounds}; got {value}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}; got {value!r}.")
    return value


def check_columns(name: str, value: Any) -> tuple[int | str, ...]:
    if value is not None and (isinstance(value, str) or not isinstance(value, Iterable)):
        raise TypeError(f"{name} must be a list of column names or positions; got {value!r}.")
    if isinstance(value, Set):  # whose order differs from one process to the next
        return tuple(sorted(value, key=str))
    return () if value is None else tuple(value)
