"""The diagonal against the full Hessian on softmax: rounds and seconds to the same test loss.

    python -m benchmarks.hessian --data DIR [--rows N] [--seconds S] [CASE ...]

Each variant first trains until its test loss stops falling or its time is up. The target is the
highest of their best losses, which all of them reach. Each is then timed to that round, already
compiled and with no test set.
"""

import time
from typing import Any

import numpy as np
import pandas as pd

import jaxboost as jb
from benchmarks import folder

TARGETS = {"satimage": "land_class", "letter": "letter"}
VARIANTS: dict[str, dict[str, Any]] = {
    "diagonal, a tree per class": {},
    "diagonal, vector leaves": {"multi_strategy": "multi_output_tree"},
    "full, vector leaves": {"hessian": "full"},
}
MOST_ROUNDS, PATIENCE = 1000, 20


def load(
    table: pd.DataFrame, target: str, rows: int | None
) -> tuple[jb.Loss, jb.Dataset, jb.Dataset]:
    """The loss, and the published training and test rows."""
    X, (classes, y) = folder.features(table, target), np.unique(table[target], return_inverse=True)
    train, test = np.flatnonzero(table.split == "train"), np.flatnonzero(table.split != "train")
    train = np.random.default_rng(0).permutation(train)[:rows]
    return (
        jb.losses.softmax(len(classes)),
        jb.Dataset(X[train], y[train]),
        jb.Dataset(X[test], y[test]),
    )


def held_out_losses(
    loss: jb.Loss, train: jb.Dataset, test: jb.Dataset, seconds: float, **options: Any
) -> np.ndarray:
    """After each round. The clock starts after the first, so that compiling is free."""
    times = []

    def out_of_time(_: Any) -> bool:
        times.append(time.perf_counter())
        return times[-1] - times[0] > seconds

    stops = {
        "n_estimators": MOST_ROUNDS,
        "early_stopping_rounds": PATIENCE,
        "callbacks": [out_of_time],
    }
    return jb.fit(loss, train, eval_set=test, verbose=False, **stops, **options).history[
        "valid_loss"
    ]


def seconds_for(rounds: int, loss: jb.Loss, train: jb.Dataset, **options: Any) -> float:
    jb.fit(loss, train, n_estimators=1, **options)
    began = time.perf_counter()
    jb.fit(loss, train, n_estimators=rounds, verbose=False, **options)
    return time.perf_counter() - began


def main() -> None:
    parser = folder.parser(__doc__, TARGETS)
    parser.add_argument("--rows", type=int, help="train on this many rows, for a quick check")
    parser.add_argument(
        "--seconds",
        type=float,
        default=15,
        help="the time that a variant has to reach its best loss",
    )
    args = parser.parse_args()
    print(
        "| data | Hessian | target | rounds | seconds | best test loss (of rounds run) |\n"
        + "|---" * 6
        + "|"
    )
    for case in args.names:
        loss, train, test = load(folder.read(args.data, case), TARGETS[case], args.rows)
        curves = {
            name: held_out_losses(loss, train, test, args.seconds, **options)
            for name, options in VARIANTS.items()
        }
        target = max(curve.min() for curve in curves.values())
        for name, curve in curves.items():
            rounds = int(np.argmax(curve <= target)) + 1
            seconds, best = (
                seconds_for(rounds, loss, train, **VARIANTS[name]),
                f"{curve.min():.3f} ({len(curve)})",
            )
            print(
                f"| {case} | {name} | {target:.3f} | {rounds} | {seconds:.2f} | {best} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
