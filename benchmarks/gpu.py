"""Times jaxboost on a hand-written loss beside XGBoost, on one GPU that is otherwise idle.

python -m benchmarks.gpu [WORKLOAD ...] [--repeats N] [--details] [--dry-run]

--details gives a round's time, the cold time and the peak memory, and two slower ways to train.
--dry-run goes through the same steps on a CPU with little data. Its figures mean nothing.
"""

import argparse
import dataclasses
import functools
import importlib
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xgboost as xgb

from benchmarks.boosters import Predict, jaxboost
from benchmarks.speed import timed
from benchmarks.workloads import CLASSES, TEST_ROWS, Workload

# Each with the speed, against XGBoost's built-in loss, that is its target.
WORKLOADS = {
    "10M": (Workload("logistic", 10_000_000, 28), 2.0),
    "depth-8": (Workload("logistic", 10_000_000, 28, depth=8), 1.3),
    "depth-10": (Workload("logistic", 10_000_000, 28, depth=10), 1.3),
    "1M": (Workload("logistic", 1_000_000, 28), 2.0),
    "100k": (Workload("logistic", 100_000, 28), 2.0),
    "pinball": (Workload("pinball", 10_000_000, 28), 2.0),
    "classes": (Workload("softmax", 1_000_000, 50), 1.5),
}
NATIVE = 'jaxboost, backend="native"'
PURE = 'jaxboost, backend="jax"'
BUILT_IN = "XGBoost"
CUSTOM = "XGBoost, CuPy loss"
PURE_ROUNDS = 3  # its loops wait on the host too often for whole fits

Fit = Callable[[int], Predict]  # of so many rounds


def median_time(call: Callable[[], object], repeats: int) -> float:
    """Seconds, after one call to warm up."""
    call()
    return float(np.median([timed(call)[0] for _ in range(repeats)]))


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def cupy() -> ModuleType:
    return importlib.import_module("cupy") if on_gpu() else np


def derivatives(loss: str, y: Any, scores: Any, _: Any) -> tuple[Any, Any]:
    """What an XGBoost user writes by hand. XGBoost hands over the scores on the host."""
    xp = cupy()
    f = xp.asarray(scores)
    if loss == "pinball":
        return (f > y).astype(f.dtype) - 0.9, xp.ones_like(f)
    if loss == "logistic":
        p = 1 / (1 + xp.exp(-f))
        return p - y, p * (1 - p)
    p = xp.exp(f - f.max(axis=1, keepdims=True))
    p /= p.sum(axis=1, keepdims=True)
    return p - (y[:, None] == xp.arange(CLASSES)), 2 * p * (1 - p)


