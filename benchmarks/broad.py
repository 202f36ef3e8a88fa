"""Times everyday jobs beside the peers' built-in losses. Run nothing else meanwhile.

python -m benchmarks.broad --data DIR [--data DIR] [JOB ...]
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn.metrics import ndcg_score, roc_auc_score

import jaxboost as jb
from benchmarks.jobs import JOBS, QUERY_ROWS, Job

Predict = Callable[[Any], np.ndarray]
"""Raw scores."""

COMPARE_REPEATS = 3
OUT_OF_THE_RACE = 1.5  # a peer this much slower than the fastest is timed once only

# The peers' names for each loss: XGBoost's, LightGBM's and bonsai's.
OBJECTIVES = {
    "squared": ("reg:squarederror", "l2", "mse"),
    "absolute": ("reg:absoluteerror", "l1", "mae"),
    "quantile": ("reg:quantileerror", "quantile", "quantile"),
    "huber": ("reg:pseudohubererror", "huber", "huber"),
    "logistic": ("binary:logistic", "binary", "logloss"),
    "softmax": ("multi:softprob", "multiclass", "softmax"),
    "poisson": ("count:poisson", "poisson", "poisson"),
    "gamma": ("reg:gamma", "gamma", None),
    "tweedie": ("reg:tweedie", "tweedie", None),
    "cox": ("survival:cox", None, None),
    "lambdarank": ("rank:ndcg", "lambdarank", None),
}


@dataclasses.dataclass(frozen=True)
class Task:
    job: Job
    X: Any
    y: Any
    test: tuple[Any, Any]
    weight: np.ndarray | None
    options: dict[str, Any]

    @classmethod
    def of(cls, job: Job, folders: list[Path]) -> "Task":
        X, y = job.table(folders)
        n = len(X) * 4 // 5
        train, test = (
            jax.tree.map(lambda x, s=s: x[s], (X, y)) for s in (slice(n), slice(n, None))
        )
        weight = np.random.default_rng(0).uniform(0.5, 2, n) if job.weighted else None
        return cls(job, *train, test, weight, {"n_estimators": 100, "max_depth": 6, **job.options})

    def with_categories(self, X: Any) -> Any:
        """The peers need text columns as pandas categories, with the training rows' levels."""
        if not isinstance(X, pd.DataFrame):
            return X
        names = [*X.select_dtypes(exclude="number"), *self.options.get("categorical_features", [])]
        if X is self.X:
            return X.astype(dict.fromkeys(names, "category"))
        known = {name: self.X[name].astype("category").dtype for name in names}
        return X.assign(
            **{k: X[k].where(X[k].isin(t.categories)) for k, t in known.items()}
        ).astype(known)

    @property
    def monotone(self) -> list[int]:
        return [
            self.options.get("monotone_constraints", {}).get(j, 0) for j in range(self.X.shape[1])
        ]

    def test_loss(self, predict: Predict) -> float:
        """The mean loss; for ranking, where the peers minimise other losses, 1 − NDCG@10."""
        (X, y), loss = self.test, self.job.loss(self.y)
        scores = np.asarray(predict(X), float)
        if loss.over == "group":
            return 1 - ndcg_score(y.reshape(-1, QUERY_ROWS), scores.reshape(-1, QUERY_ROWS), k=10)
        with jax.enable_x64(True):
            fn = functools.partial(loss.fn, **(loss.args or {}))
            return float((fn if loss.over == "batch" else jax.vmap(fn))(y, scores).sum()) / len(X)


def jaxboost(task: Task) -> Predict | None:
    job, options = task.job, task.options | {"verbose": False}
    loss = job.loss(task.y)
    if job.interface == "compare":
        jb.compare(loss, task.X, task.y, methods=["newton"], repeats=COMPARE_REPEATS, **options)
        return None
    if job.interface == "estimator":
        return jb.JaxBoostClassifier(loss, **options).fit(task.X, task.y).decision_function
    if job.validated:
        options |= {"eval_set": task.test, "metric": roc_auc_score}
    if loss.over == "group":
        options["group"] = np.arange(len(task.X)) // QUERY_ROWS
    model = jb.fit(loss, task.X, task.y, sample_weight=task.weight, **options)
    return functools.partial(model.predict, raw=True)


