"""What `compare` returns, and its table."""

import csv
import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxboost.tools.plots.comparison import plot_comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Trial(NamedTuple):
    """One method on one split."""

    score: float  # on the test rows; NaN if no round was completed
    chosen: dict[str, Any]  # the best cell of the grid, and "n_estimators"
    curve: np.ndarray  # that cell's validation score after each round
    seconds_per_round: float  # of that cell's fit, without compiling
    failures: tuple[str, ...]  # the message of each fit that raised TrainingError

    @property
    def rounds(self) -> int:
        return self.chosen["n_estimators"]

    @property
    def seconds(self) -> float:
        """To reach the chosen round."""
        return self.rounds * self.seconds_per_round


class Estimate(NamedTuple):
    mean: float
    error: float  # the standard error of the mean; NaN for one repeat


class Summary(NamedTuple):
    """One method over all the splits."""

    score: Estimate
    behind: Estimate  # its score less the best method's, split by split
    rounds: float
    seconds: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Prints as a table.

    Attributes:
        trials: label → a `Trial` for each repeat.
        score_name: "loss", or the metric's name.
    """

    trials: dict[str, list[Trial]]
    score_name: str

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """Label → the test score of each repeat; NaN where no round was completed."""
        return {
            label: np.array([trial.score for trial in own]) for label, own in self.trials.items()
        }

    @property
    def chosen(self) -> dict[str, list[dict[str, Any]]]:
        """Label → the grid's values and the "n_estimators" that validation chose in each repeat."""
        return {label: [dict(trial.chosen) for trial in own] for label, own in self.trials.items()}

    @property
    def best(self) -> str | None:
        """The label with the least mean test score, or None if none has a finite one."""
        means = {
            label: scores.mean()
            for label, scores in self.scores.items()
            if np.isfinite(scores).all()
        }
        return min(means, key=means.__getitem__, default=None)

    @property
    def differences(self) -> dict[str, np.ndarray]:
        """Label → its test score less the best method's, in each repeat."""
        scores, best = self.scores, self.best
        return {
            label: own - (np.nan if best is None else scores[best]) for label, own in scores.items()
        }

    @property
    def summary(self) -> dict[str, Summary]:
        """Label → its row of the table."""
        scores, differences = self.scores, self.differences
        return {
            label: Summary(
                _estimate(scores[label]),
                _estimate(differences[label]),
                rounds=float(np.mean([trial.rounds for trial in own])),
                seconds=float(np.mean([trial.seconds for trial in own])),
            )
            for label, own in self.trials.items()
        }

    def plot(self) -> "Figure":
        """The validation curves by round and by time, and the paired differences on the test rows."""
        return plot_comparison(self)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes one line for each method and repeat."""
        tuned = {
            name: None for own in self.trials.values() for trial in own for name in trial.chosen
        }
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["label", "repeat", "score", "seconds", *tuned, "failure"])
            for label, own in self.trials.items():
                for repeat, trial in enumerate(own):
                    chosen = (trial.chosen.get(name, "") for name in tuned)
                    cells = (
                        label,
                        repeat,
                        trial.score,
                        trial.seconds,
                        *chosen,
                        " ".join(trial.failures[:1]),
                    )
                    writer.writerow(map(_as_csv, cells))

    def __repr__(self) -> str:
        table, best = (
            [("method", f"test {self.score_name}", "behind the best", "rounds", "seconds")],
            self.best,
        )
        for label, row in self.summary.items():
            if any(trial.rounds for trial in self.trials[label]):
                behind = "best" if label == best else _show(row.behind, "+.3g")
                table.append(
                    (
                        label,
                        _show(row.score, "#.5g"),
                        behind,
                        f"{row.rounds:.0f}",
                        f"{row.seconds:.3f}",
                    )
                )
            else:
                table.append((label, "failed", "", "", ""))
        repeats = len(next(iter(self.trials.values())))
        footer = [f"Mean ± standard error over {repeats} splits."] if repeats > 1 else []
        return "\n".join([*_aligned(table), *footer, *self._notes()])

    def _notes(self) -> list[str]:
        failed = {
            label: [message for trial in own for message in trial.failures]
            for label, own in self.trials.items()
        }
        return [
            f"{label}: {len(messages)} fit{'s' * (len(messages) > 1)} stopped. {messages[0].split('. ')[0]}."
            for label, messages in failed.items()
            if messages
        ]


def _estimate(values: np.ndarray) -> Estimate:
    with np.errstate(invalid="ignore", over="ignore"):
        error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
        return Estimate(float(values.mean()), float(error))


def _show(estimate: Estimate, form: str) -> str:
    return format(estimate.mean, form) + (
        "" if np.isnan(estimate.error) else f" ± {estimate.error:#.2g}"
    )


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in table
    ]


def _as_csv(value: Any) -> Any:
    """Spreadsheets run text that begins like a formula, unless an apostrophe comes first."""
    formula = isinstance(value, str) and (
        value[:1] in ("\t", "\r") or value.lstrip()[:1] in ("=", "+", "-", "@")
    )
    return f"'{value}" if formula else value
