"""Looks a loss over before any training."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxboost import methods
from jaxboost.core.objective import Objective, PyTree
from jaxboost.data.rows import Rows
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.objectives.binding import targets
from jaxboost.tools.bare_loss import bind_unpadded, rows_of, take_rows
from jaxboost.tools.diagnosis import findings
from jaxboost.tools.diagnosis.report import LossReport
from jaxboost.tools.diagnosis.scan import Scan
from jaxboost.training.defaults import lambda_for_saturation
from jaxboost.training.initialize import Initial, initialize, new_runner

MAX_ROWS = 512  # that are examined, unless rows interact
AGAINST_NEWTON = ("flat curvature", "negative curvature", "infinite curvature", "kink", "overshoot")
# Between these, a step of 0.1·g is from a thousandth of Newton's step to twice it.
MIN_GRADIENT_CURVATURE = 0.01
MAX_GRADIENT_CURVATURE = 20


def check_loss(
    loss: Loss | Callable[..., Array], y: object, *, group: ArrayLike | None = None
) -> LossReport:
    """Report on a new loss's kinks, curvature, overflow and minimum, and the methods that suit it.

    It tries scores on both sides of the best constant, one output at a time and in float64, so it
    can miss what happens elsewhere. What would make `fit` refuse the loss is reported, not raised.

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
    loss, rows = as_loss(loss), rows_of(y, group)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        try:
            initial = _initialize(loss, rows)
        except (TypeError, ValueError) as error:
            return LossReport({"error": str(error)})
        if isinstance(initial, str):
            return LossReport({"no minimum": initial})
        binder, constant = initial.bound.binder, initial.constant

        all_targets = targets(loss, rows, float)
        on_all_rows = bind_unpadded(binder, all_targets, len(rows), rows.group)
        scans, totals = _scans(on_all_rows, constant), initial.bound.totals(constant)
        held = lambda_for_saturation(initial.bound, constant, totals) > 0
        found = _first_of_each(findings.no_minimum(scan) for scan in scans if not held[scan.output])
        if found:
            return LossReport(found)

        index = _examined_rows(all_targets, len(rows), on_all_rows.separable)
        sample = take_rows(all_targets, index), len(index), rows.group
        objective = bind_unpadded(binder, *sample)
        as_written = bind_unpadded(dataclasses.replace(binder, stabilize=False), *sample)
        found = _first_of_each(_examine(scan, as_written) for scan in _scans(objective, constant))
        found |= _first_of_each(findings.saturation(scan) for scan in scans if held[scan.output])
        f0 = constant.squeeze()[()]
        if "no gradient" in found:
            return LossReport(found, f0=f0)
        unsuitable = _unsuitable(loss, initial, found)
    has_fisher = loss.curvature is not None or loss.family is not None
    available = [name for name in methods.NAMED if name != "natural" or has_fisher]
    suitable = tuple(name for name in available if name not in unsuitable)
    return LossReport(found, unsuitable, suitable, f0)


def _initialize(loss: Loss, rows: Rows) -> Initial | str:
    """The start of a fit; or if only the search for f0 fails, the reason."""
    dtype, run = np.dtype(float), new_runner()
    try:
        return initialize(loss, rows, dtype, run)
    except ValueError as error:
        initialize(loss, rows, dtype, run, init=0)  # raises again if the fault lies elsewhere
        return str(error)


def _scans(objective: Objective, constant: np.ndarray) -> list[Scan]:
    return [Scan.of(objective, constant, output) for output in range(len(constant))]


def _examine(scan: Scan, as_written: Objective) -> findings.Findings:
    yield from findings.overflow(scan, as_written)
    yield from findings.discontinuities(scan)
    yield from findings.curvature_at_start(scan)
    if scan.objective.separable:
        yield from findings.curvature_elsewhere(scan)
        yield from findings.linear_rows(scan)
        yield from findings.wrong_gradient(scan, as_written)


def _first_of_each(by_output: Iterable[findings.Findings]) -> dict[str, str]:
    found: dict[str, str] = {}
    for kind, text in itertools.chain.from_iterable(by_output):
        found.setdefault(kind, text)
    return found


def _examined_rows(y: PyTree, n: int, separable: bool) -> np.ndarray:
    """Rows that do not interact are represented by a few, evenly spaced in the order of y."""
    if not separable or n <= MAX_ROWS:
        return np.arange(n)
    keys = [column.reshape(n, -1)[:, 0] for column in jax.tree.leaves(y)]
    return np.lexsort(keys)[np.linspace(0, n - 1, MAX_ROWS).astype(int)]


def _unsuitable(loss: Loss, initial: Initial, found: dict[str, str]) -> dict[str, str]:
    reasons: dict[str, str] = {}
    against = [kind for kind in AGAINST_NEWTON if kind in found]
    if against:
        reason = f"the step is g/h, with no guard against {' or '.join(against)}."
        reasons["hybrid"] = reasons["newton"] = reason
        if loss.curvature is not None and against != ["kink"]:
            reasons["natural"] = reason
    curvature = _mean_curvature(initial)
    if curvature.min() < MIN_GRADIENT_CURVATURE or curvature.max() > MAX_GRADIENT_CURVATURE:
        reasons["gradient"] = (
            "its step is g itself, which is out of scale with f here, unless line_search=True."
        )
    return reasons


def _mean_curvature(initial: Initial) -> np.ndarray:
    """Each output's mean |h| at f0. If that is 0, the one that gives the Polyak step, loss/|g|."""
    totals = initial.bound.at(initial.constant, exact_h=True).totals
    polyak = totals.G_size**2 / (abs(totals.loss) or 1)
    return np.where(totals.H_size > 0, totals.H_size, polyak) / len(initial.bound.rows)
