"""What row sampling saves, and where symmetric trees and linear leaves win.

    python -m benchmarks.variants --data DIR sampling kin8nm ames

"sampling" is a simulated table of 1,000,000 × 28 and needs no file. DIR holds the others.
"""

import time
from collections.abc import Callable

import catboost
import lightgbm
import numpy as np

import jaxboost as jb
from benchmarks import folder

TARGETS = {"kin8nm": "distance", "ames": "price", "tecator": "fat"}
OTHER_TARGETS = {"tecator": ("water", "protein")}
RATE, ROUNDS, PATIENCE, SPLITS = 0.1, 1000, 30, 3

Part = tuple[np.ndarray, np.ndarray]
Predict = Callable[[np.ndarray], np.ndarray]


def simulated(n: int, seed: int) -> Part:
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, 28), np.float32)
    score = X[:, :7].sum(1) / 2 + X[:, 7] * X[:, 8] + 2 * np.sin(2 * X[:, 9]) + abs(X[:, 10]) - 1
    return X, (score + rng.logistic(size=n) > 0).astype(np.float32)


def sampling(rounds: int = 100) -> None:
    """The time of a warm fit, without binning, that reaches the unsampled fit's test loss."""
    data, (X, y), loss = jb.Dataset(*simulated(10**6, 0)), simulated(10**5, 1), jb.losses.logistic()
    target = None
    for method in (jb.methods.auto, jb.methods.goss(), jb.methods.mvs(rate=0.1)):
        jb.fit(loss, data, method=method, n_estimators=1)
        began = time.perf_counter()
        model = jb.fit(loss, data, method=method, n_estimators=rounds)
        seconds = time.perf_counter() - began
        stages = model.staged_predict(X, raw=True)
        losses = np.array([np.mean(np.logaddexp(0, f) - y * f, dtype=float) for f in stages])
        target = target or losses[-1]
        reached = np.flatnonzero(losses <= target)
        when = f"in round {reached[0] + 1}" if len(reached) else "in no round"
        print(f"{method.name}: {seconds:.2f} s, test loss {losses[-1]:.4f}, at the target {when}")


def ours(**options: object) -> Callable[[Part, Part], Predict]:
    common = {"n_estimators": ROUNDS, "learning_rate": RATE, "early_stopping_rounds": PATIENCE}
    loss = jb.losses.squared()
    return lambda train, valid: jb.fit(loss, *train, eval_set=valid, **common, **options).predict


def with_catboost(train: Part, valid: Part) -> Predict:
    model = catboost.CatBoostRegressor(ROUNDS, RATE, verbose=False, allow_writing_files=False)
    return model.fit(*train, eval_set=valid, early_stopping_rounds=PATIENCE).predict


def with_lightgbm(train: Part, valid: Part) -> Predict:
    params = {"linear_tree": True, "learning_rate": RATE, "verbose": -1}
    params |= {"max_depth": 6, "num_leaves": 64, "early_stopping_round": PATIENCE}
    valid_sets = [lightgbm.Dataset(*valid)]
    return lightgbm.train(params, lightgbm.Dataset(*train), ROUNDS, valid_sets).predict


FITS = {
    "default": ours(),
    "symmetric": ours(grow_policy="symmetric"),
    "CatBoost": with_catboost,
    "linear_tree": ours(base_learner="linear_tree"),
    "linear_tree with LightGBM's limits": ours(
        base_learner="linear_tree", min_samples_leaf=20, reg_lambda=0
    ),
    "LightGBM linear_tree": with_lightgbm,
}


def accuracy(X: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Test RMSE, as a mean over random splits into 60% to train, 20% to stop and 20% to test."""
    errors = dict.fromkeys(FITS, 0.0)
    for seed in range(SPLITS):
        order = np.random.default_rng(seed).permutation(len(y))
        parts = np.split(order, [6 * len(y) // 10, 8 * len(y) // 10])
        train, valid, test = ((X[rows], y[rows]) for rows in parts)
        for name, fit in FITS.items():
            errors[name] += np.sqrt(np.mean((fit(train, valid)(test[0]) - test[1]) ** 2)) / SPLITS
    return errors


def main() -> None:
    arguments = folder.parser(__doc__, ["sampling", *TARGETS]).parse_args()
    for name in arguments.names:
        if name == "sampling":
            sampling()
            continue
        table = folder.read(arguments.data, name)
        X = folder.features(table, TARGETS[name], *OTHER_TARGETS.get(name, ()))
        errors = accuracy(X, table[TARGETS[name]].to_numpy(float))
        print(name, ", ".join(f"{fit} {error:.4g}" for fit, error in errors.items()))


if __name__ == "__main__":
    main()
