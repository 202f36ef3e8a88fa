"""The data, losses and protocol of Sigrist, Gradient and Newton Boosting (arXiv 1808.03064)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr
from numpy.random import RandomState
from scipy.special import expit
from sklearn.datasets import make_classification, make_friedman3

import jaxboost as jb
from experiments.datasets import Data, Library
from experiments.fitting import EXACT, consecutive, error_rate, tune_and_test
from experiments.lab import Record

METHODS = ("gradient", "hybrid", "newton")
RATES, LEAF_LIMITS = (1, 0.1, 0.01, 0.001), (1, 5, 25, 100)


def gamma(y: Array, f: Array) -> Array:
    return 10 * (f + y * jnp.exp(-f))


def tobit(y: dict[str, Array], f: Array) -> Array:
    """`side` is −1 at the lower limit, +1 at the upper, and 0 between them."""
    return jnp.where(
        y["side"] == 0, (y["value"] - f) ** 2 / 2, -log_ndtr(y["side"] * (f - y["value"]))
    )


def mean_scale(y: Array, f: Array) -> Array:
    return f[1] + (y - f[0]) ** 2 * jnp.exp(-2 * f[1]) / 2


LIKELIHOODS = {
    "poisson": jb.losses.poisson(),
    "gamma": jb.Loss(gamma),
    "tobit": jb.Loss(tobit),
    "meanscale": jb.Loss(mean_scale, n_outputs=2),
}


def _friedman3(n: int, rng: RandomState) -> Data:
    X, signal = make_friedman3(n, random_state=rng)
    return Data(X, 5 * signal + 0.2)


def _ridgeway(n: int, rng: RandomState) -> Data:
    X = rng.rand(n, 2)
    x, u = X[:, 0], X[:, 1] + 0.1
    return Data(X, np.exp(2 * np.sin(3 * x + 5 * x**2) - 2 * np.sin(3 * u + 5 * u**2)))


SIGNALS = {"friedman3": _friedman3, "ridgeway": _ridgeway}
REGRESSIONS = tuple(f"{family}_{signal}" for family in LIKELIHOODS for signal in SIGNALS)
SIMULATED_CLASSES = ("bin_clasif", "multi_clasif", "bin_fht", "multi_fht")


class Task(NamedTuple):
    loss: jb.Loss
    X: np.ndarray
    y: Any
    split: list[np.ndarray]


def task(library: Library, name: str, repeat: int, rows: int) -> Task:
    """The paper's rows for this repeat: `rows` in each part, or at most a third of the data."""
    rng = RandomState(200 + 10 * repeat)
    if name in REGRESSIONS:
        family, signal = name.split("_")
        X, y = _regression(family, signal, 3 * rows, rng)
        return Task(LIKELIHOODS[family], X, y, np.split(rng.permutation(3 * rows), 3))
    X, y = _classes(name, 3 * rows, rng) if name in SIMULATED_CLASSES else library.load(name)
    order, n, classes = rng.permutation(len(y)), min(len(y), 3 * rows), int(y.max()) + 1
    while np.bincount(y[order[: n // 3]], minlength=classes).min() < 2:
        rng.shuffle(order)
    split = [order[part] for part in consecutive(n // 3, n // 3, n - 2 * (n // 3))]
    return Task(jb.losses.logistic() if classes == 2 else jb.losses.softmax(classes), X, y, split)


def _classes(name: str, n: int, rng: RandomState) -> Data:
    if name.endswith("clasif"):
        classes = 2 if name == "bin_clasif" else 5
        return Data(
            *make_classification(
                n, 10, n_informative=10, n_redundant=0, n_classes=classes, random_state=rng
            )
        )
    X = rng.normal(size=(n, 10))
    if name == "multi_fht":
        return Data(X, np.digitize((X**2).sum(axis=1), [6.2, 8.3, 10.5, 13.4]))
    return Data(
        X,
        rng.binomial(1, expit(10 * X[:, :6].sum(axis=1) * (1 + X[:, :6] @ [-1, 1, -1, 1, -1, 1]))),
    )


def _regression(family: str, signal: str, n: int, rng: RandomState) -> tuple[np.ndarray, Any]:
    X, f = SIGNALS[signal](n, rng)
    if family == "poisson":
        return X, rng.poisson(f)
    if family == "gamma":
        return X, rng.gamma(10, f / 10)
    if family == "meanscale":
        more, sd = SIGNALS[signal](n, rng)
        return np.hstack([X, more]), rng.normal(f, sd)
    y, population = rng.normal(f), RandomState(1)
    low, high = np.percentile(
        population.normal(SIGNALS[signal](300_000, population).y), [33.33, 66.66]
    )
    return X, {"value": y.clip(low, high), "side": 1.0 * (y >= high) - (y <= low)}


def protocol(
    library: Library,
    dataset: str,
    method: str,
    repeat: int,
    rows: int,
    rounds: int,
    rates: Sequence[float],
    leaf_limits: Sequence[int],
) -> Record:
    """Tunes the rate, leaf limit and rounds. Scores by error rate, or by a regression's loss."""
    loss, X, y, split = task(library, dataset, repeat, rows)
    if dataset.startswith("meanscale") and method != "newton":
        leaf_limits = [limit for limit in leaf_limits if limit >= 25]
    grid = {
        "learning_rate": rates,
        "min_equivalent_samples" if method == "newton" else "min_samples_leaf": leaf_limits,
    }
    options: Record = {"max_depth": 5, "max_bins": EXACT, "reg_lambda": 0, "min_samples_leaf": 1}
    if loss.n_outputs > 1:
        options["multi_strategy"] = "sequential"
    if (
        loss.link == "softmax"
    ):  # the author's code starts from the class shares, not from their logarithms
        options["init"] = np.bincount(y[split[0]]) / len(split[0])
    metric = None if dataset in REGRESSIONS else error_rate
    return tune_and_test(
        loss, X, y, split, method=method, grid=grid, metric=metric, n_estimators=rounds, **options
    )
