"""Gradient-regularised Newton (arXiv 2605.00581): plain Newton diverges, and the others do not.

The paper has red and white wines and we have the red ones only, so only the pattern can match.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.model_selection import train_test_split

from examples.methods.regularised_newton import regularised_newton
from examples.methods.trboost import trboost
from experiments.datasets import Data, Library
from experiments.fitting import fit_until_failure
from experiments.lab import Lab, Record
from experiments.report import Report, Table, panels

_REGULARISED = regularised_newton()
METHODS: dict[str, Any] = {
    "newton": dataclasses.replace(
        _REGULARISED, state=_REGULARISED.state | {"strength": 0.0}
    ),  # the paper keeps λ₀
    "regularised": _REGULARISED,
    "gradient": "gradient",
    "trboost": trboost(),
    "auto": "auto",
}
PUBLISHED = {  # rate → method → the training / test loss after 1,000 rounds
    1: {
        "newton": "386.8 / 3229.6",
        "regularised": "6.19e-05 / 0.1852",
        "gradient": "3.27e-05 / 0.2049",
    },
    0.1: {
        "newton": "0.0276 / 0.1694",
        "regularised": "0.0603 / 0.1592",
        "gradient": "0.0465 / 0.1540",
    },
    0.01: {
        "newton": "0.1317 / 0.1761",
        "regularised": "0.1576 / 0.1830",
        "gradient": "0.1515 / 0.1801",
    },
}


class Size(NamedTuple):
    methods: tuple[str, ...] = tuple(METHODS)
    rates: tuple[float, ...] = tuple(PUBLISHED)
    rounds: int = 1000


DEFAULT = FULL = Size()


def charbonnier(y: Array, f: Array) -> Array:
    return jnp.sqrt(1 + (y - f) ** 2) - 1


def wine(library: Library, method: str, rate: float, rounds: int) -> Record:
    X, X_test, y, y_test = train_test_split(
        *library.load("wine_red"), test_size=0.2, random_state=42
    )
    options = {
        "method": METHODS[method],
        "learning_rate": rate,
        "n_estimators": rounds,
        "init": y.mean(),
    }
    trees = {"max_depth": 4, "min_samples_leaf": 1, "reg_lambda": None if method == "auto" else 0}
    history = fit_until_failure(
        charbonnier, Data(X, y), eval_set=(X_test, y_test), **options, **trees
    ).history
    curve = history["train_loss"]
    return {
        "train": curve[-1],
        "test": history["valid_loss"][-1],
        "n_estimators": len(curve),
        "curve": curve,
    }


def run(lab: Lab, size: Size) -> Report:
    labels: dict[str, Any] = {
        "xlabel": "round",
        "ylabel": "training loss",
        "xscale": "log",
        "yscale": "log",
    }
    rows, (figure, row) = [], panels([f"rate {rate}" for rate in size.rates], **labels)
    for rate, axes in zip(size.rates, row, strict=True):
        for method in size.methods:
            found = lab.measure(wine, lab.library, method=method, rate=rate, rounds=size.rounds)
            ours, published = (
                f"{found['train']:.4g} / {found['test']:.4g}",
                PUBLISHED.get(rate, {}).get(method, ""),
            )
            rows.append([rate, method, found["n_estimators"], ours, published])
            axes.plot(np.arange(len(found["curve"])) + 1, found["curve"], label=method)
    row[-1].legend(frameon=False)
    header = ["rate", "method", "rounds completed", "ours, red wines", "published, all wines"]
    return Report([Table("Training / test loss after the last round", header, rows)], figure)