def xgboost(work: Workload, X: Any, y: Any, custom: bool) -> Predict:
    params = {
        "logistic": {"objective": "binary:logistic"},
        "pinball": {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        "softmax": {"objective": "multi:softprob", "num_class": CLASSES},
    }[work.loss] | {
        "eta": 0.1,
        "max_bin": 255,
        "max_depth": work.depth,
        "device": "cuda" if on_gpu() else "cpu",
    }
    objective = functools.partial(derivatives, work.loss, y) if custom else None
    booster = xgb.train(params, xgb.QuantileDMatrix(X, y, max_bin=255), work.rounds, obj=objective)
    if on_gpu():
        cupy().cuda.runtime.deviceSynchronize()
    return lambda X: booster.predict(xgb.DMatrix(X), output_margin=True)


def prepare_fit(library: str, work: Workload, X: np.ndarray, y: np.ndarray) -> Fit:
    """A fit of any number of rounds, with its data already on the device."""
    if library in (NATIVE, PURE):
        data = jax.block_until_ready(jax.device_put((X, y)))
        backend = "native" if library == NATIVE else "jax"

        def fit(work: Workload, *arrays: jax.Array) -> Predict:
            # An array keeps what it has once sent to the host, which would hide that time.
            return jaxboost(work, *map(jnp.copy, arrays), backend=backend, dtype="float32")

    else:
        data = cupy().asarray(X), cupy().asarray(y, np.float32)
        fit = functools.partial(xgboost, custom=library == CUSTOM)
    return lambda rounds: fit(dataclasses.replace(work, rounds=rounds), *data)


def first_fit(library: str, work: Workload) -> tuple[float, float]:
    """Cold seconds, and peak device bytes beyond the input, which for XGBoost are polled."""
    jax.config.update("jax_enable_compilation_cache", False)
    fit = functools.partial(
        prepare_fit(library, work, *(part[:-TEST_ROWS] for part in work.data())), work.rounds
    )
    if not on_gpu():
        return timed(fit)[0], np.nan
    if library == NATIVE:
        held = 2 * jax.devices()[0].memory_stats()["bytes_in_use"]  # the input, and its copy
        return timed(fit)[0], jax.devices()[0].memory_stats()["peak_bytes_in_use"] - held
    free, done = [cupy().cuda.runtime.memGetInfo()[0]], threading.Event()

    def poll() -> None:
        while not done.wait(0.002):
            free.append(cupy().cuda.runtime.memGetInfo()[0])

    threading.Thread(target=poll, daemon=True).start()
    seconds = timed(fit)[0]
    done.set()
    return seconds, free[0] - min(free)


def bandwidth(size: int) -> float:
    """Bytes a second that the device reads and writes in a plain elementwise pass."""
    x, add = jnp.zeros(size, jnp.float32), jax.jit(lambda x: x + 1)
    return 2 * x.nbytes / median_time(lambda: add(x).block_until_ready(), 20)


def min_bytes(work: Workload) -> float:
    """What a round of balanced trees must read and write, with one-byte bins and float32 scores."""
    derivatives_and_scores = 16 + 8  # y and f in, g and h out; f in and out
    passes = 1 + (work.depth - 1) / 2  # every row at the root, then the smaller children
    histograms = passes * (work.features + 8)
    routing = work.depth * (1 + 8)  # a bin in, a row's index in and out
    trees = CLASSES if work.loss == "softmax" else 1
    return work.rows * trees * (derivatives_and_scores + histograms + routing)


def prepare_fits(work: Workload, *libraries: str) -> tuple[dict[str, Fit], Callable[..., float]]:
    """Each library's fit, and what gives a predictor's test loss."""
    X, y = work.data()
    fits = {own: prepare_fit(own, work, X[:-TEST_ROWS], y[:-TEST_ROWS]) for own in libraries}
    return fits, lambda predict: work.mean_loss(y[-TEST_ROWS:], predict(X[-TEST_ROWS:]))


def compare(name: str, work: Workload, target: float, repeats: int) -> None:
    """A row of the main table. The two libraries take turns."""
    fits, test_loss = prepare_fits(work, NATIVE, BUILT_IN)
    calls = [functools.partial(fit, work.rounds) for fit in fits.values()]
    our_loss, their_loss = (test_loss(call()) for call in calls)
    ours, theirs = np.median([[timed(call)[0] for call in calls] for _ in range(repeats)], axis=0)
    met = theirs >= target * ours and our_loss <= 1.01 * their_loss
    verdict = "not judged without a GPU" if not on_gpu() else "met" if met else "missed"
    print(
        f"| {name} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} | {target}, {verdict} "
        f"| {our_loss:.4f} | {their_loss:.4f} |",
        flush=True,
    )


def details(name: str, work: Workload, repeats: int, bytes_per_second: float) -> None:
    fits, _ = prepare_fits(work, NATIVE, BUILT_IN, CUSTOM, PURE)
    floor = min_bytes(work) / bytes_per_second
    print(f"\n{name}: a round's bandwidth floor is {floor * 1e3:.3f} ms.\n")
    print("| | set-up and a round, ms | a later round, ms | over the floor | cold s | peak MB |")
    print("|---" * 6 + "|")
    for library, fit in fits.items():
        rounds = PURE_ROUNDS if library == PURE else work.rounds
        first = median_time(functools.partial(fit, 1), 1 if library == PURE else repeats)
        later = (timed(functools.partial(fit, rounds))[0] - first) / (rounds - 1)
        cold = peak = np.nan
        if library in (NATIVE, BUILT_IN):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                cold, peak = pool.submit(first_fit, library, work).result()
        print(
            f"| {library} | {first * 1e3:.0f} | {later * 1e3:.2f} | {later / floor:.1f} "
            f"| {cold:.2f} | {peak / 1e6:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--details", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX shares the device with XGBoost
    if not on_gpu() and not arguments.dry_run:
        parser.error(
            "JAX has no GPU. Install the `cuda` extra on a machine that has one, or pass --dry-run."
        )
    speed = bandwidth(2**20 if arguments.dry_run else 2**28)
    print(
        f"{jax.devices()[0].device_kind}, {speed / 1e9:.0f} GB/s; "
        f"JAX {jax.__version__}; XGBoost {xgb.__version__}"
    )
    if not arguments.details:
        print("\n| work | jaxboost, s | XGBoost, s | speed | target | test loss | XGBoost's |")
        print("|---" * 7 + "|")
    for name in arguments.workloads:
        work, target = WORKLOADS[name]
        if arguments.dry_run:
            work = dataclasses.replace(work, rows=2_000, rounds=4)
        if arguments.details:
            details(name, work, arguments.repeats, speed)
        else:
            compare(name, work, target, arguments.repeats)


if __name__ == "__main__":
    main()
