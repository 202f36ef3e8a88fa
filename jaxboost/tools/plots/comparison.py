"""The figure of a `compare` result."""

from typing import TYPE_CHECKING

import numpy as np

from jaxboost.tools.plots.canvas import frame_descent, legend, literal, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from jaxboost.tools.comparison.result import Comparison


def plot_comparison(result: "Comparison") -> "Figure":
    figure, (by_round, by_time, paired) = panels(3)
    lines, curves = {}, []
    for i, (label, trials) in enumerate(result.trials.items()):
        if not (ran := [trial for trial in trials if len(trial.curve)]):
            continue
        length = min(len(trial.curve) for trial in ran)  # the rounds that every repeat reached
        curves.append(np.mean([trial.curve[:length] for trial in ran], axis=0))
        rounds, pace = np.arange(1, length + 1), np.mean([trial.seconds_per_round for trial in ran])
        style = {
            "color": f"C{i}",
            "marker": "o",
            "markersize": 4,
            "markevery": [int(curves[-1].argmin())],
        }
        (lines[label],) = by_round.plot(rounds, curves[-1], **style)  # type: ignore[arg-type]
        by_time.plot(rounds * pace, curves[-1], **style)  # type: ignore[arg-type]
    for axes, unit in ((by_round, "round"), (by_time, "seconds")):
        axes.set(
            xlabel=unit,
            ylabel=f"validation {result.score_name}",
            xscale="log" if lines else "linear",
        )
        frame_descent(axes, curves)
    legend(by_round, lines)
    _plot_differences(paired, result)
    return figure


def _plot_differences(axes: "Axes", result: "Comparison") -> None:
    summary = result.summary
    for i, (label, differences) in enumerate(result.differences.items()):
        mean, error = summary[label].behind
        if np.isfinite(mean):
            axes.plot(
                differences,
                np.full(len(differences), i),
                "o",
                color=f"C{i}",
                alpha=0.35,
                markersize=4,
            )
            axes.errorbar(mean, i, xerr=np.nan_to_num(error), fmt="D", color=f"C{i}", capsize=4)
        else:
            axes.text(
                0.5,
                i,
                "failed",
                color="gray",
                ha="center",
                va="center",
                transform=axes.get_yaxis_transform(),
            )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(summary)), [literal(label) for label in summary])
    axes.locator_params(axis="x", nbins=5)
    axes.set(
        ylim=(len(summary) - 0.5, -0.5), xlabel=f"test {result.score_name} behind the best (± s.e.)"
    )
