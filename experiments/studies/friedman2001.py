"""Friedman 2001: shrinkage, error distributions, five classes and tree size, on random targets.

The paper does not say how the rounds were chosen. Here validation rows choose them: by each
method's own loss in regression, and by the error rate with five classes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxboost as jb
from experiments.fitting import error_rate, tune_and_test
from experiments.friedman_targets import FITS, TREES, approximation_error, classes, sample
from experiments.lab import Lab, Record, column
from experiments.report import Report, Table, dot_plot, estimate, panels

SHRINKAGE = {  # rate → the best round / the best value, for each of SHRUNK
    1: ("15 / 0.48", "19 / 0.57", "20 / 0.60", "436 / 0.111"),
    0.5: ("43 / 0.40", "19 / 0.44", "80 / 0.50", "371 / 0.106"),
    0.25: ("77 / 0.34", "84 / 0.38", "310 / 0.46", "967 / 0.099"),
    0.125: ("146 / 0.32", "307 / 0.35", "570 / 0.45", "580 / 0.098"),
    0.06: ("326 / 0.32", "509 / 0.35", "1000 / 0.44", "994 / 0.094"),
    0.03: ("855 / 0.32", "937 / 0.35", "1000 / 0.45", "979 / 0.097"),
}
SHRUNK = ("LS", "LAD", "deviance", "error")
PUBLISHED: dict[
    str, dict[Any, tuple[Any, ...]]
] = {  # rival → wins in 100, mean excess in percent, median error
    "normal noise": {"LS": (73, 0.2, 0.36), "LAD": (0, 7.4, 0.38), "Huber": (27, 0.9, 0.37)},
    "slash noise": {"LS": (0, 364.6, ""), "LAD": (32, 4.1, 0.28), "Huber": (68, 1.0, 0.27)},
    "five classes, rivals at rate 1": {
        "L_K": (78, 0.6, 0.34),
        "LogitBoost": (21, 3.5, 0.35),
        "MH": (0, 15, 0.39),
    },
    "five classes, rate 0.1": {
        "L_K": ("", 2.3, 0.343),
        "LogitBoost": ("", 0.5, 0.340),
        "MH": ("", 3.9, 0.346),
    },
    "leaves": {
        2: (8, 23.2, 0.49),
        3: (2, 16.4, 0.46),
        6: (30, 2.4, 0.39),
        11: (31, 2.2, 0.39),
        21: (29, 3.7, 0.40),
    },
}


class Size(NamedTuple):
    targets: int = 100
    class_targets: int = 100
    rates: tuple[float, ...] = tuple(SHRINKAGE)
    rows: int = 5000
    rounds: int = 1000
    patience: int | None = None


DEFAULT, FULL = Size(targets=3, class_targets=1, rates=(1, 0.25, 0.06), patience=50), Size()


def damped_curvature(y: Array, f: Array) -> Array:
    """LogitBoost's p(1 − p), raised where the working response −g/h would pass ±4."""
    p = jax.nn.softmax(f)
    return jnp.maximum(p * (1 - p), abs(jax.nn.one_hot(y, 5) - p) / 4)


def each_against_the_rest(y: Array, f: Array) -> Array:
    """AdaBoost.MH's loss. Newton's method on it is the gentle form of that algorithm."""
    return jnp.exp((1 - 2 * jax.nn.one_hot(y, 5)) * f).sum()


CLASSIFIERS = {  # the loss, the method, and the factor (K − 1)/K on the leaves
    "L_K": (jb.losses.softmax(5), "hybrid", 0.8),
    "LogitBoost": (
        jb.Loss(jb.losses.softmax(5).fn, n_outputs=5, curvature=damped_curvature),
        "newton",
        0.8,
    ),
    "MH": (jb.Loss(each_against_the_rest, n_outputs=5), "newton", 1),
}


def regression(
    target: int, rows: int, noise: str, fit: str, leaves: int, rounds: int, patience: int | None
) -> Record:
    stopping = {"n_estimators": rounds, "early_stopping_rounds": patience}
    return approximation_error(sample(target, rows, noise), fit, max_leaves=leaves, **stopping)


