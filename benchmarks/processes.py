"""Two processes on loopback against one: time, peak memory, and noticing a death (Linux).

python -m benchmarks.processes [ROWS]
"""

import dataclasses
import multiprocessing
import os
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection

import jax
import numpy as np

from benchmarks.boosters import jaxboost
from benchmarks.fresh import megabytes, start_watching_memory
from benchmarks.workloads import TEST_ROWS, WORKLOADS

ROUNDS, HEARTBEAT = 30, 10


def _process(
    index: int, count: int, cores: list[int], rows: int, port: int, pipe: Connection
) -> None:
    os.sched_setaffinity(0, cores)
    mesh, address = None, f"127.0.0.1:{port}"
    if count > 1:
        options = {"coordinator_bind_address": address, "heartbeat_timeout_seconds": HEARTBEAT}
        jax.distributed.initialize(address, count, index, **options)
        mesh = jax.make_mesh((count,), ("rows",))
    work = dataclasses.replace(WORKLOADS["logistic"], rows=rows, rounds=ROUNDS)
    X, y = work.data()
    own = slice(rows * index // count, rows * (index + 1) // count)
    X, y, test = X[own].copy(), y[own].copy(), (X[-TEST_ROWS:].copy(), y[-TEST_ROWS:].copy())
    held = start_watching_memory()
    jaxboost(dataclasses.replace(work, rounds=1), X, y, mesh=mesh)
    began = time.perf_counter()
    predict = jaxboost(work, X, y, mesh=mesh)
    seconds, peak = time.perf_counter() - began, megabytes("VmHWM") - held
    pipe.send(
        (seconds, (X.nbytes + y.nbytes) / 2**20, peak, work.mean_loss(test[1], predict(test[0])))
    )
    if count > 1:  # now a fit that the last process does not survive
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        if index == count - 1:
            threading.Timer(seconds / 2, os._exit, [1]).start()
        try:
            jaxboost(dataclasses.replace(work, rounds=10**6), X, y, mesh=mesh)
        finally:
            pipe.send(time.time())


def _job(label: str, cores: list[list[int]], rows: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in cores]
    processes = [
        context.Process(target=_process, args=(index, len(cores), own, rows, port, pipes[index][1]))
        for index, own in enumerate(cores)
    ]
    for process, (_, end) in zip(processes, pipes, strict=True):
        process.start()
        end.close()
    seconds, given, peak, loss = np.max([pipe.recv() for pipe, _ in pipes], axis=0)
    print(f"| {label} | {seconds:.1f} | {given:.0f} | {peak:.0f} | {loss:.6f} |", flush=True)
    processes[-1].join()
    if len(cores) > 1:
        died, raised = time.time(), pipes[0][0].recv()
        processes[0].join()
        print(
            f"\nAfter one died, the other's fit raised in {max(0, raised - died):.2f} s;", end=" "
        )
        print(f"it ended in {time.time() - died:.1f} s, with status {processes[0].exitcode}.")


def main() -> None:
    rows, (one, two, *_) = (
        int(sys.argv[1]) if sys.argv[1:] else 4_000_000,
        sorted(os.sched_getaffinity(0)),
    )
    print(
        f"| {rows:,} rows, {ROUNDS} rounds | warm seconds | input MB "
        "| peak MB beyond the input | test loss |"
    )
    print("|---" * 5 + "|")
    _job("one process on one core", [[one]], rows)
    _job("one process on two cores", [[one, two]], rows)
    _job("two processes, a core each", [[one], [two]], rows)


if __name__ == "__main__":
    main()
