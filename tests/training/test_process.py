"""A fit as a citizen of its process: compiling, threads, memory and signals."""

import gc
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from common import regression, squared
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost.training import compiling


@pytest.fixture
def compilations():
    events = []

    def listen(event, duration, **_):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_numbers_args_and_other_folds_compile_nothing(compilations):
    def fit(rows=1600, seed=0, scale=1.0, **options):
        loss = jb.Loss(lambda y, f, scale: squared(scale * y, f), args={"scale": scale})
        jb.fit(
            loss,
            *regression(rows, seed),
            eval_set=regression(rows // 4, seed),
            **{"n_estimators": 3} | options,
        )

    fit()
    fit(subsample=0.9)  # turning it on compiles the draw
    assert compilations
    compilations.clear()
    fit(rows=1601, seed=1, scale=2.5)
    fit(
        rows=1540,
        n_estimators=70,
        learning_rate=0.3,
        max_depth=8,
        min_samples_leaf=7,
        random_state=5,
        max_bins=63,
    )
    fit(
        rows=1680,
        reg_lambda=2,
        gamma=0.1,
        min_child_weight=3,
        min_equivalent_samples=2,
        early_stopping_rounds=2,
    )
    fit(subsample=0.5, colsample_bytree=0.7, colsample_bynode=0.5, max_depth=1, init=1)
    assert not compilations


def test_an_edited_loss_does_not_compile_growth(monkeypatch):
    X, y = regression()
    jb.fit(squared, X, y, n_estimators=1)
    compiled, lower = [], compiling.Runner._lower

    def note(self, stage, *rest):
        compiled.append(stage.__name__)
        return lower(self, stage, *rest)

    monkeypatch.setattr(compiling.Runner, "_lower", note)
    jb.fit(lambda y, f: abs(y - f) * 1.2345, X, y, n_estimators=1)
    assert compiled == ["_evaluate", "differentiate", "update"]


def test_a_users_rule_is_used_as_it_is_now():
    factor = [1.0]
    method = jb.Method(
        jb.methods.gradient_splits, lambda *a: factor[0] * jb.methods.gradient_leaves(*a)
    )
    X, y = regression()
    once = jb.fit(squared, X, y, method=method, n_estimators=1, init=0).predict(X)
    factor[0] = 2.0
    assert_array_equal(
        jb.fit(squared, X, y, method=method, n_estimators=1, init=0).predict(X), 2 * once
    )


def test_two_threads_fit_and_predict_at_once():
    def work(seed):
        X, y = regression(20_000, seed)
        return jb.fit(squared, X, y, n_estimators=20).predict(X)

    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(work, range(4))), list(map(work, range(4))))


def test_a_fit_runs_in_a_thread_that_outlives_the_main_one():
    program = (
        "import threading, jaxboost as jb; fit, loss = jb.fit, jb.losses.squared()\n"
        "def work():\n"
        "    threading.main_thread().join()\n"
        "    print(fit(loss, [[0], [1]], [0, 1], n_estimators=0).f0)\n"
        "threading.Thread(target=work).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "0.5"


def test_a_compile_that_failed_is_tried_again(monkeypatch):
    def fit():
        return jb.fit(lambda y, f: 1.625 * (y - f) ** 2, [[0], [1]], [0, 1], n_estimators=0)

    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(compiling.jax_compat, "compile_lowered", fail)
        fit()
    assert fit().f0 == 0.5


def test_fifty_fits_leave_nothing_behind():
    def fits(n):
        for seed in range(n):
            offsets = np.full(10_000, float(seed))
            jb.fit(
                lambda y, f, o=offsets: squared(y, f) + 0 * (o * y).sum(),
                *regression(seed=seed),
                n_estimators=2,
            )
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays()), len(compiling._compiled)

    fits(2)
    tracemalloc.start()
    before, after = fits(2), fits(50)
    tracemalloc.stop()
    assert after[1:] == before[1:]
    assert after[0] - before[0] < 2_000_000  # the captured arrays alone are 4 MB


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_a_fit_that_would_never_end(request):
    # A shell starts a background job with the signal ignored, and then this test would never end.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    X, y = regression()
    jb.fit(squared, X, y, n_estimators=1)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        jb.fit(squared, X, y, n_estimators=10**9)
    assert jb.fit(squared, X, y, n_estimators=1).n_estimators == 1


FINGERPRINT = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax.numpy as jnp, numpy as np, jaxboost as jb
X = np.random.default_rng(0).normal(size=(150_000, 9)).astype("f4")
loss = lambda y, f: jnp.log1p((y - f) ** 2)
model = jb.fit(loss, X, X[:, 0] * X[:, 1], n_estimators=5, subsample=0.9, line_search=True)
bits = model.predict(X).tobytes() + model.history["train_loss"].tobytes()
print(hashlib.sha256(bits).hexdigest())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose cores here")
def test_one_thread_and_two_give_the_same_bits(monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    one, two = (
        subprocess.check_output([sys.executable, "-c", FINGERPRINT, cores]) for cores in "12"
    )
    assert one == two
    assert len(one.strip()) == 64
