"""Twelve hand-written losses: untuned jaxboost against XGBoost's and LightGBM's best set-up.

    python -m benchmarks.gauntlet --data DIR [CASE ...]

A score is the share of the best peer's gain in test loss over the best constant, so 1 is level
with that peer.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import xgboost

import jaxboost as jb
from benchmarks import folder

ROUNDS, PATIENCE, RATE, DEPTH, LEAF_ROWS, MOST_ROWS = 300, 50, 0.1, 6, 20, 20_000
LEAST_SCORE, LEAST_MEAN, CAP = (
    0.97,
    0.995,
    1.05,
)  # the cap stops one large win from hiding losses elsewhere

# Each table's target, then the columns that would give it away.
COLUMNS = {
    "adult": ["income"],
    "bike_hour": ["cnt", "casual", "registered", "dteday"],
    "california": ["medianHouseValue"],
    "diamonds": ["price"],
    "power": ["PE"],
    "satimage": ["land_class"],
}


class Part(NamedTuple):
    X: np.ndarray
    y: np.ndarray


class Case(NamedTuple):
    table: str
    fn: Callable[[Any, Any], Any]
    xgboost: dict[str, Any] | None = None  # each peer's built-in objective, if it has one
    lightgbm: dict[str, Any] | None = None
    n_outputs: int = 1
    outliers: float = 0  # the scale of Cauchy noise that is added to 15% of the targets


def builtin(xgboost_name: str, lightgbm_name: str, **shared: Any) -> list[dict[str, Any]]:
    return [{"objective": xgboost_name, **shared}, {"objective": lightgbm_name, **shared}]


CASES = {
    "squared": Case(
        "california", lambda y, f: (y - f) ** 2 / 2, *builtin("reg:squarederror", "l2")
    ),
    "absolute": Case("california", lambda y, f: abs(y - f), *builtin("reg:absoluteerror", "l1")),
    "pinball": Case(
        "diamonds",
        lambda y, f: jnp.maximum(0.9 * (y - f), 0.1 * (f - y)),
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        {"objective": "quantile", "alpha": 0.9},
    ),
    "pseudo_huber": Case(
        "bike_hour",
        lambda y, f: jnp.sqrt(1 + (y - f) ** 2) - 1,
        {"objective": "reg:pseudohubererror"},
    ),
    "cauchy": Case("power", lambda y, f: jnp.log1p((y - f) ** 2 / 9), outliers=50),
    "logistic": Case(
        "adult",
        lambda y, f: jnp.maximum(f, 0) - y * f + jnp.log1p(jnp.exp(-abs(f))),
        *builtin("binary:logistic", "binary"),
    ),
    "focal": Case(
        "adult",
        lambda y, f: jax.nn.sigmoid((1 - 2 * y) * f) ** 2 * jax.nn.softplus((1 - 2 * y) * f),
    ),
    "poisson": Case(
        "bike_hour", lambda y, f: jnp.exp(f) - y * f, *builtin("count:poisson", "poisson")
    ),
    "gamma": Case("diamonds", lambda y, f: f + y * jnp.exp(-f), *builtin("reg:gamma", "gamma")),
    "asymmetric": Case(
        "bike_hour", lambda y, f: jnp.where(y > f, 5 * (y - f), 0.02 * (y - f) ** 2)
    ),
    "gaussian": Case(
        "california", lambda y, f: f[1] + ((y - f[0]) * jnp.exp(-f[1])) ** 2 / 2, n_outputs=2
    ),
    "softmax": Case(
        "satimage",
        lambda y, f: jax.nn.logsumexp(f) - f[y],
        *builtin("multi:softprob", "multiclass", num_class=6),
        n_outputs=6,
    ),
}


def load(data: Path, case: Case, rows: int = MOST_ROWS) -> list[Part]:
    """Train, validation and test parts, of 60, 20 and 20 percent."""
    table, columns = folder.read(data, case.table), COLUMNS[case.table]
    table = table.iloc[np.sort(np.random.default_rng(0).permutation(len(table))[:rows])]
    X, y, n = folder.features(table, *columns), table[columns[0]].to_numpy(float), len(table)
    if case.table == "satimage":
        y = np.unique(y, return_inverse=True)[1]
    if case.outliers:
        rng = np.random.default_rng(1)
        y = y + (rng.random(n) < 0.15) * case.outliers * rng.standard_cauchy(n)
    parts = np.split(np.random.default_rng(0).permutation(n), [int(0.6 * n), int(0.8 * n)])
    return [Part(X[rows], y[rows]) for rows in parts]


class Calculus:
    """A case's mean loss and derivatives, for scores [rows, outputs] measured from `start`."""

    def __init__(self, case: Case) -> None:
        def row(y: Any, f: jax.Array) -> jax.Array:
            return case.fn(y, f if case.n_outputs > 1 else f[0])

        self._outputs = case.n_outputs
        self._losses = jax.jit(jax.vmap(row))
        self._derivatives = jax.jit(
            jax.vmap(lambda y, f: (jax.grad(row, 1)(y, f), jax.hessian(row, 1)(y, f).diagonal()))
        )

    def loss(self, part: Part, scores: np.ndarray, start: Any = 0.0) -> float:
        mean = np.mean(np.asarray(self._losses(part.y, self._shifted(scores, start))))
        return float(mean) if np.isfinite(mean) else np.inf

    def objective(
        self, part: Part, start: Any, repair: Callable[[np.ndarray], np.ndarray]
    ) -> Callable[..., Any]:
        def derivatives(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
            g, h = map(np.asarray, self._derivatives(part.y, self._shifted(scores, start)))
            return g.squeeze(), repair(h).squeeze()

        return derivatives

    def _shifted(self, scores: np.ndarray, start: Any) -> np.ndarray:
        return np.asarray(scores, float).reshape(-1, self._outputs) + start


class SetUp(NamedTuple):
    """One way to run a peer: with a built-in objective's parameters, or with a custom objective."""

    params: dict[str, Any]
    custom: Callable[..., Any] | None = None
    start: Any = 0.0


def run_xgboost(
    set_up: SetUp, calculus: Calculus, train: Part, valid: Part, outputs: int
) -> Callable[..., Any]:
    """Trains to the best round on validation, and returns X → raw scores."""

    class Stop(xgboost.callback.TrainingCallback):
        def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
            losses.append(
                calculus.loss(valid, model.predict(watched, output_margin=True), set_up.start)
            )
            return bool(epoch - np.argmin(losses) >= PATIENCE)

    losses: list[float] = []
    labels = np.zeros((len(train.y), outputs)) if set_up.custom else train.y
    data, watched = xgboost.DMatrix(train.X, labels), xgboost.DMatrix(valid.X)
    params = {"eta": RATE, "max_depth": DEPTH, "nthread": 1} | set_up.params
    booster = xgboost.train(params, data, ROUNDS, obj=set_up.custom, callbacks=[Stop()])
    return lambda X: booster[: int(np.argmin(losses)) + 1].predict(
        xgboost.DMatrix(X), output_margin=True
    )


def run_lightgbm(
    set_up: SetUp, calculus: Calculus, train: Part, valid: Part, outputs: int
) -> Callable[..., Any]:
    """Trains to the best round on validation, and returns X → raw scores."""
    params = {
        "learning_rate": RATE,
        "max_depth": DEPTH,
        "num_leaves": 2**DEPTH,
        "min_data_in_leaf": LEAF_ROWS,
    }
    params |= {
        "objective": "none",
        "num_class": outputs,
        "num_threads": 1,
        "verbose": -1,
    } | set_up.params
    booster = lightgbm.Booster(params, lightgbm.Dataset(*train, params={"verbose": -1}))
    scores, losses = 0.0, []
    for round in range(ROUNDS):
        if booster.update(fobj=set_up.custom) and round:  # true once no tree can be grown
            break
        scores += booster.predict(
            valid.X, start_iteration=round, num_iteration=1, raw_score=True, num_threads=1
        )
        losses.append(calculus.loss(valid, scores, set_up.start))
        if round - np.argmin(losses) >= PATIENCE:
            break
    return lambda X: booster.predict(
        X, num_iteration=int(np.argmin(losses)) + 1, raw_score=True, num_threads=1
    )


def peers(
    case: Case, calculus: Calculus, train: Part, f0: Any
) -> Iterator[tuple[str, Callable[..., Any], SetUp]]:
    """Autodiff as it comes, then with an expert's start and repairs to h, then built-in losses."""
    plain = calculus.objective(train, 0.0, lambda h: h)
    floored = calculus.objective(
        train, f0, lambda h: np.maximum(np.nan_to_num(abs(h), posinf=0), 1e-6)
    )
    unit = calculus.objective(train, f0, np.ones_like)
    yield "XGBoost, autodiff", run_xgboost, SetUp({}, plain)
    yield (
        "XGBoost, abs(h)",
        run_xgboost,
        SetUp({"base_score": 0.0, "min_child_weight": 1e-3}, floored, f0),
    )
    yield (
        "XGBoost, h = 1",
        run_xgboost,
        SetUp({"base_score": 0.0, "min_child_weight": LEAF_ROWS}, unit, f0),
    )
    yield "LightGBM, autodiff", run_lightgbm, SetUp({}, plain)
    yield "LightGBM, abs(h)", run_lightgbm, SetUp({}, floored, f0)
    yield "LightGBM, h = 1", run_lightgbm, SetUp({}, unit, f0)
    if case.xgboost:
        yield "XGBoost, built in", run_xgboost, SetUp(case.xgboost)
    if case.lightgbm:
        yield "LightGBM, built in", run_lightgbm, SetUp(case.lightgbm)


def score(name: str, case: Case, train: Part, valid: Part, test: Part) -> float:
    """Prints the case's row of the table, and returns jaxboost's score."""
    options = {
        "n_estimators": ROUNDS,
        "learning_rate": RATE,
        "max_depth": DEPTH,
        "min_samples_leaf": LEAF_ROWS,
    }
    loss, calculus = jb.Loss(case.fn, n_outputs=case.n_outputs), Calculus(case)
    model = jb.fit(
        loss,
        *train,
        eval_set=tuple(valid),
        early_stopping_rounds=PATIENCE,
        verbose=False,
        **options,
    )
    on_valid, on_test = {}, {}
    for label, run, set_up in peers(case, calculus, train, model.f0):
        predict = run(set_up, calculus, train, valid, case.n_outputs)
        on_valid[label], on_test[label] = (
            calculus.loss(p, predict(p.X), set_up.start) for p in (valid, test)
        )
    best = min(on_valid, key=on_valid.__getitem__)
    constant = calculus.loss(test, np.zeros((len(test.y), case.n_outputs)), model.f0)
    losses = np.array(
        [calculus.loss(test, model.predict(test.X, raw=True)), on_test["XGBoost, autodiff"]]
    )
    ours, plain = (constant - losses) / (constant - on_test[best])
    print(f"| {name} | {case.table} | {ours:.3f} | {best} | {plain:.3g} |", flush=True)
    return ours


def run(cases: dict[str, Case], data: Path, rows: int = MOST_ROWS) -> int:
    jax.config.update("jax_enable_x64", True)
    print("| loss | data | jaxboost | best peer (= 1) | XGBoost, autodiff |\n|---|---|---|---|---|")
    scores = np.array([score(name, case, *load(data, case, rows)) for name, case in cases.items()])
    mean = np.minimum(scores, CAP).mean()
    print(
        f"\nLowest {scores.min():.3f} (needs {LEAST_SCORE}); "
        f"capped mean {mean:.3f} (needs {LEAST_MEAN})."
    )
    return 0 if scores.min() >= LEAST_SCORE and mean >= LEAST_MEAN else 1


def main() -> int:
    args = folder.parser(__doc__, CASES).parse_args()
    return run({name: CASES[name] for name in args.names}, args.data)


if __name__ == "__main__":
    sys.exit(main())
