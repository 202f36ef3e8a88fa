"""The everyday jobs of the broad benchmark: a table, a loss and some options."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxboost as jb

Table = tuple[Any, Any]
"""X and y."""

HAND_WRITTEN: dict[str, Callable[..., jax.Array]] = {
    "squared": lambda y, f: 0.5 * (y - f) ** 2,
    "absolute": lambda y, f: jnp.abs(y - f),
    "quantile": lambda y, f: jnp.maximum(0.9 * (y - f), -0.1 * (y - f)),
    "logistic": lambda y, f: jnp.logaddexp(0, f) - y * f,
    "poisson": lambda y, f: jnp.exp(f) - y * f,
    "softmax": lambda y, f: jax.nn.logsumexp(f) - f[y],
}
QUERY_ROWS = 120


@dataclasses.dataclass(frozen=True)
class Job:
    """100 rounds of depth 6 unless `options` say otherwise. Four fifths of the rows train."""

    objective: str  # a key of HAND_WRITTEN, or a name in `jb.losses`
    table: Callable[[list[Path]], Table]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    weighted: bool = False
    validated: bool = False  # on the test rows, with the AUC as a metric
    interface: str = "fit"  # or "estimator", or "compare"

    def loss(self, y: Any) -> jb.Loss:
        if self.objective == "softmax":
            return jb.Loss(HAND_WRITTEN["softmax"], n_outputs=int(y.max()) + 1)
        if self.objective in HAND_WRITTEN:
            return jb.Loss(HAND_WRITTEN[self.objective])
        return getattr(jb.losses, self.objective)()


def csv(name: str, target: str = "target", *dropped: str) -> Callable[[list[Path]], Table]:
    """A table as pandas reads it, shuffled. Text labels become 0…K−1."""

    def read(folders: list[Path]) -> Table:
        paths = [path for folder in folders if (path := folder / f"{name}.csv.gz").exists()]
        if not paths:
            raise SystemExit(f"{name}.csv.gz is missing. docs/accuracy.md says where to get it.")
        frame = pd.read_csv(paths[0], keep_default_na=False, na_values=[""])
        frame = frame.sample(frac=1, random_state=0).reset_index(drop=True)
        y = frame.pop(target).to_numpy()
        y = y if y.dtype.kind in "if" else np.unique(y, return_inverse=True)[1]
        return frame.drop(columns=[*dropped, "split"], errors="ignore"), y

    return read


def simulated(kind: str, rows: int, features: int, density: float = 1) -> Callable[..., Table]:
    def make(folders: list[Path]) -> Table:
        rng, n = np.random.default_rng(0), rows * 5 // 4
        X = rng.standard_normal((n, features), np.float32)
        if density < 1:
            X *= rng.random(X.shape, np.float32) < density
        signal = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3:12] @ rng.normal(0, 0.4, 9)
        noisy = signal / signal.std() + rng.normal(0, 0.7, n)
        if kind == "survival":
            time, censored_at = rng.exponential(np.exp(-signal / 2)), rng.exponential(2, n)
            return X, {"time": np.minimum(time, censored_at), "event": time <= censored_at}
        if kind == "real":
            return X, noisy
        return X, np.digitize(noisy, [0] if kind == "binary" else [0, 0.8, 1.5, 2.2])

    return make


adult = csv("adult", "income")
california = csv("california", "medianHouseValue")
diamonds = csv("diamonds", "price")
protein = csv("protein", "RMSD")
bikes = csv("bike_hour", "cnt", "casual", "registered", "dteday")
power = csv("power", "PE")

JOBS = {
    "adult": Job("logistic", adult),
    "ames": Job("squared", csv("ames", "price")),
    "wine": Job("squared", csv("wine_red", "quality")),
    "kin8nm-huber": Job("huber", csv("kin8nm", "distance")),
    "protein-absolute": Job("absolute", protein),
    "diamonds-quantile": Job("quantile", diamonds),
    "diamonds-gamma": Job("gamma", diamonds),
    "bikes-poisson": Job("poisson", bikes),
    "datacar-tweedie": Job("tweedie", csv("datacar", "claimcst0", "clm", "numclaims")),
    "letter": Job("softmax", csv("letter", "letter"), {"n_estimators": 50}),
    "satimage": Job("softmax", csv("satimage", "land_class")),
    "insteval": Job("squared", csv("insteval"), {"categorical_features": ["s", "d"]}),
    "grants": Job("logistic", csv("grants")),
    "cox": Job("cox", simulated("survival", 50_000, 20)),
    "lambdarank": Job("lambdarank", simulated("relevance", 24_000, 50)),
    "mostly-zero": Job("logistic", simulated("binary", 30_000, 1000, 0.05), {"n_estimators": 50}),
    "500x5000": Job("squared", simulated("real", 500, 5000), {"n_estimators": 30}),
    "1M": Job("logistic", simulated("binary", 1_000_000, 28), {"n_estimators": 50}),
    "sampled": Job(
        "logistic", simulated("binary", 200_000, 50), {"subsample": 0.5, "colsample_bytree": 0.3}
    ),
    "protein-depth-12": Job("squared", protein, {"max_depth": 12}),
    "protein-63-leaves": Job("squared", protein, {"max_depth": None, "max_leaves": 63}),
    "california-gradient": Job("squared", california, {"method": "gradient"}),
    "spam-newton": Job("logistic", csv("spam", "spam"), {"method": "newton"}),
    "vote-hybrid": Job("logistic", csv("vote2016"), {"method": "hybrid"}),
    "power-treeboost": Job("absolute", power, {"method": "treeboost"}),
    "hotel-weighted": Job("squared", csv("hotel_rates"), weighted=True),
    "adult-validated": Job("logistic", adult, validated=True),
    "power-monotone": Job("squared", power, {"monotone_constraints": {0: -1, 1: -1}}),
    "credit-estimator": Job("logistic", csv("credit", "Status"), interface="estimator"),
    "cpu-compare": Job("squared", csv("cpu_act"), interface="compare"),
}
