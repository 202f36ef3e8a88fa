"""Untuned boosters on twelve real tables, passed as they are read.

    python -m benchmarks.league --data DIR [--entrants NAME,NAME] [CASE ...]

An error is the test RMSE or log loss over that of CatBoost's defaults. A time is processor seconds
for each fit and its predictions, compiling included. docs/choosing.md lists the tables' sources.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.metrics import log_loss, root_mean_squared_error

import jaxboost as jb
from benchmarks import folder

MAX_ROWS = 12_000
MEAN_GOAL, WORST_GOAL = 0.99, 1.05


class Table(NamedTuple):
    has_classes: bool
    target: str = "target"


class Result(NamedTuple):
    error: float
    seconds: float


TABLES = {
    "hotel_rates": Table(False),
    "insteval": Table(False),
    "cpu_act": Table(False),
    "ames": Table(False, "price"),
    "california": Table(False, "medianHouseValue"),
    "kin8nm": Table(False, "distance"),
    "grants": Table(True),
    "vote2016": Table(True),
    "credit": Table(True, "Status"),
    "hpc_jobs": Table(True),
    "satimage": Table(True, "land_class"),
    "bird_strikes": Table(True),
}

# An entrant gives an unfitted estimator, and X in the form that it takes.
Entrant = Callable[[pd.DataFrame, bool], tuple[BaseEstimator, pd.DataFrame]]


def jaxboost(
    X: pd.DataFrame, has_classes: bool, autofit: bool
) -> tuple[BaseEstimator, pd.DataFrame]:
    kind = jb.JaxBoostClassifier if has_classes else jb.JaxBoostRegressor
    return kind(autofit=autofit, verbose=False), X


def catboost(X: pd.DataFrame, has_classes: bool) -> tuple[BaseEstimator, pd.DataFrame]:
    from catboost import CatBoostClassifier, CatBoostRegressor

    codes = {name: column.cat.codes for name, column in X.select_dtypes("category").items()}
    kind = CatBoostClassifier if has_classes else CatBoostRegressor
    return kind(cat_features=list(codes), verbose=0, allow_writing_files=False), X.assign(**codes)


def lightgbm(X: pd.DataFrame, has_classes: bool) -> tuple[BaseEstimator, pd.DataFrame]:
    from lightgbm import LGBMClassifier, LGBMRegressor

    numbered = X.set_axis(range(X.shape[1]), axis=1)  # it refuses some characters in names
    return (LGBMClassifier if has_classes else LGBMRegressor)(verbose=-1), numbered


def xgboost(X: pd.DataFrame, has_classes: bool) -> tuple[BaseEstimator, pd.DataFrame]:
    from xgboost import XGBClassifier, XGBRegressor

    return (XGBClassifier if has_classes else XGBRegressor)(enable_categorical=True), X


ENTRANTS: dict[str, Entrant] = {
    "CatBoost": catboost,
    "autofit": functools.partial(jaxboost, autofit=True),
    "fit": functools.partial(jaxboost, autofit=False),
    "LightGBM": lightgbm,
    "XGBoost": xgboost,
}


def load(data: Path, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """At most MAX_ROWS rows in a random order, with text columns as categories."""
    frame = pd.read_csv(data / f"{name}.csv.gz", keep_default_na=False, na_values=[""])
    frame = frame.iloc[np.random.default_rng(0).permutation(len(frame))[:MAX_ROWS]]
    has_classes, target = TABLES[name]
    X, y = frame.drop(columns=[target, "split"], errors="ignore"), frame[target]
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    return X, np.unique(y, return_inverse=True)[1] if has_classes else y.to_numpy(float)


def measure(entrant: Entrant, X: pd.DataFrame, y: np.ndarray, has_classes: bool) -> Result:
    """The mean over one test quarter of a large table, or more of a small one."""
    quarters = 1 if len(y) > 6_000 else 2 if len(y) > 2_500 else 4
    errors, began = [], time.process_time()
    for quarter in range(quarters):
        is_test = np.arange(len(y)) % 4 == quarter
        model, table = entrant(X, has_classes)
        model.fit(table[~is_test], y[~is_test])
        if has_classes:
            shares = model.predict_proba(table[is_test])
            errors.append(log_loss(y[is_test], shares, labels=np.unique(y)))
        else:
            errors.append(root_mean_squared_error(y[is_test], model.predict(table[is_test])))
    return Result(float(np.mean(errors)), (time.process_time() - began) / quarters)


def print_row(label: str, cells: list[str]) -> None:
    print(f"| {' | '.join([label, *cells])} |", flush=True)


def main() -> int:
    parser = folder.parser(__doc__, TABLES)
    parser.add_argument(
        "--entrants", default="fit,LightGBM,XGBoost", help="to run besides CatBoost and autofit"
    )
    args = parser.parse_args()
    names = list(dict.fromkeys(["CatBoost", "autofit", *filter(None, args.entrants.split(","))]))
    if unknown := set(names) - ENTRANTS.keys():
        parser.error(f"there is no entrant {min(unknown)!r}; choose from {', '.join(ENTRANTS)}")
    print_row("table", names)
    print_row("---", ["---"] * len(names))
    ratios, seconds = [], []
    for table in args.names:
        X, y = load(args.data, table)
        results = [measure(ENTRANTS[name], X, y, TABLES[table].has_classes) for name in names]
        ratios.append([result.error / results[0].error for result in results])
        seconds.append([result.seconds for result in results])
        print_row(table, _cells(ratios[-1], seconds[-1]))
    means, totals = np.exp(np.log(ratios).mean(0)), np.sum(seconds, 0)
    print_row("geometric mean, total time", _cells(means, totals))
    worst = np.max(ratios, 0)[1]
    print(
        f"\nautofit: mean {means[1]:.3f} (needs {MEAN_GOAL}), worst {worst:.3f} (needs "
        f"{WORST_GOAL}), time {totals[1] / totals[0]:.2f} of CatBoost's (needs 1)."
    )
    return 0 if means[1] <= MEAN_GOAL and worst <= WORST_GOAL and totals[1] <= totals[0] else 1


def _cells(ratios: Iterable[float], seconds: Iterable[float]) -> list[str]:
    return [f"{ratio:.3f}, {own:.1f} s" for ratio, own in zip(ratios, seconds, strict=True)]


if __name__ == "__main__":
    sys.exit(main())
