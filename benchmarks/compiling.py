"""What compiling costs: the first fit in a process, and the first after editing the loss.

python -m benchmarks.compiling --data DIR [--losses 300]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb
from benchmarks import folder

Result = TypeVar("Result")

EDITS = {
    "first in a process": lambda y, f: 0.5 * (y - f) ** 2,
    "edited, smooth": lambda y, f: jnp.sqrt(1 + (y - f) ** 2),
    "edited, kinked": lambda y, f: jnp.maximum(0.9 * (y - f), -0.1 * (y - f)),
}


def california(data: Path) -> tuple[np.ndarray, np.ndarray]:
    table = folder.read(data, "california")
    return folder.features(table, "medianHouseValue"), table["medianHouseValue"].to_numpy() / 1e5


def extra_seconds(data: Path, cache: str | None) -> list[float]:
    """For each loss in turn, its first fit's time less its second's."""
    jax.config.update("jax_compilation_cache_dir", cache)
    (X, y), fit, extras = california(data), jb.fit, []
    for loss in EDITS.values():
        times = [time.perf_counter()]
        for _ in range(2):
            fit(loss, X, y)
            times.append(time.perf_counter())
        extras.append(-float(np.diff(times, 2)[0]))
    return extras


def peak_megabytes(data: Path, n_losses: int) -> float:
    X, y = california(data)
    for power in np.linspace(0.6, 1, n_losses).tolist():
        jb.fit(lambda y, f, p=power: (1 + (y - f) ** 2) ** p, X, y, n_estimators=2)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--losses", type=int, default=0, help="also fit this many, for memory")
    arguments = parser.parse_args()

    def median_extras(cache: str | None) -> np.ndarray:
        runs = [
            in_new_process(extra_seconds, arguments.data, cache) for _ in range(arguments.repeats)
        ]
        return np.median(runs, axis=0)

    if arguments.repeats:
        print(f"JAX {jax.__version__}: seconds beyond a warm fit")
        for name, seconds in zip(EDITS, median_extras(None), strict=True):
            print(f"{name}: {seconds:.2f}")
        with tempfile.TemporaryDirectory() as cache:
            in_new_process(extra_seconds, arguments.data, cache)
            print(f"first in a process, with a filled cache: {median_extras(cache)[0]:.2f}")
    if arguments.losses:
        peak = in_new_process(peak_megabytes, arguments.data, arguments.losses)
        print(f"peak after {arguments.losses} losses: {peak:.0f} MB")


if __name__ == "__main__":
    main()
