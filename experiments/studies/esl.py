"""The Elements of Statistical Learning, chapter 10: nested spheres, California housing and spam.

The book gives no rate or round count for spam. Here the rate is 0.1, and cross-validation on the
training rows chooses the rounds by their log loss.
"""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import r2_score
from sklearn.model_selection import StratifiedKFold, train_test_split

import jaxboost as jb
from experiments.datasets import Data, Library
from experiments.fitting import EXACT, absolute_error, error_rate, fit_until_failure
from experiments.lab import Lab, Record, column
from experiments.report import Report, Table, estimate, panels

TEXTBOOK = {"min_samples_leaf": 1, "reg_lambda": 0, "max_bins": EXACT}
LOSSES = {"exponential": jb.losses.exponential(), "logistic": jb.losses.logistic()}
VARIANTS: dict[
    str, list[tuple[int, float, float]]
] = {  # figure → each curve's leaves, rate, sampling fraction
    "10.9: tree size": [(2, 1, 1), (10, 1, 1), (100, 1, 1)],
    "10.11: shrinkage": [(2, 1, 1), (2, 0.2, 1), (6, 1, 1), (6, 0.6, 1)],
    "10.12: sampling": [(4, 1, 1), (4, 1, 0.5), (4, 0.1, 1), (4, 0.1, 0.5)],
}


class Size(NamedTuple):
    sphere_seeds: int = 20
    variant_rounds: int = 1000
    california_seeds: int = 10
    spam_leaves: tuple[int, ...] = (5, 2)
    spam_rounds: int = 2500
    spam_folds: int = 10


DEFAULT, FULL = Size(sphere_seeds=5, california_seeds=2, spam_rounds=1000, spam_folds=5), Size()


def spheres(seed: int, loss: str, leaves: int, rate: float, fraction: float, rounds: int) -> Record:
    X = np.random.default_rng(seed).normal(size=(12_000, 10))
    data = Data(X, ((X**2).sum(axis=1) > 9.34).astype(int))
    train, test = data.rows(slice(2000)), data.rows(slice(2000, None))
    options = {
        "max_leaves": leaves,
        "learning_rate": rate,
        "subsample": fraction,
        "n_estimators": rounds,
    }
    model = fit_until_failure(LOSSES[loss], train, method="hybrid", **TEXTBOOK, **options)
    curve = [error_rate(test.y, p) for p in model.staged_predict(test.X)]
    return {"first": curve[0], "score": curve[-1], "n_estimators": len(curve), "curve": curve}


def california(library: Library, seed: int) -> Record:
    X, X_test, y, y_test = train_test_split(
        *library.load("california"), test_size=0.2, random_state=seed
    )
    model = jb.fit(
        jb.losses.huber(quantile=0.9),
        X,
        y,
        method="treeboost",
        max_leaves=6,
        n_estimators=800,
        **TEXTBOOK,
    )
    prediction, constant = model.predict(X_test), absolute_error(y_test, np.median(y))
    return {
        "score": absolute_error(y_test, prediction),
        "r2": r2_score(y_test, prediction),
        "constant": constant,
    }


def spam(library: Library, leaves: int, rounds: int, folds: int) -> Record:
    data, is_test = library.load("spam"), library.spam_test_rows()
    train, test = data.rows(~is_test), data.rows(is_test)
    loss, options = LOSSES["logistic"], {"method": "hybrid", "max_leaves": leaves, **TEXTBOOK}
    curves = [
        jb.fit(
            loss, *train.rows(own), eval_set=train.rows(rest), n_estimators=rounds, **options
        ).history["valid_loss"]
        for own, rest in StratifiedKFold(folds, shuffle=True, random_state=0).split(*train)
    ]
    chosen = int(np.mean(curves, axis=0).argmin()) + 1
    model = jb.fit(loss, *train, n_estimators=chosen, **options)
    return {"score": error_rate(test.y, model.predict(test.X)), "n_estimators": chosen}


def run(lab: Lab, size: Size) -> Report:
    rows, stumps = [], {"leaves": 2, "rate": 1, "fraction": 1, "rounds": 400}
    for loss in LOSSES:
        found = [
            lab.measure(spheres, seed=seed, loss=loss, **stumps)
            for seed in range(size.sphere_seeds)
        ]
        rows.append(
            [f"spheres: error of 400 stumps, {loss} loss", estimate(column(found, "score")), 0.058]
        )
    rows.append(["spheres: error of one stump", estimate(column(found, "first")), 0.458])
    if found := [
        lab.measure(california, lab.library, seed=seed) for seed in range(size.california_seeds)
    ]:
        for label, name, published in (
            ("MAE", "score", 0.31),
            ("R²", "r2", 0.84),
            ("constant's MAE", "constant", 0.89),
        ):
            rows.append([f"California: {label}", estimate(column(found, name)), published])
    for leaves in size.spam_leaves:
        record = lab.measure(
            spam, lab.library, leaves=leaves, rounds=size.spam_rounds, folds=size.spam_folds
        )
        label = f"spam: error with {leaves} leaves ({record['n_estimators']} rounds)"
        rows.append([label, f"{record['score']:.4f}", {5: 0.045, 2: 0.047}.get(leaves, "")])
    return Report(
        [Table("Test scores: mean ± standard error", ["", "ours", "published"], rows)],
        _variants(lab, size),
    )


def _variants(lab: Lab, size: Size) -> Figure:
    figure, row = panels(
        list(VARIANTS), xlabel="round", ylabel="test error on the spheres", ylim=(0.03, 0.25)
    )
    for axes, variants in zip(row, VARIANTS.values(), strict=True):
        for leaves, rate, fraction in variants:
            own = {
                "leaves": leaves,
                "rate": rate,
                "fraction": fraction,
                "rounds": size.variant_rounds,
            }
            curve = lab.measure(spheres, seed=0, loss="logistic", **own)["curve"]
            axes.plot(
                curve, label=f"{leaves} leaves, rate {rate}" + ", half the rows" * (fraction < 1)
            )
        axes.legend(frameon=False, fontsize="small")
    return figure
