"""Ten points and six stumps, with every intermediate number.

The points are those of example 8.2 in Li Hang's Statistical Learning Methods: squared loss, a start
at 0, and no shrinkage. Beside each of our stumps stands the one found by trying every cut in NumPy.
"""

from typing import NamedTuple

import numpy as np

import jaxboost as jb
from experiments.lab import Lab, Record
from experiments.report import Report, Table, panels

X = np.arange(1.0, 11)
Y = np.array([5.56, 5.70, 5.91, 6.40, 6.80, 7.05, 8.90, 8.70, 9.00, 9.05])
CUTS = X[:-1] + 0.5


class Size(NamedTuple):
    rounds: int = 6


DEFAULT = FULL = Size()


def errors_by_cut(residuals: np.ndarray) -> np.ndarray:
    """The squared error that each possible stump leaves."""
    return np.array(
        [sum(len(side) * side.var() for side in np.split(residuals, [k])) for k in range(1, len(X))]
    )


def scores_by_hand(rounds: int) -> np.ndarray:
    scores = [np.zeros(len(X))]
    for _ in range(rounds):
        residuals = Y - scores[-1]
        left = CUTS[errors_by_cut(residuals).argmin()] > X
        scores.append(scores[-1] + np.where(left, residuals[left].mean(), residuals[~left].mean()))
    return np.array(scores)


def scores_by_jaxboost(rounds: int) -> np.ndarray:
    options = {
        "max_depth": 1,
        "learning_rate": 1,
        "reg_lambda": 0,
        "init": 0,
        "n_estimators": rounds,
    }
    model = jb.fit(jb.losses.squared(), X[:, None], Y, method="gradient", **options)
    return np.array([np.zeros(len(X)), *model.staged_predict(X[:, None])])


def stump(scores: np.ndarray, round: int) -> Record:
    tree, error = scores[round] - scores[round - 1], np.sum((Y - scores[round]) ** 2)
    return {
        "cut": CUTS[abs(np.diff(tree)).argmax()],
        "left": tree[0],
        "right": tree[-1],
        "squared_error": error,
    }


def run(lab: Lab, size: Size) -> Report:
    scores = {"jaxboost": scores_by_jaxboost(size.rounds), "NumPy": scores_by_hand(size.rounds)}
    stumps = []
    for round in range(1, size.rounds + 1):
        both = [{"by": by, "round": round} | stump(own, round) for by, own in scores.items()]
        lab.records += both
        stumps.append(
            [
                round,
                *(
                    f"{r[name]:.4g}"
                    for r in both
                    for name in ("cut", "left", "right", "squared_error")
                ),
            ]
        )
    ours, fields = scores["jaxboost"], ["cut", "left leaf", "right leaf", "squared error"]
    tables = [
        _by_round("Residuals y − F = −g that each round fits (h is 1)", "x", X, Y - ours[:-1]),
        _by_round(
            "Squared error left by each cut",
            "cut",
            CUTS,
            np.array([errors_by_cut(r) for r in Y - ours[:-1]]),
        ),
        Table(
            "Each round's stump",
            ["round", *fields, *(f"NumPy {field}" for field in fields)],
            stumps,
        ),
        _by_round("Scores F after each round", "x", X, ours[1:]),
    ]
    figure, row = panels(
        [f"after round {r}" for r in range(1, size.rounds + 1)], per_row=3, xlabel="x"
    )
    for axes, fitted in zip(row, ours[1:], strict=True):
        axes.plot(X, Y, "o")
        axes.step(X, fitted, where="mid")
    return Report(tables, figure)


def _by_round(title: str, name: str, places: np.ndarray, values: np.ndarray) -> Table:
    rows = [[round, *(f"{value:.3f}" for value in row)] for round, row in enumerate(values, 1)]
    return Table(title, ["round", *(f"{name} {place:g}" for place in places)], rows)
