import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from common import absolute, regression, squared
from numpy.testing import assert_array_equal

import jaxboost as jb
from examples.methods.accelerated import accelerated
from jaxboost.model import container, file

X, Y = regression()
SCALED = jb.Loss(
    lambda y, f, log_scale: log_scale + squared(y, f) * jnp.exp(-2 * log_scale), params=0.0
)


class Killed(BaseException):
    pass


def kill_at(round):
    def callback(info):
        if info.round == round:
            raise Killed

    return callback


def fit(folder, loss=squared, X=X, y=Y, also=(), **options):
    return jb.fit(
        loss,
        X,
        y,
        **{"n_estimators": 12} | options,
        callbacks=[jb.Checkpoint(folder, every=5), *also],
    )


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (absolute, {"subsample": 0.5, "colsample_bytree": 0.7}),
        (SCALED, {"method": accelerated(jb.methods.newton), "base_learner": "linear"}),
        (squared, {"eval_set": (X, Y / 2), "learning_rate": 0.3, "early_stopping_rounds": 6}),
    ],
)
def test_a_killed_fit_resumes_to_the_same_bits(tmp_path, loss, options):
    whole, seen = jb.fit(loss, X, Y, n_estimators=12, **options), []
    with pytest.raises(Killed):
        fit(tmp_path, loss, also=[kill_at(7)], **options)
    resumed = fit(tmp_path, loss, also=[lambda info: seen.append(info.round)], **options)
    assert seen[0] == 6
    assert file.encode(resumed) == file.encode(whole)
    assert (
        whole.n_estimators < 5 or "eval_set" not in options
    )  # the best round came before the checkpoint


def test_it_resumes_after_init_model_and_to_any_length(tmp_path):
    first = jb.fit(squared, X, Y, n_estimators=3)
    fit(tmp_path, init_model=first, subsample=0.5)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "round-10.0.jaxboost",
        "round-10.0.state",
    ]
    assert jb.load(tmp_path / "round-10.0.jaxboost").n_estimators == 13
    for rounds in (4, 17):
        whole = jb.fit(squared, X, Y, init_model=first, subsample=0.5, n_estimators=rounds)
        assert file.encode(
            fit(tmp_path, init_model=first, subsample=0.5, n_estimators=rounds)
        ) == file.encode(whole)


def test_a_kill_while_writing_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def write(path, content, write=container.write_atomically):
        if path.name == "round-10.0.state":
            raise Killed
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(container, "write_atomically", write)
        fit(tmp_path)
    seen = []
    resumed = fit(tmp_path, also=[lambda info: seen.append(info.round)])
    assert seen[0] == 6
    assert_array_equal(resumed.predict(X), jb.fit(squared, X, Y, n_estimators=12).predict(X))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"y": np.roll(Y, 1)}, "rows"),
        ({"X": X[::-1]}, "rows"),
        ({"loss": absolute}, "loss"),
        ({"max_depth": 3}, "max_depth"),
        ({"random_state": 1}, "random_state"),
        ({"learning_rate": 0.2}, "learning_rate"),
        ({"eval_set": (X, Y)}, "eval_set"),
    ],
)
def test_another_fits_checkpoint_is_refused_and_kept(tmp_path, change, named):
    fit(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"Cannot resume.*{named}"):
        fit(tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (
            {},
            {"loss": lambda y, f: squared(y, 2 * f)},
            "loss",
        ),  # the same least value over constants
        ({}, {"loss": jb.Loss(squared, link="exp")}, "link"),
        (
            {"eval_set": (X, Y), "metric": lambda y, p: np.mean(abs(y - p))},
            {"metric": lambda y, p: np.std(y - p)},
            "metric",
        ),
        (
            {
                "loss": SCALED,
                "method": accelerated(jb.methods.newton),
                "base_learner": "linear",
                "max_bins": 2,
            },
            {"X": np.where(X > 1, 10 * X, X)},
            "rows",
        ),
    ],
)
def test_a_fit_that_starts_out_the_same_is_refused_too(tmp_path, first, second, named):
    fit(tmp_path, **first)
    with pytest.raises(ValueError, match=f"Cannot resume.*{named}"):
        fit(tmp_path, **first | second)


def capped(limit):
    """Where every residual is under the limit, this is the squared loss."""
    return lambda y, f: jnp.where(abs(y - f) < limit, squared(y, f), limit * abs(y - f))


def newton_capped_at(limit):
    def leaf(round, leaves):
        return jnp.clip(jb.methods.newton_leaves(round, leaves), -limit, limit)

    return jb.Method(jb.methods.newton_splits, leaf)


@pytest.mark.parametrize(
    ("option", "make", "named"),
    [("loss", capped, "loss"), ("method", newton_capped_at, "method's rules")],
)
def test_an_edit_is_refused_even_if_it_changes_no_value_so_far(tmp_path, option, make, named):
    whole = fit(tmp_path, **{option: make(50.0)})
    assert_array_equal(fit(tmp_path, **{option: make(50.0)}).predict(X), whole.predict(X))
    with pytest.raises(ValueError, match=f"Cannot resume.*{named}"):
        fit(tmp_path, **{option: make(20.0)})


def test_a_damaged_checkpoint_and_misuse_are_refused(tmp_path):
    fit(tmp_path)
    (state := tmp_path / "round-10.0.state").write_bytes(state.read_bytes()[:-1])
    with pytest.raises(ValueError, match="round 10 is damaged"):
        fit(tmp_path)
    with pytest.raises(ValueError, match="more than one"):
        fit(tmp_path, also=[jb.Checkpoint(tmp_path)])
    with pytest.raises(ValueError, match="many fits"):
        jb.compare(squared, X, Y, callbacks=[jb.Checkpoint(tmp_path)])
    with pytest.raises(ValueError, match="every"):
        jb.Checkpoint(tmp_path, every=0)


def test_an_edited_reweight_rule_is_refused(tmp_path):
    def run(factor):
        method = dataclasses.replace(jb.methods.newton, reweight=lambda past: factor * past.weights)
        x, callbacks = np.arange(40.0), [jb.Checkpoint(tmp_path, every=2)]
        options = {"method": method, "n_estimators": 4, "callbacks": callbacks}
        return jb.fit(jb.losses.squared(), x[:, None], x, **options).predict(x[:, None])

    assert run(0.9).tolist() == run(0.9).tolist()
    with pytest.raises(ValueError, match="drop or reweight rule"):
        run(0.8)
