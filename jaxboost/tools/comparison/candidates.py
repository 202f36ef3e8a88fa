"""Turns `methods` and `grid` into the fits to try, and checks them all before any is run."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxboost.losses.loss import Loss, as_loss
from jaxboost.methods import NAMED, Method, natural_gradient
from jaxboost.tools.selection.data import ROW_OPTIONS
from jaxboost.tools.selection.folds import fold_options


class Candidate(NamedTuple):
    """One cell of one method's grid."""

    loss: Loss
    options: dict[str, object]  # for `fit`
    cell: dict[str, object]  # those that came from the grid
    earlier_rounds: int  # of its `init_model`


def candidates_by_label(
    loss: Loss, methods: object, grid: object, options: Mapping[str, object]
) -> dict[str, list[Candidate]]:
    """A label's own options win over the shared grid, and its own grid replaces that."""
    shared_grid, candidates = _checked_grid(grid), {}
    for label, overrides in _labelled(methods).items():
        if "grid" in overrides:
            label_grid = _checked_grid(overrides.pop("grid"))
        else:
            label_grid = {name: x for name, x in shared_grid.items() if name not in overrides}
        label_options = {**options, **overrides}
        candidates[label] = [_candidate(loss, label_options, cell) for cell in _cells(label_grid)]
    return candidates


def check_comparable(shared: Loss, other: Loss, label: str) -> None:
    """Without a metric, the shared loss scores a model that was trained on another."""
    same_outputs = (other.n_outputs, other.link) == (shared.n_outputs, shared.link)
    same_params = shared.params is None or other.fn is shared.fn
    if not (same_outputs and same_params):
        raise ValueError(
            f"The loss of methods[{label!r}] differs from the shared one in its outputs, link or "
            "parameters, so the shared loss cannot score it. Pass metric=, a function of "
            "(y, prediction)."
        )


def _labelled(methods: object) -> dict[str, dict[str, object]]:
    if isinstance(methods, Mapping):
        pairs = [(str(label), _overrides(label, entry)) for label, entry in methods.items()]
    elif isinstance(methods, Iterable) and not isinstance(methods, str):
        pairs = [(m.name if isinstance(m, Method) else str(m), {"method": m}) for m in methods]
    else:
        raise TypeError(
            f"methods must be a list of methods, or a dict from label to options; got {methods!r}."
        )
    labels = [label for label, _ in pairs]
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(
            f"methods must hold one or more methods with distinct labels; got {labels}. "
            'Label them yourself with a dict, as in {"mine": {"method": ...}}.'
        )
    return dict(pairs)


def _overrides(label: object, entry: object) -> dict[str, object]:
    if isinstance(entry, str | Method):
        return {"method": entry}
    if not isinstance(entry, Mapping):
        raise TypeError(f"methods[{label!r}] must be a method or a dict of options; got {entry!r}.")
    return {"method": label, **entry} if label in NAMED else dict(entry)


def _checked_grid(grid: object) -> dict[str, list[object]]:
    if grid is None:
        return {}
    if not isinstance(grid, Mapping):
        raise TypeError(
            f'grid must be a dict such as {{"learning_rate": [0.3, 0.1]}}; got {grid!r}.'
        )
    checked = {}
    for name, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        checked[name] = list(values) if is_list else []
        if not checked[name]:
            raise ValueError(
                f"grid[{name!r}] must be a list of one or more values; got {values!r}."
            )
    return checked


def _cells(grid: Mapping[str, list[object]]) -> list[dict[str, object]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _candidate(loss: Loss, given: dict[str, object], cell: dict[str, object]) -> Candidate:
    options = given | cell
    for name in (*ROW_OPTIONS, "metric"):
        if name in options:
            raise ValueError(
                f"{name} must be the same for every method, or scores differ in kind. Pass it to "
                "compare."
            )
    if "eval_set" in options:
        raise ValueError(
            "compare makes its own eval_set. To choose the rows, pass "
            "splits=[(train, valid, test)]."
        )
    loss = as_loss(options.pop("loss", loss))  # type: ignore[arg-type]
    checked = fold_options("compare", options)
    if checked.rules.prepare is natural_gradient and loss.curvature is None:
        raise ValueError(
            f"The method {checked.rules.name!r} needs a loss with a Fisher matrix: "
            "jb.Loss(fn, curvature=...)."
        )
    earlier_rounds = 0 if checked.init_model is None else checked.init_model.n_estimators
    return Candidate(loss, options, cell, earlier_rounds)
