"""Refuses pandas objects whose indexes say that their rows are in different orders."""

import itertools
from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np


def check_aligned(**arguments: object) -> None:
    """Rows are paired by position. Raises a ValueError where their indexes pair them otherwise.

    Arguments with no index are skipped, and each entry of a dict counts as an argument.
    """
    indexes = {}
    for name, argument in arguments.items():
        entries = {name: argument}
        if isinstance(argument, Mapping):
            entries = {f"{name}[{key!r}]": entry for key, entry in argument.items()}
        for label, entry in entries.items():
            if (index := _index(entry)) is not None:
                indexes[label] = index

    for first, second in itertools.combinations(indexes, 2):
        if _disagree(indexes[first], indexes[second]):
            raise ValueError(
                f"{second} has the index labels of {first} in another order, so it is unclear "
                f"which rows belong together. To pair them by label, pass "
                f"{second}.loc[{first}.index]; to pair them by position, pass {second}.to_numpy()."
            )


def _index(values: Any) -> Any:
    is_pandas = nw.dependencies.is_pandas_dataframe, nw.dependencies.is_pandas_series
    if isinstance(values, nw.DataFrame | nw.Series):
        values = values.to_native()
    return values.index if any(test(values) for test in is_pandas) else None


def _disagree(first: Any, second: Any) -> bool:
    if len(first) != len(second) or first.nlevels != second.nlevels or first.equals(second):
        return False
    shared_first, shared_second = first[first.isin(second)], second[second.isin(first)]
    if np.array_equal(shared_first, shared_second):  # unrelated labels, or a series shifted in time
        return False
    if len(shared_first) == len(shared_second) == len(first):
        return True
    # An index of 0…n−1 that has only some of the other's labels was reset, and says nothing.
    return not any(np.array_equal(index, np.arange(len(index))) for index in (first, second))
