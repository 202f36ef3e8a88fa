"""What is worth knowing about a loss. Each function yields (kind, explanation) for what it sees."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxboost.core.objective import Objective
from jaxboost.tools.bare_loss import evaluate
from jaxboost.tools.diagnosis.scan import Scan

Findings = Iterator[tuple[str, str]]

# Bounds on the share of a change that outlasts the halvings in `Scan.sharpest_changes`.
MIN_JUMP_SHARE = 0.8
MIN_CUSP_SHARE = 0.06  # the slope of |r|**1.5 leaves 1/8
NEGLIGIBLE = 1e-6


def overflow(scan: Scan, as_written: Objective) -> Findings:
    trained, written = scan.profile, dataclasses.replace(scan, objective=as_written).profile
    if not trained.finite.all():
        place = scan.place(trained.t, ~trained.finite)
        text = (
            f"the loss or its gradient is NaN or infinite at {place}, because it overflows or "
            'leaves its domain. "auto" steps back from such scores, and other methods stop there. '
            "If that is near your data, work in logarithms or apply a link inside the loss."
        )
        yield "overflow", text
    elif not written.finite.all():
        place = scan.place(written.t, ~written.finite)
        text = (
            f"as written, the formula overflows at {place}. Training is not affected, since "
            "jaxboost evaluates it in a stable form. Elsewhere, write it with jnp.logaddexp."
        )
        yield "overflow", text


def discontinuities(scan: Scan) -> Findings:
    t, share = scan.sharpest_changes("value")
    if (share > MIN_JUMP_SHARE).any():
        place = scan.place(t, share > MIN_JUMP_SHARE)
        yield "jump", f"the loss jumps at {place}. No gradient shows a jump; smooth it."
    t, share = scan.sharpest_changes("slope")
    if (share > MIN_JUMP_SHARE).any():
        place = scan.place(t, share > MIN_JUMP_SHARE)
        yield "kink", f"the slope changes abruptly at {place}, and h does not show it."
    elif (share > MIN_CUSP_SHARE).any():
        place = scan.place(t, share > MIN_CUSP_SHARE)
        yield "infinite curvature", f"h grows without bound near {place}."


def wrong_gradient(scan: Scan, as_written: Objective) -> Findings:
    """Where branches tend to meet, autodiff's slope should lie between those to either side."""
    targets = [y for y in jax.tree.leaves(scan.objective.y) if y.shape == scan.centre.shape[1:]]
    step = NEGLIGIBLE * abs(scan.grid).min()
    for scores in (scan.centre, 0, *targets):
        there = dataclasses.replace(scan, centre=np.zeros_like(scan.centre) + np.asarray(scores))
        sides = np.array([there.at(-step).slope, there.at(step).slope])
        written = dataclasses.replace(there, objective=as_written).at(0.0)
        slack = 1e-3 * abs(sides).mean()
        between = (written.slope >= sides.min(0) - slack) & (written.slope <= sides.max(0) + slack)
        wrong = ~between & np.isfinite(written.value + slack)
        if wrong.any():
            place = there.place(written.t, wrong)
            text = (
                f"as written, autodiff gives a wrong slope exactly at {place}, where two branches "
                "meet. jaxboost uses the mean of the slopes either side."
            )
            yield "wrong gradient", text


def curvature_at_start(scan: Scan) -> Findings:
    if not np.nan_to_num(scan.profile.slope).any():
        text = (
            "the slope is 0 at every score tried, so nothing can be learnt. Use a smooth surrogate."
        )
        yield "no gradient", text

    _, g, h = evaluate(scan.objective, scan.centre)
    g, h = g[scan.output], h[scan.output]
    flat = (h == 0) & (g != 0)
    if flat.any():
        text = f"h is 0 at the start in {_share(flat)} rows, where a Newton step has no length."
        yield "flat curvature", text
    negative = h < -NEGLIGIBLE * _mean_size(h)
    if negative.any():
        text = f"h is below 0 at the start in {_share(negative)} rows, where Newton steps climb."
        yield "negative curvature", text

    if not scan.objective.separable:
        return
    before, after = scan.at(0.0).value[0], scan.at(np.where(h > 0, -g / h, 0)).value[0]
    worse = ~(after <= before + NEGLIGIBLE * abs(before))
    if worse.any():
        text = f"in {_share(worse)} rows, the row's own Newton step from the start raises its loss."
        yield "overshoot", text


def curvature_elsewhere(scan: Scan) -> Findings:
    profile, h, start = scan.profile, scan.curvature, scan.at(0.0)
    # Only on a row's way down, since far from there h underflows in most losses.
    downhill = (profile.value < start.value) & (abs(profile.slope) > NEGLIGIBLE * abs(start.slope))
    flat = (h == 0) & downhill & profile.finite
    if flat.any():
        place = scan.place(profile.t, flat)
        yield "flat curvature", f"h is 0 at {place}, where a Newton step has no length."
    scale = _mean_size(h[len(h) // 2]) + abs(profile.slope / profile.t)
    negative = (h < -NEGLIGIBLE * scale) & profile.finite
    if negative.any():
        place = scan.place(profile.t, negative)
        yield "negative curvature", f"h is below 0 at {place}, where Newton steps climb."


def no_minimum(scan: Scan) -> Findings:
    """Whether the summed loss, far to one side of the best constant, is no higher than there."""
    shifted = dataclasses.replace(scan, direction=(scan.direction != 0).astype(float))
    far = scan.grid[-1] + 2 * abs(scan.centre).max()
    at_centre = shifted.at(0.0).value[0]
    level = at_centre.sum() + 1e-9 * abs(at_centre).sum()
    low_below = shifted.at(-far).value[0].sum() <= level
    low_above = shifted.at(far).value[0].sum() <= level
    if low_below != low_above:
        limit = "+∞" if low_above else "−∞"
        text = (
            f"the summed loss never rises as {scan.score_name} goes to {limit}. Check its sign (it "
            "is minimised), and that y holds every class."
        )
        yield "no minimum", text


def saturation(scan: Scan) -> Findings:
    """For an output that the search for f0 held at 0."""
    text = (
        f"no finite constant is best for {scan.score_name}, and its gradients fade on the way. It "
        "starts at 0, where trees can still move it. Pass init= to start elsewhere."
    )
    yield "saturation", text


def linear_rows(scan: Scan) -> Findings:
    slope = scan.profile.slope
    linear = (slope == slope[0]).all(0) & (slope[0] != 0)
    if linear.any():
        text = (
            f"in {_share(linear)} rows the loss is linear in {scan.score_name}, so trees that "
            "isolate them lower it without end. Use shallow trees and early stopping."
        )
        yield "linear rows", text


def _mean_size(h: np.ndarray) -> float:
    return float(np.nan_to_num(abs(h), posinf=0).mean())


def _share(rows: np.ndarray) -> str:
    return "all" if rows.all() else f"{100 * rows.mean():.3g}% of the"
