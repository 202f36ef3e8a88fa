"""Accelerated gradient boosting (arXiv 1803.02042): the rounds that momentum saves.

The paper does not say whether it samples rows; we do not. Leaves are one Newton step.
"""

from typing import NamedTuple

import numpy as np

import jaxboost as jb
from examples.methods.accelerated import accelerated
from experiments.datasets import Data, Library
from experiments.fitting import best_round, error_rate, fit_until_failure, squared_error
from experiments.lab import Lab, Record, column
from experiments.report import Report, Table, estimate, panels

METHODS = {
    "plain": (jb.methods.hybrid, 10_000),
    "accelerated": (accelerated(jb.methods.hybrid), 2500),
}
SHAPES = {"1": (1000, 100), "2": (800, 100), "3": (1000, 500), "4": (2000, 30), "5": (1500, 50)}
PUBLISHED = {  # model → rate → the test score (mean rounds), plain and accelerated
    "1": {0.01: ("0.926 (981)", "0.926 (73)"), 0.1: ("0.927 (99)", "0.929 (18)")},
    "2": {0.01: ("0.621 (2206)", "0.621 (91)"), 0.1: ("0.621 (214)", "0.638 (26)")},
    "3": {0.01: ("0.037 (7936)", "0.078 (187)"), 0.1: ("0.040 (956)", "0.125 (49)")},
    "4": {0.01: ("0.098 (9998)", "0.088 (421)"), 0.1: ("0.086 (2619)", "0.108 (97)")},
    "5": {0.01: ("0.141 (2465)", "0.141 (121)"), 0.1: ("0.141 (240)", "0.144 (34)")},
    "spam": {0.01: ("0.061 (3880)", "0.065 (150)"), 0.1: ("0.061 (426)", "0.068 (40)")},
}


class Size(NamedTuple):
    models: tuple[str, ...] = tuple(PUBLISHED)
    rates: tuple[float, ...] = (0.01, 0.1)
    repeats: int = 100  # at most 20 for spam
    patience: int | None = None


DEFAULT, FULL = Size(("1", "2", "5", "spam"), repeats=3, patience=200), Size()


def simulate(model: str, rng: np.random.Generator) -> Data:
    X = rng.uniform(-1, 1, SHAPES[model])
    x, noise = dict(enumerate(X.T, 1)), rng.normal(size=len(X))
    responses = {
        "1": x[1] * x[2] + x[3] ** 2 - x[4] * x[7] + x[8] * x[10] - x[6] ** 2 + 0.5**0.5 * noise,
        "2": -np.sin(2 * x[1]) + x[2] ** 2 + x[3] - np.exp(-x[4]) + 0.5**0.5 * noise,
        "3": x[1] + 3 * x[3] ** 2 - 2 * np.exp(-x[5]) + x[6],
        "4": (X[:, :10] ** 2).sum(axis=1) > 3.5,
        "5": x[1] + x[4] ** 3 + x[9] + np.sin(x[12] * x[18]) + 0.1**0.5 * noise > 0.38,
    }
    return Data(X, responses[model])


def stumps(
    library: Library, model: str, method: str, rate: float, repeat: int, patience: int | None
) -> Record:
    rng = np.random.default_rng(repeat)
    data = library.load(model) if model == "spam" else simulate(model, rng)
    n, real = len(data.y), data.y.dtype.kind == "f"
    train, valid, test = map(data.rows, np.split(rng.permutation(n), [n // 2, 3 * n // 4]))
    loss, score = (
        (jb.losses.squared(), squared_error) if real else (jb.losses.exponential(), error_rate)
    )
    rules, most = METHODS[method]
    options = {
        "method": rules,
        "learning_rate": rate,
        "n_estimators": most,
        "early_stopping_rounds": patience,
    }
    fitted = fit_until_failure(
        loss, train, eval_set=valid, max_depth=1, min_samples_leaf=10, reg_lambda=0, **options
    )
    rounds = best_round(fitted)
    found = {
        "score": score(test.y, fitted.predict(test.X, n_estimators=rounds)),
        "n_estimators": rounds,
    }
    return found | {"curve": fitted.history["valid_loss"] if repeat == 0 else []}


def run(lab: Lab, size: Size) -> Report:
    titles = [model if model == "spam" else f"model {model}" for model in size.models]
    rows, (figure, row) = (
        [],
        panels(titles, xlabel="round", ylabel="validation loss, first repeat", xscale="log"),
    )
    for model, axes in zip(size.models, row, strict=True):
        repeats = range(min(size.repeats, 20) if model == "spam" else size.repeats)
        for rate in size.rates:
            cells, rounds = [], []
            for method in METHODS:
                own = {"model": model, "method": method, "rate": rate, "patience": size.patience}
                records = [
                    lab.measure(stumps, lab.library, repeat=repeat, **own) for repeat in repeats
                ]
                rounds.append(column(records, "n_estimators").mean())
                cells.append(f"{estimate(column(records, 'score'), '.3f')} ({rounds[-1]:.0f})")
                curve = np.array(records[0]["curve"])
                axes.plot(np.arange(len(curve)) + 1, curve, label=f"{method}, {rate}")
            rows.append(
                [
                    model,
                    rate,
                    *cells,
                    f"{rounds[0] / rounds[1]:.1f}",
                    *PUBLISHED[model].get(rate, ("", "")),
                ]
            )
        axes.set_ylim(0.95 * curve.min(), 1.15 * curve[0])
    row[-1].legend(frameon=False, fontsize="small")
    header = [
        "model",
        "rate",
        *METHODS,
        "ratio of rounds",
        "published plain",
        "published accelerated",
    ]
    return Report(
        [Table("Test MSE or error: mean ± standard error (mean rounds chosen)", header, rows)],
        figure,
    )
