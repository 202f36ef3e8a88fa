"""Losses whose rows interact, beside the libraries that have them built in.

    python -m benchmarks.coupled --data DIR [CASE ...]

It fails if a C-index is over 0.02 under scikit-survival's, or an NDCG@10 is over 0.03 under
LightGBM's.
"""

import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
from jax import Array
from sklearn.metrics import ndcg_score
from sklearn.model_selection import train_test_split
from sksurv.ensemble import GradientBoostingSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

import jaxboost as jb
from benchmarks import folder

SURVIVAL = {
    "gbsg2": ("time", "cens", 5),
    "flchain": ("futime", "death", 1),
}  # time, event, number of random splits
MARGINS = {"gbsg2": 0.02, "flchain": 0.02, "rank_lightgbm": 0.03}


def breslow(y: dict[str, Array], f: Array) -> Array:
    """Cox's loss as a user would write it."""
    order = jnp.argsort(y["time"])
    at_risk = jnp.cumsum(jnp.exp(f[order])[::-1])[::-1]
    return jnp.sum(
        y["event"] * (jnp.log(at_risk[jnp.searchsorted(y["time"][order], y["time"])]) - f)
    )


def listnet(y: Array, f: Array, mask: Array) -> Array:
    """The cross-entropy between the softmax of the relevances and that of the scores."""
    target = jax.nn.softmax(jnp.where(mask, y, -jnp.inf))
    return jax.nn.logsumexp(jnp.where(mask, f, -jnp.inf)) - target @ f


def risks(
    X: np.ndarray, y: dict[str, np.ndarray], X_test: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """All with scikit-survival's defaults: 100 trees of depth 3, at rate 0.1."""
    peer = GradientBoostingSurvivalAnalysis(random_state=0).fit(X, Surv.from_arrays(**y))
    yield "scikit-survival", peer.predict(X_test)
    for name, loss in {
        "hand-written Cox": jb.Loss(breslow, over="batch"),
        "losses.cox": jb.losses.cox(),
    }.items():
        yield name, jb.fit(loss, X, y, max_depth=3, verbose=False).predict(X_test)


def survival(
    table: pd.DataFrame, time_column: str, event_column: str, splits: int
) -> dict[str, float]:
    """Each model's mean C-index on a held-out quarter, with the peer first."""
    X = folder.features(
        table.fillna(table.median()), time_column, event_column
    )  # the peer refuses missing values
    time, event = table[time_column].to_numpy(float), table[event_column].to_numpy(bool)
    scores: dict[str, list[float]] = {}
    for seed in range(splits):
        train, test = train_test_split(np.arange(len(X)), test_size=0.25, random_state=seed)
        for name, risk in risks(X[train], {"time": time[train], "event": event[train]}, X[test]):
            scores.setdefault(name, []).append(
                concordance_index_censored(event[test], time[test], risk)[0]
            )
    return {name: float(np.mean(values)) for name, values in scores.items()}


def ranking(table: pd.DataFrame) -> dict[str, float]:
    """Each model's NDCG@10 on the published test queries, under its defaults; the peer's first."""
    X, y, query = (
        folder.features(table, "relevance", "query_id"),
        table.relevance.to_numpy(),
        table.query_id.to_numpy(),
    )
    train = (table.split == "train").to_numpy()
    data = lightgbm.Dataset(
        X[train], y[train], group=table[train].groupby("query_id", sort=False).size()
    )
    models = {
        "LightGBM": lightgbm.train(
            {"objective": "lambdarank", "verbose": -1, "num_threads": 1}, data
        )
    }
    losses = {
        "losses.lambdarank": jb.losses.lambdarank(),
        "hand-written ListNet": jb.Loss(listnet, over="group"),
    }
    models |= {
        name: jb.fit(loss, X[train], y[train], group=query[train], verbose=False)
        for name, loss in losses.items()
    }
    return {
        name: ndcg(y[~train], model.predict(X[~train]), query[~train])
        for name, model in models.items()
    }


def ndcg(y: np.ndarray, scores: np.ndarray, query: np.ndarray) -> float:
    each = [
        ndcg_score([2.0 ** y[query == q] - 1], [scores[query == q]], k=10) for q in np.unique(query)
    ]
    return float(np.mean(each))


def main() -> int:
    args, passed = folder.parser(__doc__, MARGINS).parse_args(), True
    print("| data | model | C-index or NDCG@10 | against the peer |\n|---|---|---|---|")
    for case in args.names:
        table = folder.read(args.data, case)
        scores = survival(table, *SURVIVAL[case]) if case in SURVIVAL else ranking(table)
        peer = next(iter(scores.values()))
        for name, score in scores.items():
            print(f"| {case} | {name} | {score:.3f} | {score - peer:+.3f} |", flush=True)
            passed &= score >= peer - MARGINS[case]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
