"""Friedman 2002, Stochastic Gradient Boosting: error against the sampling fraction.

The targets are those of Friedman 2001, with normal noise, Huber loss and trees of six leaves. The
rate is our choice. The paper's plots are U-shaped, with the minima in PUBLISHED_BEST.
"""

from typing import NamedTuple

import numpy as np

from experiments.friedman_targets import approximation_error, sample
from experiments.lab import Lab, Record, column
from experiments.report import Report, Table, estimate, panels, standard_error

PUBLISHED_BEST = {500: 0.4, 5000: 0.6}


class Size(NamedTuple):
    targets: int = 100
    rows: tuple[int, ...] = (500, 5000)
    fractions: tuple[float, ...] = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8)
    rate: float = 0.05
    rounds: int = 2000
    patience: int = 100


DEFAULT, FULL = Size(targets=3, fractions=(0.1, 0.2, 0.4, 0.6), patience=50), Size()


def subsampled(
    target: int, rows: int, fraction: float, rate: float, rounds: int, patience: int
) -> Record:
    options = {"learning_rate": rate, "n_estimators": rounds, "early_stopping_rounds": patience}
    return approximation_error(
        sample(target, rows), "Huber", max_leaves=6, subsample=fraction, **options
    )


def run(lab: Lab, size: Size) -> Report:
    shared, fractions = (
        {"rate": size.rate, "rounds": size.rounds, "patience": size.patience},
        (*size.fractions, 1),
    )
    table, (figure, (axes,)) = (
        [],
        panels([""], xlabel="sampling fraction", ylabel="error / error without sampling"),
    )
    for rows in size.rows:
        records = [
            lab.measure(subsampled, target=target, rows=rows, fraction=fraction, **shared)
            for target in range(size.targets)
            for fraction in fractions
        ]
        errors = np.array([column(records, "score", fraction=fraction) for fraction in fractions])
        ratios = errors / errors[-1]
        cells = [estimate(ratio, ".3f") for ratio in ratios[:-1]]
        table.append(
            [rows, *cells, fractions[ratios.mean(axis=1).argmin()], PUBLISHED_BEST.get(rows, "")]
        )
        spread = [standard_error(ratio) for ratio in ratios]
        axes.errorbar(
            fractions, ratios.mean(axis=1), spread, marker="o", capsize=3, label=f"{rows} rows"
        )
    axes.legend(frameon=False)
    title = "Error over the error without sampling, by fraction: mean ± standard error over targets"
    return Report(
        [Table(title, ["rows", *map(str, size.fractions), "best", "published best"], table)], figure
    )
