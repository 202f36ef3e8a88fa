"""What `compare` returns, and its table."""

import csv
import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from jaxboost.tools.plots.comparison import MethodResults, plot_comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Trial(NamedTuple):
    """One method on one split."""

    score: float  # on the test rows; NaN if no round was completed
    chosen: dict[str, object]  # the best cell of the grid, and "n_estimators"
    curve: np.ndarray  # that cell's validation score after each round
    seconds_per_round: float  # of that cell's fit, without tracing or compiling
    failures: tuple[str, ...]  # the message of each fit that raised TrainingError

    @property
    def rounds(self) -> int:
        return cast(int, self.chosen["n_estimators"])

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
    behind: Estimate  # how much worse its score is than the best method's, split by split
    rounds: float
    seconds: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Prints as a table.

    Attributes:
        trials: label → a `Trial` for each repeat.
        score_name: "loss", or the metric's name.
        greater_is_better: whether the best score is the highest.
    """

    trials: dict[str, list[Trial]]
    score_name: str
    greater_is_better: bool = False

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """Label → the test score of each repeat; NaN where no round was completed."""
        return {
            label: np.array([trial.score for trial in trials])
            for label, trials in self.trials.items()
        }

    @property
    def chosen(self) -> dict[str, list[dict[str, object]]]:
        """Label → the grid's values and the "n_estimators" that validation chose in each repeat."""
        return {
            label: [dict(trial.chosen) for trial in trials] for label, trials in self.trials.items()
        }

    @property
    def best(self) -> str | None:
        """The label with the best mean test score, or None if none has a finite one."""
        costs = self._costs()
        finite = [label for label in costs if np.isfinite(costs[label]).all()]
        return min(finite, key=lambda label: costs[label].mean(), default=None)

    @property
    def differences(self) -> dict[str, np.ndarray]:
        """Label → how much worse its test score is than the best method's, in each repeat."""
        costs, best = self._costs(), self.best
        least = np.nan if best is None else costs[best]
        return {label: costs[label] - least for label in costs}

    @property
    def summary(self) -> dict[str, Summary]:
        """Label → its row of the table."""
        scores, differences = self.scores, self.differences
        return {
            label: Summary(
                score=_estimate(scores[label]),
                behind=_estimate(differences[label]),
                rounds=float(np.mean([trial.rounds for trial in trials])),
                seconds=float(np.mean([trial.seconds for trial in trials])),
            )
            for label, trials in self.trials.items()
        }

    def plot(self) -> "Figure":
        """The validation curves by round and by time, and the paired differences in test score."""
        differences, summary, results = self.differences, self.summary, {}
        for label, trials in self.trials.items():
            ran = [trial for trial in trials if len(trial.curve)]
            results[label] = MethodResults(
                curves=[trial.curve for trial in ran],
                seconds_per_round=[trial.seconds_per_round for trial in ran],
                differences=differences[label],
                behind=summary[label].behind,
            )
        return plot_comparison(results, self.score_name, self.greater_is_better)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes one line for each method and repeat."""
        every_trial = [trial for trials in self.trials.values() for trial in trials]
        tuned = list(dict.fromkeys(name for trial in every_trial for name in trial.chosen))
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["label", "repeat", "score", "seconds", *tuned, "failure"])
            for label, trials in self.trials.items():
                for repeat, trial in enumerate(trials):
                    chosen = [trial.chosen.get(name, "") for name in tuned]
                    failure = trial.failures[0] if trial.failures else ""
                    cells = [label, repeat, trial.score, trial.seconds, *chosen, failure]
                    writer.writerow(map(_as_csv, cells))

    def __repr__(self) -> str:
        heading = f"test {self.score_name}"
        if self.greater_is_better:
            heading += " (higher is better)"
        table = [["method", heading, "behind the best", "rounds", "seconds"]]
        table += [self._table_row(label, row) for label, row in self.summary.items()]
        lines = _aligned(table)
        repeats = len(next(iter(self.trials.values())))
        if repeats > 1:
            lines.append(f"Mean ± standard error over {repeats} splits.")
        return "\n".join(lines + self._notes())

    def _costs(self) -> dict[str, np.ndarray]:
        """The scores, negated if higher is better."""
        sign = -1 if self.greater_is_better else 1
        return {label: sign * scores for label, scores in self.scores.items()}

    def _table_row(self, label: str, row: Summary) -> list[str]:
        if not row.rounds:
            return [label, "failed", "", "", ""]
        behind = "best" if label == self.best else _show(row.behind, "+.3g")
        return [label, _show(row.score, "#.5g"), behind, f"{row.rounds:.0f}", f"{row.seconds:.3f}"]

    def _notes(self) -> list[str]:
        notes = []
        for label, trials in self.trials.items():
            messages = [message for trial in trials for message in trial.failures]
            if messages:
                fits = "1 fit" if len(messages) == 1 else f"{len(messages)} fits"
                first_sentence = messages[0].split(". ")[0]
                notes.append(f"{label}: {fits} stopped. {first_sentence}.")
        return notes


def _estimate(values: np.ndarray) -> Estimate:
    with np.errstate(invalid="ignore", over="ignore"):
        error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
        return Estimate(float(values.mean()), float(error))


def _show(estimate: Estimate, form: str) -> str:
    mean = format(estimate.mean, form)
    return mean if np.isnan(estimate.error) else f"{mean} ± {estimate.error:#.2g}"


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in table
    ]


def _as_csv(value: object) -> object:
    """Spreadsheets run text that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
