"""Splits a model into the numbers that its scores are smooth in, and the rest, which JAX holds static."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxboost.model.model import Model


class Skeleton:
    """A model without its numbers. Skeletons are equal if their contents are, as `jit`'s cache needs."""

    def __init__(self, model: "Model") -> None:
        self.bare = with_numbers(model, [None] * len(numbers(model)))
        self._contents = _frozen(self.bare)
        self._hash = hash(self._contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._contents == other._contents

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Skeleton({len(self.bare.forest.parent):,} splits, {self._hash:x})"


def numbers(model: "Model") -> list[Any]:
    linear = [] if model.linear is None else [model.linear.intercept, model.linear.slopes]
    return [
        model.loss_params,
        model.constant,
        model.forest.rate,
        model.forest.rho,
        model.forest.value,
        *linear,
    ]


def with_numbers(model: "Model", numbers: Sequence[Any]) -> "Model":
    loss_params, constant, rate, rho, value, *line = numbers
    forest = dataclasses.replace(model.forest, rate=rate, rho=rho, value=value)
    linear = model.linear and dataclasses.replace(model.linear, intercept=line[0], slopes=line[1])
    return dataclasses.replace(
        model, loss_params=loss_params, constant=constant, forest=forest, linear=linear
    )


def _frozen(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return tuple((key, _frozen(item)) for key, item in value.items())
    if dataclasses.is_dataclass(value):
        return tuple(_frozen(getattr(value, field.name)) for field in dataclasses.fields(value))
    return value
