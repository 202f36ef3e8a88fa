"""Two real processes on loopback. One is killed, and then the job is run again."""

import json
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from common import assert_same_model

import jaxboost as jb

JOB = Path(__file__).with_name("job.py")


def run(task, folder):
    """Process 0's exit status and errors, process 1's, and the seconds by which 0 outlived 1."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    logs = [folder / f"{task}-{process}.log" for process in range(2)]
    processes = []
    try:
        for process, log in enumerate(logs):
            with log.open("w") as errors:
                command = [sys.executable, JOB, task, str(process), str(port), folder]
                processes.append(subprocess.Popen(command, stderr=errors))
        processes[1].wait(300)
        ended = time.monotonic()
        processes[0].wait(300)
    finally:
        for process in processes:
            process.kill()
    return *(
        (p.returncode, log.read_text()) for p, log in zip(processes, logs, strict=True)
    ), time.monotonic() - ended


@pytest.mark.skipif(sys.platform != "linux", reason="needs Gloo and POSIX signals")
def test_a_job_that_loses_a_process_fails_and_then_resumes_to_the_single_process_model(tmp_path):
    (status, errors), (killed, cause), seconds = run("die", tmp_path)
    assert killed == -signal.SIGKILL, cause
    assert status != 0
    assert "Lost touch with another process" in errors
    assert seconds < 60  # a bound on a hang, not a speed

    (first, errors), (second, more), _ = run("finish", tmp_path)
    assert (first, second) == (0, 0), errors + more
    files = {
        (tmp_path / f"{name}-{process}").read_bytes()
        for name in ("resumed", "whole")
        for process in "01"
    }
    assert len(files) == 1
    job, model = runpy.run_path(str(JOB)), jb.load(tmp_path / "whole-0")
    alone = job["fit"]()
    assert_same_model(alone, model, job["table"](200, 2)[0])
    assert (model.schema, model.loss_params) == (alone.schema, pytest.approx(alone.loss_params))
    assert model.feature_importance()[0] > 0  # the city

    for process in "01":
        resumed_at, classes, nan, *differences, groups = json.loads(
            (tmp_path / f"report-{process}").read_text()
        )
        assert (resumed_at, classes) == (6, ["no", "yes"])
        assert "y is NaN in row 0" in nan
        assert ("Process 1 failed" in nan) == (process == "0")
        for message, name in zip(
            differences, ("columns", "max_depth", "kind of X", "loss", "learning"), strict=True
        ):
            assert f"Every process must have the same {name}" in message
        assert "The group '1' has rows in processes" in groups
