"""Times prediction beside XGBoost, LightGBM and CatBoost. Run nothing else meanwhile.

python -m benchmarks.predict
"""

import dataclasses
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.boosters import Predict, catboost, jaxboost, lightgbm, xgboost
from benchmarks.workloads import WORKLOADS

LIBRARIES = {"jaxboost": jaxboost, "XGBoost": xgboost, "LightGBM": lightgbm, "CatBoost": catboost}
TRAIN_ROWS = 50_000
FIRST_PREDICTION = """
import sys, time
began = time.perf_counter()
import jaxboost as jb
jb.load(sys.argv[1]).predict([[0.0] * 28])
print(time.perf_counter() - began)
"""


def fit_all(workload: str, rounds: int) -> dict[str, Predict]:
    work = dataclasses.replace(WORKLOADS[workload], rounds=rounds)
    X, y = work.data()
    return {name: fit(work, X[:TRAIN_ROWS], y[:TRAIN_ROWS]) for name, fit in LIBRARIES.items()}


def race(predictors: dict[str, Predict], batches: Sequence[Sequence[object]]) -> dict[str, float]:
    """Each one's median seconds for a call. They take turns at each batch of inputs."""
    seconds: dict[str, list[float]] = {name: [] for name in predictors}
    for batch in batches:
        for name, predict in predictors.items():
            for X in batch:
                began = time.perf_counter()
                predict(X)
                seconds[name].append(time.perf_counter() - began)
    return {name: float(np.median(times)) for name, times in seconds.items()}


def first_prediction_seconds(predict: Predict) -> float:
    """To import jaxboost, load the model whose method this is, and predict, in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.jaxboost")
        predict.__self__.save(path)
        command = [sys.executable, "-c", FIRST_PREDICTION, path]
        return float(np.median([float(subprocess.check_output(command)) for _ in range(3)]))


def report(rounds: int, on_arrays: dict[str, Predict], on_frames: dict[str, Predict]) -> None:
    array, frame = (WORKLOADS[name].data()[0] for name in ("logistic", "flights"))
    print(f"\n| {rounds:,} trees of depth 6 | {' | '.join(LIBRARIES)} |\n{'|---' * 5}|")
    for label, predictors, X in [("an array", on_arrays, array), ("a frame", on_frames, frame)]:
        # Each call gets another row, or the processor would learn the path through the trees.
        rows = [X[i : i + 1] for i in range(TRAIN_ROWS, TRAIN_ROWS + 1000)]
        seconds = race(predictors, [rows[first::10] for first in range(10)])
        cells = " | ".join(f"{1e6 * each:.0f}" for each in seconds.values())
        print(f"| one row from {label}, µs | {cells} |")
    # XGBoost and LightGBM take several times as long as these two.
    fastest = {name: on_arrays[name] for name in ("jaxboost", "CatBoost")}
    ours, theirs = race(fastest, [[array[:1_000_000]]] * 5).values()
    print(f"| 1M rows, seconds | {ours:.3f} | | | {theirs:.3f} |")
    first = first_prediction_seconds(on_arrays["jaxboost"])
    print(f"| import, load and predict, seconds | {first:.2f} | | | |")


def main() -> None:
    for rounds in (100, 1000):
        report(rounds, fit_all("logistic", rounds), fit_all("flights", rounds))


if __name__ == "__main__":
    main()
