"""The things worth knowing about a loss. Each function yields (kind, explanation) for those it sees."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxboost.objectives.objective import Objective
from jaxboost.objectives.start import derivatives_at
from jaxboost.tools.diagnosis.scan import Scan

Findings = Iterator[tuple[str, str]]

_STEP, _CUSP = (
    0.8,
    0.06,
)  # of a change, the share that outlasts the halvings; |r|**1.5 leaves 1/8 of its slope's
_NEGLIGIBLE = 1e-6


def overflow(scan: Scan, as_written: Objective) -> Findings:
    trained, written = scan.profile, dataclasses.replace(scan, objective=as_written).profile
    if not trained.finite.all():
        yield (
            "overflow",
            f"the loss or its gradient is NaN or infinite at {scan.place(trained.t, ~trained.finite)}, because it "
            'overflows or leaves its domain. "auto" steps back from such scores, and other methods stop there. If '
            "that is near your data, work in logarithms or apply a link inside the loss.",
        )
    elif not written.finite.all():
        yield (
            "overflow",
            f"as written, the formula overflows at {scan.place(written.t, ~written.finite)}. Training is not "
            "affected, since jaxboost evaluates it in a stable form. Elsewhere, write it with jnp.logaddexp.",
        )


def breaks(scan: Scan) -> Findings:
    t, lasting = scan.breaks("value")
    if (lasting > _STEP).any():
        yield (
            "jump",
            f"the loss jumps at {scan.place(t, lasting > _STEP)}. No gradient shows a jump; smooth it.",
        )
    t, lasting = scan.breaks("slope")
    if (lasting > _STEP).any():
        yield (
            "kink",
            f"the slope changes abruptly at {scan.place(t, lasting > _STEP)}, and h does not show it.",
        )
    elif (lasting > _CUSP).any():
        yield "infinite curvature", f"h grows without bound near {scan.place(t, lasting > _CUSP)}."


def wrong_gradient(scan: Scan, as_written: Objective) -> Findings:
    """At scores where branches tend to meet, autodiff's slope should lie between those either side."""
    targets = [y for y in jax.tree.leaves(scan.objective.y) if y.shape == scan.centre.shape[1:]]
    for scores in (scan.centre, 0, *targets):
        there = dataclasses.replace(scan, centre=np.zeros_like(scan.centre) + np.asarray(scores))
        nudge = _NEGLIGIBLE * abs(scan.grid).min()
        sides = np.array([there.at(t).slope for t in (-nudge, nudge)])
        written, slack = (
            dataclasses.replace(there, objective=as_written).at(0.0),
            1e-3 * abs(sides).mean(),
        )
        right = (written.slope >= sides.min(0) - slack) & (written.slope <= sides.max(0) + slack)
        if (wrong := ~right & np.isfinite(written.value + slack)).any():
            yield (
                "wrong gradient",
                f"as written, autodiff gives a wrong slope exactly at {there.place(written.t, wrong)}, where two "
                "branches meet. jaxboost uses the mean of the slopes either side.",
            )


def curvature_at_start(scan: Scan) -> Findings:
    _, g, h = (np.asarray(part) for part in derivatives_at(scan.objective, scan.centre))
    g, h = g[scan.output], h[scan.output]
    if not np.nan_to_num(scan.profile.slope).any():
        yield (
            "no gradient",
            "the slope is 0 at every score tried, so nothing can be learnt. Use a smooth surrogate.",
        )
    if (flat := (h == 0) & (g != 0)).any():
        yield (
            "flat curvature",
            f"h is 0 at the start in {_share(flat)} rows, where a Newton step has no length.",
        )
    if (negative := h < -_NEGLIGIBLE * np.nan_to_num(abs(h), posinf=0).mean()).any():
        yield (
            "negative curvature",
            f"h is below 0 at the start in {_share(negative)} rows, where Newton steps climb.",
        )
    if scan.objective.separable:
        before, after = scan.at(0.0).value[0], scan.at(np.where(h > 0, -g / h, 0)).value[0]
        if (worse := ~(after <= before + _NEGLIGIBLE * abs(before))).any():
            yield (
                "overshoot",
                f"in {_share(worse)} rows, the row's own Newton step from the start raises its loss.",
            )


def curvature_elsewhere(scan: Scan) -> Findings:
    profile, h, start = scan.profile, scan.curvature, scan.at(0.0)
    # Only on a row's way down, since far from there h underflows in most losses.
    downhill = (profile.value < start.value) & (abs(profile.slope) > _NEGLIGIBLE * abs(start.slope))
    if (flat := (h == 0) & downhill & profile.finite).any():
        yield (
            "flat curvature",
            f"h is 0 at {scan.place(profile.t, flat)}, where a Newton step has no length.",
        )
    scale = np.nan_to_num(abs(h[len(h) // 2]), posinf=0).mean() + abs(profile.slope / profile.t)
    if (negative := (h < -_NEGLIGIBLE * scale) & profile.finite).any():
        yield (
            "negative curvature",
            f"h is below 0 at {scan.place(profile.t, negative)}, where Newton steps climb.",
        )


def no_minimum(scan: Scan) -> Findings:
    """Whether the summed loss, far to one side of the best constant found, is no higher than there."""
    shifted = dataclasses.replace(scan, direction=(scan.direction != 0).astype(float))
    reach, least = scan.grid[-1] + 2 * abs(scan.centre).max(), shifted.at(0.0).value[0]
    down, up = (
        shifted.at(t).value[0].sum() <= least.sum() + 1e-9 * abs(least).sum()
        for t in (-reach, reach)
    )
    if down != up:
        name = "f" if len(scan.centre) == 1 else f"f[{scan.output}]"
        yield (
            "no minimum",
            f"the summed loss never rises as {name} goes to {'+' if up else '−'}∞. Check its sign (it is "
            "minimised), and that y holds every class.",
        )


def _share(rows: np.ndarray) -> str:
    return "all" if rows.all() else f"{100 * rows.mean():.3g}% of the"
