"""Time and memory on a sparse matrix of 200,000 × 20,000, beside LightGBM (Linux).

python -m benchmarks.sparse [--density 0.002] [--rounds 20] [--binary]
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy import sparse

import jaxboost as jb
from benchmarks.fresh import megabytes, start_watching_memory

ROWS, TEST_ROWS, FEATURES = 200_000, 20_000, 20_000
INFORMATIVE = 200


def table(density: float, binary: bool) -> tuple[sparse.csr_matrix, np.ndarray]:
    rng, n = np.random.default_rng(0), ROWS + TEST_ROWS
    size = int(density * n * FEATURES)
    cells = np.sort(rng.integers(n, size=size)), rng.integers(FEATURES, size=size)
    values = np.ones(size, np.float32) if binary else rng.random(size, np.float32)
    X = sparse.csr_matrix((values, cells), (n, FEATURES))
    signal = X[:, :INFORMATIVE] @ rng.normal(0, 4, INFORMATIVE)
    return X, (signal + rng.logistic(size=n) > 0).astype(int)


def run(who: str, density: float, binary: bool, rounds: int) -> str:
    """One row of the result. jaxboost is warm, and its memory includes compiling."""
    import lightgbm as lgb

    X, y = table(density, binary)
    train, held = (X[:ROWS], y[:ROWS]), start_watching_memory()
    if who == "jaxboost":
        jb.fit(jb.losses.logistic(), *train, n_estimators=1, verbose=False)
    began = time.perf_counter()
    if who == "jaxboost":
        model = jb.fit(jb.losses.logistic(), *train, n_estimators=rounds, verbose=False)
    else:
        params = {"objective": "binary", "max_depth": 6, "num_leaves": 64, "verbose": -1}
        model = lgb.train(params, lgb.Dataset(*train), rounds)
    seconds, peak = time.perf_counter() - began, megabytes("VmHWM") - held
    p = model.predict(X[ROWS:])
    loss = -np.mean(np.log(np.where(y[ROWS:], p, 1 - p)))
    return f"| {who} | {seconds:.2f} | {peak:.0f} | {loss:.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--density", type=float, default=0.002)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--binary", action="store_true", help="store ones, not real numbers")
    given = parser.parse_args()
    print("| library | seconds | peak MB beyond the input | test loss |\n" + "|---" * 4 + "|")
    for who in ("jaxboost", "LightGBM"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row = pool.submit(run, who, given.density, given.binary, given.rounds)
            print(row.result(), flush=True)


if __name__ == "__main__":
    main()
