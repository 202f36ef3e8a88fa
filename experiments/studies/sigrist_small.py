"""Sigrist's own small run: gradient, hybrid and Newton on bin_clasif and digits.

The published numbers are those that come with the author's code (fabsig/GradientNewtonBoosting).
"""

from typing import NamedTuple

import numpy as np

from experiments.lab import Lab, column
from experiments.report import Report, Table, dot_plot, estimate, panels
from experiments.sigrist_tasks import LEAF_LIMITS, METHODS, RATES, protocol

PUBLISHED = {  # the test error in each repeat
    ("bin_clasif", "gradient"): (0.084, 0.096, 0.100, 0.142, 0.128),
    ("bin_clasif", "hybrid"): (0.074, 0.072, 0.090, 0.134, 0.112),
    ("bin_clasif", "newton"): (0.058, 0.072, 0.074, 0.126, 0.106),
    ("digits", "gradient"): (0.086, 0.070, 0.074, 0.084, 0.078),
    ("digits", "hybrid"): (0.062, 0.056, 0.074, 0.058, 0.084),
    ("digits", "newton"): (0.046, 0.056, 0.064, 0.056, 0.082),
}


class Size(NamedTuple):
    datasets: tuple[str, ...] = ("bin_clasif", "digits")
    repeats: int = 5
    rounds: int = 1000
    rates: tuple[float, ...] = RATES
    leaf_limits: tuple[int, ...] = LEAF_LIMITS


DEFAULT, FULL = Size(repeats=2, rounds=150, rates=(1, 0.1), leaf_limits=(25, 100)), Size()


def run(lab: Lab, size: Size) -> Report:
    tuning = {
        "rows": 500,
        "rounds": size.rounds,
        "rates": size.rates,
        "leaf_limits": size.leaf_limits,
    }
    records = [
        lab.measure(protocol, lab.library, dataset=dataset, method=method, repeat=repeat, **tuning)
        for dataset in size.datasets
        for repeat in range(size.repeats)
        for method in METHODS
    ]
    rows, (figure, row) = [], panels(size.datasets, xlabel="test error")
    for dataset, axes in zip(size.datasets, row, strict=True):
        samples: dict[str, np.ndarray] = {}
        for method in METHODS:
            ours = column(records, "score", dataset=dataset, method=method)
            theirs = np.array(PUBLISHED.get((dataset, method), ())[: size.repeats])
            each = (" ".join(f"{error:.3f}" for error in errors) for errors in (ours, theirs))
            rows.append([dataset, method, estimate(ours), estimate(theirs), *each])
            samples |= {method: ours, f"{method}, published": theirs}
        dot_plot(axes, samples)
    header = ["data", "method", "ours", "published", "ours by repeat", "published by repeat"]
    return Report(
        [Table("Test error: mean ± standard error over the same repeats", header, rows)], figure
    )
