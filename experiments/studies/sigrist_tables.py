"""Sigrist's other classification sets, and the Poisson, Gamma, Tobit and mean-scale simulations."""

from typing import NamedTuple

from experiments.lab import Lab, column
from experiments.report import Report, Table, dot_plot, estimate, panels
from experiments.sigrist_tasks import (
    LEAF_LIMITS,
    METHODS,
    RATES,
    REGRESSIONS,
    SIMULATED_CLASSES,
    protocol,
)

SIMULATED = (*SIMULATED_CLASSES, *REGRESSIONS)
REPEATS = dict.fromkeys(("sonar", "ionosphere", "glass", "cancer"), 100)
REPEATS |= dict.fromkeys(("car", "digits", "satimage"), 20) | {"letter": 10}


class Size(NamedTuple):
    datasets: tuple[str, ...] = (*REPEATS, *SIMULATED)
    repeats: int | None = None  # None: as many as the paper has for each data set
    simulated_rows: int = 5000  # in each part; the paper's second study has 500
    rounds: int = 1000
    rates: tuple[float, ...] = RATES
    leaf_limits: tuple[int, ...] = LEAF_LIMITS


FULL = Size()
DEFAULT = Size(
    ("ionosphere", "cancer", *(name for name in REGRESSIONS if name.endswith("friedman3"))),
    repeats=2,
    simulated_rows=500,
    rounds=100,
    rates=(1, 0.1),
    leaf_limits=(5, 25),
)


def run(lab: Lab, size: Size) -> Report:
    tuning = {"rounds": size.rounds, "rates": size.rates, "leaf_limits": size.leaf_limits}
    table, (figure, row) = [], panels(size.datasets, xlabel="less the split's mean")
    for dataset, axes in zip(size.datasets, row, strict=True):
        rows = size.simulated_rows if dataset in SIMULATED else 20_000
        repeats = size.repeats or REPEATS.get(dataset, 100 if rows == 500 else 10)
        records = [
            lab.measure(
                protocol,
                lab.library,
                dataset=dataset,
                method=method,
                repeat=repeat,
                rows=rows,
                **tuning,
            )
            for repeat in range(repeats)
            for method in METHODS
        ]
        scores = {method: column(records, "score", method=method) for method in METHODS}
        lead = estimate(scores["newton"] - scores["gradient"], "+.4f")
        table.append(
            [
                dataset,
                "loss" if dataset in REGRESSIONS else "error",
                *map(estimate, scores.values()),
                lead,
            ]
        )
        dot_plot(
            axes,
            {method: own - sum(scores.values()) / len(scores) for method, own in scores.items()},
        )
    title = (
        "Test error, or mean negative log-likelihood without its constant: mean ± standard error"
    )
    return Report([Table(title, ["data", "score", *METHODS, "newton − gradient"], table)], figure)
