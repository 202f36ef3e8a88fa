"""Fits in a process of their own, for cold times and peak memory (Linux).

python -m benchmarks.fresh    time and memory from 1M to 10M rows, and at depth 12
"""

import dataclasses
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from benchmarks.boosters import PEERS, jaxboost
from benchmarks.workloads import TEST_ROWS, WORKLOADS, Workload


def megabytes(field: str) -> float:
    line = next(
        line
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(field)
    )
    return int(line.split()[1]) / 1024


def start_watching_memory() -> float:
    """Forgets the peak so far, and gives the megabytes held now."""
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def _first_fit(who: str, work: Workload, warm: bool) -> tuple[float, float]:
    jax.config.update("jax_enable_compilation_cache", False)
    fit, (X, y) = PEERS.get(who, jaxboost), work.data()
    held = start_watching_memory()
    if warm:
        fit(dataclasses.replace(work, rounds=1), X[:-TEST_ROWS], y[:-TEST_ROWS])
    began = time.perf_counter()
    fit(work, X[:-TEST_ROWS], y[:-TEST_ROWS])
    return time.perf_counter() - began, megabytes("VmHWM") - held


def in_fresh_process(who: str, work: Workload, warm: bool = False) -> tuple[float, float]:
    """A fit's seconds, and the peak megabytes beyond its input."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_fit, who, work, warm).result()


def main() -> None:
    print("| 20 rounds | library | seconds | peak MB beyond the input |\n" + "|---" * 4 + "|")
    for rows, depth, warm in (
        (10**6, 6, True),
        (10**7, 6, True),
        (10**6, 6, False),
        (10**6, 12, False),
    ):
        work = dataclasses.replace(WORKLOADS["logistic"], rows=rows, depth=depth, rounds=20)
        for who in ("jaxboost", "XGBoost"):
            seconds, peak = in_fresh_process(who, work, warm and who == "jaxboost")
            label = f"{rows:,} rows, depth {depth}, {'warm' if warm else 'cold'}"
            print(f"| {label} | {who} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
