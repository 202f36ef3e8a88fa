"""The figure of a `compare` result."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxboost.tools.plots.canvas import legend, literal, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class MethodResults(NamedTuple):
    """What is drawn of one method."""

    curves: list[np.ndarray]  # validation scores by round, for each repeat that completed a round
    seconds_per_round: list[float]  # for the same repeats
    differences: np.ndarray  # behind the best method, in every repeat
    behind: tuple[float, float]  # their mean and its standard error


def plot_comparison(
    results: Mapping[str, MethodResults], score_name: str, greater_is_better: bool
) -> "Figure":
    figure, (by_round, by_time, paired) = panels(3)
    sign = -1 if greater_is_better else 1
    lines, costs = {}, []
    for i, (label, result) in enumerate(results.items()):
        if not result.curves:
            continue
        length = min(map(len, result.curves))  # the rounds that every repeat reached
        mean = np.mean([curve[:length] for curve in result.curves], axis=0)
        costs.append(sign * mean)
        rounds, best = np.arange(1, length + 1), [int(costs[-1].argmin())]
        seconds = rounds * np.mean(result.seconds_per_round)
        (lines[label],) = by_round.plot(rounds, mean, "o-", c=f"C{i}", ms=4, markevery=best)
        by_time.plot(seconds, mean, "o-", c=f"C{i}", ms=4, markevery=best)
    limits = _range_of_descent(costs)
    scale = "log" if lines else "linear"
    for axes, unit in ((by_round, "round"), (by_time, "seconds")):
        axes.set(xlabel=unit, ylabel=f"validation {score_name}", xscale=scale)
        if limits is not None:
            axes.set(ylim=np.sort(sign * limits))
    legend(by_round, lines)
    _plot_differences(paired, results, score_name)
    return figure


def _range_of_descent(curves: list[np.ndarray]) -> np.ndarray | None:
    """A view of where the curves descend, so that one that diverges does not flatten the rest."""
    finite = [curve[np.isfinite(curve)] for curve in curves if np.isfinite(curve).any()]
    if not finite:
        return None
    low, start = min(map(np.min, finite)), np.median([curve[0] for curve in finite])
    high = min(max(map(np.max, finite)), start + (start - low) / 2)
    margin = (high - low) / 20
    return np.array([low - margin, high + margin]) if high > low else None


def _plot_differences(axes: "Axes", results: Mapping[str, MethodResults], score_name: str) -> None:
    for i, result in enumerate(results.values()):
        mean, error = result.behind
        if np.isfinite(mean):
            row = np.full(len(result.differences), i)
            axes.plot(result.differences, row, "o", color=f"C{i}", alpha=0.35, markersize=4)
            axes.errorbar(mean, i, xerr=np.nan_to_num(error), fmt="D", color=f"C{i}", capsize=4)
        else:
            across = axes.get_yaxis_transform()
            axes.text(0.5, i, "failed", color="gray", ha="center", va="center", transform=across)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [literal(label) for label in results])
    axes.locator_params(axis="x", nbins=5)
    axes.set(ylim=(len(results) - 0.5, -0.5), xlabel=f"test {score_name} behind the best (± s.e.)")