def xgboost(task: Task) -> Predict | None:
    import xgboost as xgb

    options, objective, y = task.options, task.job.objective, task.y
    params = {"objective": OBJECTIVES[objective][0], "eta": 0.1, "max_bin": 255, "verbosity": 0}
    params |= {name: options[name] for name in ("subsample", "colsample_bytree") if name in options}
    params |= {"max_depth": options["max_depth"] or 0, "quantile_alpha": 0.9}
    if "max_leaves" in options:
        params |= {"grow_policy": "lossguide", "max_leaves": options["max_leaves"]}
    if any(task.monotone):
        params["monotone_constraints"] = tuple(task.monotone)
    if objective == "softmax":
        params["num_class"] = int(y.max()) + 1
    if objective == "logistic":
        params["eval_metric"] = "auc"
    if objective == "cox":
        y = np.where(y["event"], y["time"], -y["time"])
    matrix = functools.partial(xgb.QuantileDMatrix, max_bin=255, enable_categorical=True)
    qid = np.arange(len(y)) // QUERY_ROWS if objective == "lambdarank" else None
    train = matrix(task.with_categories(task.X), y, weight=task.weight, qid=qid)
    evals = []
    if task.job.validated:
        evals = [(matrix(task.with_categories(task.test[0]), task.test[1], ref=train), "valid")]
    booster = xgb.train(params, train, options["n_estimators"], evals=evals, verbose_eval=False)
    return lambda X: booster.inplace_predict(task.with_categories(X), predict_type="margin")


