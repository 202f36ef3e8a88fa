"""Looks a loss over before any training."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxboost import methods
from jaxboost.data.rows import Rows
from jaxboost.kernels import backends as kernels
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.objectives import binding
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.start import Start
from jaxboost.sharding.deal import Deal
from jaxboost.tools.diagnosis import findings
from jaxboost.tools.diagnosis.report import LossReport
from jaxboost.tools.diagnosis.scan import Scan
from jaxboost.training.options import Options
from jaxboost.training.starting import find_start

_MOST_ROWS = 512
_FLOAT = np.dtype(float)
_AGAINST_NEWTON = (
    "flat curvature",
    "negative curvature",
    "infinite curvature",
    "kink",
    "overshoot",
)
_PLAIN_CURVATURE = (
    0.01,
    20,
)  # a step of 0.1·g then goes from a thousandth of Newton's step to twice it


def check_loss(loss: Loss | Callable[..., Any], y: Any, *, group: Any = None) -> LossReport:
    """Report on a new loss: kinks, flat or negative curvature, overflow, no minimum, and the methods that suit it.

    It tries scores on both sides of the best constant, one output at a time and in float64, so it can miss
    what happens elsewhere. Whatever would make `fit` refuse the loss is reported, not raised.

    Args:
        loss: `loss(y, f)` for one row, or a `Loss`.
        y: the targets, as for `fit`.
        group: each row's group, for a loss with `over="group"`.

    Example:
        >>> import jax.numpy as jnp, jaxboost as jb
        >>> report = jb.check_loss(lambda y, f: jnp.abs(y - f), [1.0, 2.0, 9.0])
        >>> list(report.findings), "newton" in report.methods
        (['kink', 'flat curvature'], False)
    """
    loss, rows = as_loss(loss), _rows(y, group)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        try:
            objective, start, found = _begin(loss, rows)
        except (TypeError, ValueError) as error:
            return LossReport({"error": str(error)})
        if found := found or _first_of_each(
            findings.no_minimum(scan) for scan in _scans(objective, start)
        ):
            return LossReport(found)
        as_written = _thinned(_as_written(loss, rows, objective))
        found = _first_of_each(
            _examine(scan, as_written) for scan in _scans(_thinned(objective), start)
        )
    f0 = start.constant.squeeze()[()]
    if "no gradient" in found:
        return LossReport(found, f0=f0)
    unsuitable = _unsuitable(loss, start, found)
    known = (name for name in methods.NAMED if name != "natural" or loss.curvature is not None)
    return LossReport(
        found, unsuitable, tuple(name for name in known if name not in unsuitable), f0
    )


def _rows(y: Any, group: Any) -> Rows:
    shape = np.shape(next(iter(y.values()), ()) if isinstance(y, Mapping) else y)
    if not shape or not shape[0]:
        raise ValueError(
            f"y must be an array, or a dict of arrays, with one entry per row; got {y!r}."
        )
    return Rows.of(np.zeros((shape[0], 1)), y, group=group)


def _begin(loss: Loss, rows: Rows) -> tuple[Objective, Start, dict[str, str]]:
    """At f0; or if only the search for f0 fails, at 0 with the reason."""
    refresh = binding.refresh_program(loss, rows, _FLOAT)
    arguments = kernels.available(), loss, rows, _FLOAT, Deal.whole(len(rows)), refresh
    try:
        return *find_start(*arguments, Options()), {}
    except ValueError as error:
        return *find_start(*arguments, Options(init=0)), {"no minimum": str(error)}


def _as_written(loss: Loss, rows: Rows, objective: Objective) -> Objective:
    """The rewriting that avoids overflow and seams does not look inside a loop."""

    def in_a_loop(*given: Any, **args: Any) -> jax.Array:
        return jax.lax.scan(lambda *_: (None, loss.fn(*given, **args)), None, length=1)[1]

    sealed = dataclasses.replace(loss, fn=in_a_loop)
    return binding.bind(sealed, rows, _FLOAT, Deal.whole(len(rows)), objective.args).replace(
        params=objective.params
    )


def _scans(objective: Objective, start: Start) -> list[Scan]:
    return [Scan.of(objective, start.constant, output) for output in range(len(start.constant))]


def _examine(scan: Scan, as_written: Objective) -> findings.Findings:
    yield from findings.overflow(scan, as_written)
    yield from findings.breaks(scan)
    yield from findings.curvature_at_start(scan)
    if scan.objective.separable:
        yield from findings.curvature_elsewhere(scan)
        yield from findings.wrong_gradient(scan, as_written)


def _first_of_each(by_output: Iterable[findings.Findings]) -> dict[str, str]:
    found: dict[str, str] = {}
    for kind, text in itertools.chain.from_iterable(by_output):
        found.setdefault(kind, text)
    return found


def _thinned(objective: Objective) -> Objective:
    """Rows that do not interact are represented by a few, evenly spaced in the order of y."""
    rows = len(objective.weight)
    if not objective.separable or rows <= _MOST_ROWS:
        return objective
    keys = [np.asarray(column).reshape(rows, -1)[:, 0] for column in jax.tree.leaves(objective.y)]
    kept = np.lexsort(keys)[np.linspace(0, rows - 1, _MOST_ROWS).astype(int)]
    y, weight = jax.tree.map(
        lambda column: np.asarray(column)[kept], (objective.y, objective.weight)
    )
    return objective.replace(y=y, weight=weight)


def _unsuitable(loss: Loss, start: Start, found: dict[str, str]) -> dict[str, str]:
    reasons: dict[str, str] = {}
    if against := [kind for kind in _AGAINST_NEWTON if kind in found]:
        names = (
            "hybrid",
            "newton",
            *(["natural"] if loss.curvature and against != ["kink"] else []),
        )
        reasons |= dict.fromkeys(
            names, f"the step is g/h, with no guard against {' or '.join(against)}."
        )
    # With no curvature, the slope over the distance in which it would use the loss up takes its place.
    curvature, slope = np.nan_to_num(abs(start.h), posinf=0).mean(1), abs(start.g).mean(1)
    curvature = np.where(
        curvature > 0, curvature, slope**2 * start.g.shape[1] / (abs(start.loss) or 1)
    )
    if (curvature < _PLAIN_CURVATURE[0]).any() or (curvature > _PLAIN_CURVATURE[1]).any():
        reasons["gradient"] = (
            "its step is g itself, which is out of scale with f here, unless line_search=True."
        )
    return reasons
