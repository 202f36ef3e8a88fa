"""Default test loss beside LightGBM's, on tables passed as pandas reads them.

    python -m benchmarks.tables --data DIR

DIR holds adult, ames and credit, each as NAME.csv.gz.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import train_test_split

import jaxboost as jb

TARGETS = {"adult": "income", "ames": "price", "credit": "Status"}
LOGISTIC = jb.Loss(lambda y, f: jnp.logaddexp(0, f) - y * f, link="sigmoid")
SQUARED = jb.Loss(lambda y, f: 0.5 * (y - f) ** 2)


def held_out_losses(X: pd.DataFrame, y: np.ndarray, seed: int) -> list[float]:
    """jaxboost's, LightGBM's with its 31 leaves, and LightGBM's with as many as depth 6 allows."""
    binary = len(np.unique(y)) == 2
    score: Callable[..., float] = log_loss if binary else mean_squared_error
    train, test = train_test_split(np.arange(len(y)), test_size=0.25, random_state=seed)
    predictions = [
        jb.fit(LOGISTIC if binary else SQUARED, X.iloc[train], y[train]).predict(X.iloc[test])
    ]
    coded = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    for leaves in (31, 64):
        params = {
            "objective": "binary" if binary else "l2",
            "max_depth": 6,
            "num_leaves": leaves,
            "verbose": -1,
        }
        booster = lightgbm.train(params, lightgbm.Dataset(coded.iloc[train], y[train]), 100)
        predictions.append(booster.predict(coded.iloc[test]))
    return [score(y[test], prediction) for prediction in predictions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    print(
        "| data | jaxboost | LightGBM, 31 leaves | LightGBM, 64 leaves | ratio to the better |\n"
        + "|---" * 5
        + "|"
    )
    for name, target in TARGETS.items():
        frame = pd.read_csv(
            arguments.data / f"{name}.csv.gz", keep_default_na=False, na_values=[""]
        )
        X, y = frame.drop(columns=[target, "split"], errors="ignore"), frame[target]
        y = y.to_numpy(float) if y.nunique() > 2 else y.factorize(sort=True)[0]
        ours, *theirs = np.mean(
            [held_out_losses(X, y, seed) for seed in range(arguments.splits)], axis=0
        )
        print(
            f"| {name} | {ours:.4g} | {theirs[0]:.4g} | {theirs[1]:.4g} "
            f"| {ours / min(theirs):.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