def lightgbm(task: Task, quantized: bool = False) -> Predict | None:
    import lightgbm as lgb

    options, objective = task.options, task.job.objective
    params = {"objective": OBJECTIVES[objective][1], "verbose": -1, "use_quantized_grad": quantized}
    params |= {"max_depth": options["max_depth"] or -1, "alpha": 1 if objective == "huber" else 0.9}
    params["num_leaves"] = options.get("max_leaves") or 2 ** options["max_depth"]
    params["feature_fraction"] = options.get("colsample_bytree", 1)
    if "subsample" in options:
        params |= {"bagging_fraction": options["subsample"], "bagging_freq": 1}
    if any(task.monotone):
        params["monotone_constraints"] = task.monotone
    if objective == "softmax":
        params["num_class"] = int(task.y.max()) + 1
    if objective == "logistic":
        params["metric"] = "auc"
    sizes = [QUERY_ROWS] * (len(task.X) // QUERY_ROWS) if objective == "lambdarank" else None
    train = lgb.Dataset(task.with_categories(task.X), task.y, weight=task.weight, group=sizes)
    valid = []
    if task.job.validated:
        valid = [train.create_valid(task.with_categories(task.test[0]), task.test[1])]
    booster = lgb.train(params, train, options["n_estimators"], valid_sets=valid)
    return lambda X: booster.predict(task.with_categories(X), raw_score=True)


def bonsai(task: Task) -> Predict | None:
    import bonsai

    options, objective = task.options, task.job.objective
    settings: dict[str, Any] = {"n_iters": options["n_estimators"], "learning_rate": 0.1}
    settings |= {
        "max_depth": options["max_depth"] or 64,
        "max_leaves": options.get("max_leaves", 0),
    }
    settings |= {"grower": "leafwise" if "max_leaves" in options else "depthwise", "max_bin": 255}
    settings["params"] = {"tree.feature_fraction": options.get("colsample_bytree", 1.0)}
    if "subsample" in options:
        settings |= {"sampler": "bernoulli", "subsample": options["subsample"]}
    if any(task.monotone):
        settings["params"]["tree.monotone_constraints"] = task.monotone
    if objective in ("logistic", "softmax"):
        classifier = bonsai.BonsaiClassifier(**settings).fit(task.X, task.y, task.weight)

        def raw_scores(X: Any) -> np.ndarray:
            logs = np.log(np.clip(classifier.predict_proba(X), 1e-15, None))
            return logs if objective == "softmax" else logs[:, 1] - logs[:, 0]

        return raw_scores
    settings |= {"objective": OBJECTIVES[objective][2]}
    settings |= {"quantile_alpha": 0.9} if objective == "quantile" else {}
    regressor = bonsai.BonsaiRegressor(**settings).fit(task.X, task.y, task.weight)
    return (lambda X: np.log(regressor.predict(X))) if objective == "poisson" else regressor.predict


def as_compared(peer: Callable[[Task], Predict | None], task: Task) -> None:
    """What a peer's user does in place of `compare`: fit and predict on each of its splits."""
    for repeat in range(COMPARE_REPEATS):
        order = np.random.default_rng(repeat).permutation(len(task.y))
        train, held_out = np.split(order, [len(order) * 3 // 5])
        predict = peer(dataclasses.replace(task, X=task.X.iloc[train], y=task.y[train]))
        predict(task.X.iloc[held_out])


def peers_for(task: Task) -> dict[str, Callable[[], Predict | None]]:
    """Those that can run the job. bonsai takes no categories, and validates only on its loss."""
    _, lightgbm_name, bonsai_name = OBJECTIVES[task.job.objective]
    peers: dict[str, Callable[[Task], Predict | None]] = {"XGBoost": xgboost}
    if lightgbm_name:
        peers |= {"LightGBM": lightgbm, "quantized": functools.partial(lightgbm, quantized=True)}
    coded = task.with_categories(task.X)
    has_categories = isinstance(coded, pd.DataFrame) and coded.select_dtypes("category").size
    if (
        bonsai_name
        and importlib.util.find_spec("bonsai")
        and not (has_categories or task.job.validated)
    ):
        peers["bonsai"] = bonsai
    if task.job.interface == "compare":
        return {name: functools.partial(as_compared, peer, task) for name, peer in peers.items()}
    return {name: functools.partial(peer, task) for name, peer in peers.items()}


def race(task: Task, repeats: int) -> tuple[dict[str, float], dict[str, float]]:
    """Each contestant's median seconds, and its test loss."""
    from lightgbm.basic import LightGBMError

    jaxboost(dataclasses.replace(task, options=task.options | {"n_estimators": 2}))  # compiles
    fits = {"jaxboost": functools.partial(jaxboost, task), **peers_for(task)}
    seconds: dict[str, list[float]] = {}
    losses = {}
    for _ in range(repeats):
        for name, fit in fits.items():
            time.sleep(0.02)  # until the last contestant's threads have stopped spinning
            began = time.perf_counter()
            try:
                predict = fit()
            except LightGBMError:  # as its quantized mode does on some tables
                continue
            seconds.setdefault(name, []).append(time.perf_counter() - began)
            if name not in losses:
                losses[name] = np.nan if predict is None else task.test_loss(predict)
        peers = {name: times[0] for name, times in seconds.items() if name != "jaxboost"}
        close = [name for name in peers if peers[name] < OUT_OF_THE_RACE * min(peers.values())]
        fits = {name: fits[name] for name in ["jaxboost", *close]}
    return {name: float(np.median(times)) for name, times in seconds.items()}, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, action="append", default=[], metavar="DIR")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    arguments = parser.parse_args()
    versions = {
        name: importlib.import_module(name).__version__ for name in ("jax", "xgboost", "lightgbm")
    }
    print(versions)
    names = ["jaxboost", "XGBoost", "LightGBM", "quantized", "bonsai"]
    print("| job |", " | ".join(names), "| speed | test loss |\n" + "|---" * 8 + "|")
    ratios = {}
    for job in arguments.jobs:
        seconds, losses = race(Task.of(JOBS[job], arguments.data), arguments.repeats)
        fastest = min(seconds.keys() - {"jaxboost"}, key=seconds.__getitem__)
        ratios[job] = seconds[fastest] / seconds["jaxboost"]
        times = " | ".join(f"{seconds[name]:.3f}" if name in seconds else "" for name in names)
        best = min(losses[name] for name in losses if name != "jaxboost")
        excess = (losses["jaxboost"] - best) / abs(best)
        print(
            f"| {job} | {times} | {ratios[job]:.2f}× | {excess:+.1%} |".replace("+nan%", ""),
            flush=True,
        )
    worst = min(ratios, key=ratios.__getitem__)
    mean = np.exp(np.mean(np.log(list(ratios.values()))))
    print(f"Geometric mean {mean:.2f}×; the worst is {worst}, at {ratios[worst]:.2f}×.")


if __name__ == "__main__":
    main()
