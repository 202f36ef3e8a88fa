"""Test log-likelihood of a normal distribution: jaxboost against NGBoost and XGBoostLSS.

    python -m benchmarks.probabilistic --data DIR [--rows N] [--library NAME ...] [TABLE ...]

Each library has its default trees and rate, except that XGBoostLSS gets a rate of 0.1, since it
expects to be tuned. Each stops early on the same validation rows. y is standardised for all, as
XGBoostLSS needs, and the NLL is given in y's own units. A library is imported only if it is run,
so each can have its own environment.
"""

import time
from collections.abc import Callable

import numpy as np
from scipy import stats

from benchmarks import folder

TARGETS = {
    "power": "PE",
    "kin8nm": "distance",
    "protein": "RMSD",
    "wine_red": "quality",
    "california": "medianHouseValue",
}
ROUNDS, PATIENCE = 2000, 50
Part = tuple[np.ndarray, np.ndarray]
Predict = Callable[[np.ndarray], np.ndarray]  # X → the columns μ and σ


def jaxboost(train: Part, valid: Part, depth: int = 6) -> Predict:
    import numpyro.distributions as dist

    import jaxboost as jb

    loss = jb.losses.likelihood(dist.Normal)
    options = {"n_estimators": ROUNDS, "early_stopping_rounds": PATIENCE, "verbose": False}
    return jb.fit(loss, *train, eval_set=valid, max_depth=depth, **options).predict


def jaxboost_depth_3(train: Part, valid: Part) -> Predict:
    return jaxboost(train, valid, depth=3)


def ngboost(train: Part, valid: Part) -> Predict:
    from ngboost import NGBRegressor

    model = NGBRegressor(n_estimators=ROUNDS, verbose=False, random_state=0)
    model.fit(*train, X_val=valid[0], Y_val=valid[1], early_stopping_rounds=PATIENCE)

    def predict(X: np.ndarray) -> np.ndarray:
        params = model.pred_dist(X, max_iter=model.best_val_loss_itr + 1).params
        return np.column_stack([params["loc"], params["scale"]])

    return predict


def xgboostlss(train: Part, valid: Part) -> Predict:
    import xgboost
    from xgboostlss.distributions.Gaussian import Gaussian
    from xgboostlss.model import XGBoostLSS

    model = XGBoostLSS(Gaussian(stabilization="None", response_fn="exp", loss_fn="nll"))
    data, watched = (xgboost.DMatrix(X, label=y) for X, y in (train, valid))
    model.train(
        {"eta": 0.1, "nthread": 1},
        data,
        num_boost_round=ROUNDS,
        evals=[(data, "train"), (watched, "valid")],
        early_stopping_rounds=PATIENCE,
        verbose_eval=False,
    )
    model.booster = model.booster[: model.booster.best_iteration + 1]
    return lambda X: model.predict(xgboost.DMatrix(X), pred_type="parameters").to_numpy()


LIBRARIES = {fit.__name__: fit for fit in (jaxboost, jaxboost_depth_3, ngboost, xgboostlss)}


def main() -> None:
    parser = folder.parser(__doc__, TARGETS)
    parser.add_argument("--rows", type=int, default=20_000, help="to train and validate on")
    parser.add_argument("--library", action="append", choices=list(LIBRARIES))
    args = parser.parse_args()
    print("| table | library | test NLL | CPU seconds |\n|---|---|---|---|")
    for name in args.names:
        table = folder.read(args.data, name)
        X, y = folder.features(table, TARGETS[name]), table[TARGETS[name]].to_numpy(float)
        order = np.random.default_rng(0).permutation(len(y))
        test, rest = order[: len(y) // 5], order[len(y) // 5 :][: args.rows]
        train, valid = np.split(rest, [len(rest) * 3 // 4])
        unit = y[train].std()
        z = (y - y[train].mean()) / unit
        for library in args.library or LIBRARIES:
            began = time.process_time()
            predict = LIBRARIES[library]((X[train], z[train]), (X[valid], z[valid]))
            seconds = time.process_time() - began
            nll = np.log(unit) - stats.norm.logpdf(z[test], *predict(X[test]).T).mean()
            print(f"| {name} | {library} | {nll:.3f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
