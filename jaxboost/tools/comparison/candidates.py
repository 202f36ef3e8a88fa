"""Turns `methods` and `grid` into the fits to try, and checks them all before any is run."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxboost.losses.loss import Loss, as_loss
from jaxboost.methods import NAMED, Method
from jaxboost.training.checkpoint import Checkpoint
from jaxboost.training.options import Options

ROW_OPTIONS = ("sample_weight", "base_margin", "group")


class Candidate(NamedTuple):
    """One cell of one method's grid."""

    loss: Loss
    options: dict[str, Any]  # for `fit`
    cell: dict[str, Any]  # those that came from the grid


def candidates(
    loss: Loss, methods: Any, grid: Any, options: Mapping[str, Any]
) -> dict[str, list[Candidate]]:
    """A label's own options win over the shared grid, and its own grid replaces that."""
    found = {}
    for label, own in _labelled(methods).items():
        shared = {name: values for name, values in _checked_grid(grid).items() if name not in own}
        cells = _cells(_checked_grid(own.pop("grid")) if "grid" in own else shared)
        found[label] = [_candidate(loss, options, own, cell) for cell in cells]
    return found


def _labelled(methods: Any) -> dict[str, dict[str, Any]]:
    if isinstance(methods, Mapping):
        pairs = [(str(label), _own_options(label, own)) for label, own in methods.items()]
    elif isinstance(methods, Iterable) and not isinstance(methods, str):
        pairs = [(m.name if isinstance(m, Method) else str(m), {"method": m}) for m in methods]
    else:
        raise TypeError(
            f"methods must be a list of methods, or a dict from label to options; got {methods!r}."
        )
    if not pairs or len(dict(pairs)) < len(pairs):
        raise ValueError(
            f"methods must hold one or more methods with distinct labels; got {[label for label, _ in pairs]}. "
            'Label them yourself with a dict, as in {"mine": {"method": ...}}.'
        )
    return dict(pairs)


def _own_options(label: Any, own: Any) -> dict[str, Any]:
    if isinstance(own, str | Method):
        return {"method": own}
    if not isinstance(own, Mapping):
        raise TypeError(f"methods[{label!r}] must be a method or a dict of options; got {own!r}.")
    return ({"method": label} if label in NAMED else {}) | dict(own)


def _checked_grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping | None):
        raise TypeError(
            f'grid must be a dict such as {{"learning_rate": [0.3, 0.1]}}; got {grid!r}.'
        )
    checked = {}
    for name, values in (grid or {}).items():
        checked[name] = (
            list(values)
            if isinstance(values, Iterable) and not isinstance(values, str | Mapping)
            else []
        )
        if not checked[name]:
            raise ValueError(
                f"grid[{name!r}] must be a list of one or more values; got {values!r}."
            )
    return checked


def _cells(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _candidate(
    loss: Loss, shared: Mapping[str, Any], own: dict[str, Any], cell: dict[str, Any]
) -> Candidate:
    options = {**shared, **own, **cell}
    for name in (*ROW_OPTIONS, "metric"):
        if name in options:
            raise ValueError(
                f"{name} must be the same for every method, or scores differ in kind. Pass it to compare."
            )
    if "eval_set" in options:
        raise ValueError(
            "compare makes its own eval_set. To choose the rows, pass splits=[(train, valid, test)]."
        )
    if any(isinstance(callback, Checkpoint) for callback in options.get("callbacks", ())):
        raise ValueError(
            "compare runs many fits, and a Checkpoint holds only one. Leave it out of callbacks."
        )
    own_loss = as_loss(options.pop("loss", loss))
    if not Options.of(options | {"eval_set": ()}).n_estimators:
        raise ValueError("n_estimators must be 1 or more, so that there is a round to choose.")
    return Candidate(own_loss, options, cell)