def five_classes(target: int, rows: int, fit: str, rate: float, rounds: int) -> Record:
    """Every round is run, since patience on an error rate would cut the slower methods short."""
    (loss, method, factor), (data, split, _) = CLASSIFIERS[fit], classes(target, rows, 5)
    options = {"learning_rate": factor * rate, "n_estimators": rounds, **TREES}
    return tune_and_test(loss, *data, split, method=method, metric=error_rate, init=0, **options)


def shrinkage(rows: int, fit: str, rate: float, rounds: int, patience: int | None) -> Record:
    options = {"learning_rate": rate, "n_estimators": rounds, "early_stopping_rounds": patience}
    if fit in FITS:
        return approximation_error(sample(0, rows, noise_size=0.5), fit, **options)
    (data, split, _), metric = classes(0, rows, 2), error_rate if fit == "error" else None
    found = tune_and_test(
        jb.losses.logistic(), *data, split, method="hybrid", metric=metric, **TREES | options
    )
    return found | {"score": found["score"] * (2 if fit == "deviance" else 1)}


def run(lab: Lab, size: Size) -> Report:
    shared = {"rows": size.rows, "rounds": size.rounds, "patience": size.patience}

    def regressed(fit: str = "LS", noise: str = "normal", leaves: int = 11) -> np.ndarray:
        own = shared | {"fit": fit, "noise": noise, "leaves": leaves}
        return column(
            [lab.measure(regression, target=t, **own) for t in range(size.targets)], "score"
        )

    def classified(fit: str, rate: float) -> np.ndarray:
        own = {"rows": size.rows, "rounds": size.rounds, "fit": fit, "rate": rate}
        return column(
            [lab.measure(five_classes, target=t, **own) for t in range(size.class_targets)], "score"
        )

    contests: dict[str, dict[Any, np.ndarray]] = {
        "normal noise": {fit: regressed(fit) for fit in FITS},
        "slash noise": {fit: regressed(fit, "slash") for fit in FITS},
        "leaves": {leaves: regressed(leaves=leaves) for leaves in PUBLISHED["leaves"]},
        "five classes, rivals at rate 1": {
            fit: classified(fit, 0.1 if fit == "L_K" else 1) for fit in CLASSIFIERS
        },
        "five classes, rate 0.1": {fit: classified(fit, 0.1) for fit in CLASSIFIERS},
    }
    contests = {name: errors for name, errors in contests.items() if all(map(len, errors.values()))}
    figure, row = panels(list(contests), per_row=3, xlabel="error / the target's best")
    for axes, errors in zip(row, contests.values(), strict=True):
        dot_plot(
            axes,
            {
                str(rival): own / np.min(list(errors.values()), axis=0)
                for rival, own in errors.items()
            },
        )
    return Report([_contest_table(contests), _shrinkage_table(lab, size.rates, shared)], figure)


def _contest_table(contests: dict[str, dict[Any, np.ndarray]]) -> Table:
    rows = []
    for name, errors in contests.items():
        best = np.min(list(errors.values()), axis=0)
        for rival, own in errors.items():
            ours = f"{np.sum(own == best)} of {len(own)}", estimate(100 * (own / best - 1), ".1f")
            rows.append([name, rival, *ours, f"{np.median(own):.3f}", *PUBLISHED[name][rival]])
    header = [
        "study",
        "rival",
        "wins",
        "excess %",
        "median error",
        "published wins of 100",
        "excess %",
        "median error",
    ]
    return Table(
        "Excess is the mean, over targets, of the error over that target's best", header, rows
    )


def _shrinkage_table(lab: Lab, rates: tuple[float, ...], shared: Record) -> Table:
    rows = []
    for rate in rates:
        ours = [lab.measure(shrinkage, fit=fit, rate=rate, **shared) for fit in SHRUNK]
        published = SHRINKAGE.get(rate, [""] * len(SHRUNK))
        rows.append(
            [
                rate,
                *(f"{record['n_estimators']} / {record['score']:.3f}" for record in ours),
                *published,
            ]
        )
    header = ["rate", *SHRUNK, *(f"published {fit}" for fit in SHRUNK)]
    return Table(
        "Shrinkage on one target, which is not the paper's: rounds / test score", header, rows
    )
