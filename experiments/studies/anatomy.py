"""Our own: is Newton's lead in its splits, its leaves or its step size?

Each contrast changes one thing. The line search ρ gives every method a well-scaled step, so with it
on both sides, a difference comes from the leaves' relative sizes or from the splits. Sigrist's
Newton also has its own leaf limit, in equivalent samples, which is a fourth contrast.
Scores are test losses.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from experiments.datasets import Library
from experiments.fitting import tune_and_test
from experiments.lab import Lab, Record, column
from experiments.report import Report, Table, dot_plot, estimate, panels
from experiments.sigrist_tasks import METHODS, task

ARMS: dict[str, dict[str, Any]] = {
    method + suffix: {"method": method, "line_search": bool(suffix), "reg_lambda": 0}
    for method in METHODS
    for suffix in ("", " + ρ")
}
ARMS |= {"newton, own limit": ARMS["newton"], "auto": {"method": "auto"}}
CONTRASTS = {  # from, to
    "all: gradient → newton": ("gradient", "newton"),
    "step: gradient → with ρ": ("gradient", "gradient + ρ"),
    "leaves: → hybrid + ρ": ("gradient + ρ", "hybrid + ρ"),
    "splits: → newton + ρ": ("hybrid + ρ", "newton + ρ"),
    "limit: newton → own limit": ("newton", "newton, own limit"),
}


class Size(NamedTuple):
    datasets: tuple[str, ...] = (
        "bin_clasif",
        "bin_fht",
        "ionosphere",
        "spam",
        "poisson_friedman3",
        "gamma_friedman3",
    )
    arms: tuple[str, ...] = tuple(ARMS)
    repeats: int = 20
    rows: int = 500
    rates: tuple[float, ...] = (1, 0.3, 0.1, 0.03, 0.01)
    leaf_limits: tuple[int, ...] = (1, 5, 25, 100)
    rounds: int = 2000
    patience: int = 100


FULL = Size(datasets=(*Size().datasets, "sonar", "cancer", "satimage", "multi_clasif"))
DEFAULT = Size(repeats=2, rates=(1, 0.1), leaf_limits=(5, 25), rounds=1000, patience=20)


def tuned(
    library: Library,
    dataset: str,
    arm: str,
    repeat: int,
    rows: int,
    rates: Sequence[float],
    leaf_limits: Sequence[int],
    rounds: int,
    patience: int,
) -> Record:
    grid = {
        "learning_rate": rates,
        "min_equivalent_samples" if "own limit" in arm else "min_samples_leaf": leaf_limits,
    }
    options = {
        "max_depth": 5,
        "min_samples_leaf": 1,
        "n_estimators": rounds,
        "early_stopping_rounds": patience,
    }
    return tune_and_test(*task(library, dataset, repeat, rows), grid=grid, **options, **ARMS[arm])


def run(lab: Lab, size: Size) -> Report:
    shared = {
        name: value
        for name, value in size._asdict().items()
        if name not in ("datasets", "arms", "repeats")
    }
    contrasts = {name: pair for name, pair in CONTRASTS.items() if set(pair) <= set(size.arms)}
    losses, rounds, changes = [], [], []
    figure, row = panels(size.datasets, per_row=3, xlabel="test loss less the split's mean")
    for dataset, axes in zip(size.datasets, row, strict=True):
        records = [
            lab.measure(tuned, lab.library, dataset=dataset, arm=arm, repeat=repeat, **shared)
            for repeat in range(size.repeats)
            for arm in size.arms
        ]
        scores = {arm: column(records, "score", arm=arm) for arm in size.arms}
        losses.append([dataset, *(f"{own.mean():.4f}" for own in scores.values())])
        rounds.append(
            [
                dataset,
                *(
                    f"{np.median(column(records, 'n_estimators', arm=arm)):.0f}"
                    for arm in size.arms
                ),
            ]
        )
        changes.append(
            [
                dataset,
                *(estimate(scores[new] - scores[old], "+.4f") for old, new in contrasts.values()),
            ]
        )
        dot_plot(
            axes, {arm: own - sum(scores.values()) / len(scores) for arm, own in scores.items()}
        )
    tables = [
        Table("Mean test loss", ["data", *size.arms], losses),
        Table(
            "Paired change in test loss ± standard error; negative is better",
            ["data", *contrasts],
            changes,
        ),
        Table("Median rounds chosen", ["data", *size.arms], rounds),
    ]
    return Report(tables, figure)
