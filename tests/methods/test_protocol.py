"""What a user's rules may return, and what they are told when they return something else."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import regression, softmax, squared
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.methods import Criterion, full_step, newton_leaves, newton_splits

X, Y = regression()


def fit(loss=squared, y=Y, options=None, **rules):
    method = dataclasses.replace(jb.methods.newton, **rules)
    return jb.fit(loss, X, y, method=method, **{"n_estimators": 2} | (options or {}))


def reporting(diagnostics):
    return lambda proposal: full_step(proposal)._replace(diagnostics=diagnostics(proposal.round))


def test_sums_take_any_rank_and_type_and_skip_the_padding():
    def diagnostics(round):
        return {
            "positive": round.mean(round.g > 0),
            "rows": round.sum(jnp.ones_like(round.g[0], jnp.int8)),
            "h": round.sum(round.h),
            "shares": round.mean(round.g < 0),
        }

    y = np.digitize(Y, [-1, 1])
    model = fit(softmax, y, {"hessian": "full"}, step=reporting(diagnostics))
    shares, history = np.bincount(y) / len(y), model.history
    assert_array_equal(history["rows"], [len(y)] * 2)
    assert_allclose(history["positive"][0], 1 - shares)
    assert_allclose(history["shares"], [shares] * 2)
    assert_allclose(history["h"][0], len(y) * (np.diag(shares) - np.outer(shares, shares)))


def test_a_vector_diagnostic_is_saved_whole(tmp_path):
    model = fit(step=reporting(lambda round: {"pair": jnp.array([round.index, 7])}))
    model.save(tmp_path / "model")
    assert_array_equal(jb.load(tmp_path / "model").history["pair"], [[0, 7], [1, 7]])


def test_a_criterion_is_broadcast_and_cast():
    loose = fit(split=lambda r: Criterion(r.g, jnp.ones((1, 1), int), 1), leaf=newton_leaves)
    assert_allclose(loose.predict(X), fit().predict(X), atol=1e-12)


def test_the_key_follows_the_seed_and_the_round():
    step = reporting(lambda round: {"draw": jax.random.uniform(round.key)})
    draws = [fit(options={"random_state": seed}, step=step).history["draw"] for seed in (0, 0, 1)]
    assert_array_equal(draws[0], draws[1])
    assert len(np.unique(draws)) == 4


def test_a_state_can_have_an_entry_for_each_row():
    def step(proposal):
        round = proposal.round
        diagnostics = {"moved": round.sum(round.state)}
        return full_step(proposal)._replace(state=abs(proposal.direction), diagnostics=diagnostics)

    model = fit(step=step, state=np.zeros_like, options={"learning_rate": 1})
    first = model.predict(X, n_estimators=1) - model.f0
    assert_allclose(model.history["moved"], [0, abs(first).sum()])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"split": lambda r: (r.g, r.h)}, "split rule must give a Criterion"),
        ({"split": lambda r: Criterion(r.g[0], r.h, 1)}, r"split rule.*\[outputs, rows\]"),
        ({"split": lambda r: Criterion(r.g, r.h[:, :9], 1)}, "split rule.*curvature"),
        ({"split": lambda r: Criterion(r.g[:, :9], r.h, 1)}, "split rule.*g for each row"),
        ({"split": lambda r: Criterion(1j * r.g, r.h, 1)}, "split rule.*real"),
        ({"split": lambda r: newton_splits(r)._replace(score=lambda G, C, n: G[:, None])}, "score"),
        ({"prepare": lambda r: r.g}, "prepare rule must give a Round"),
        ({"prepare": lambda r: dataclasses.replace(r, h=r.h[:, 1:])}, "prepare rule.*h like"),
        ({"leaf": lambda r, leaves: r.g}, r"leaf rule.*\[outputs, leaves\]"),
        ({"leaf": lambda r, leaves: None}, "leaf rule"),
        ({"leaf": lambda r, leaves: leaves.sum(r.g[:, :9])[0]}, "values to sum"),
        ({"leaf": lambda r, leaves: leaves.spread(r.g[0, :9])}, "leaves.spread"),
        ({"leaf": lambda r, leaves: r.sum(r.lambda_h)}, "last axis is the rows"),
        ({"step": lambda proposal: 1.0}, "step rule must give a Step"),
        ({"step": lambda p: full_step(p)._replace(state=1.0)}, "step rule.*state like the first"),
        (
            {"step": lambda p: full_step(p)._replace(state=jnp.ones(2)), "state": 1},
            "keep the shape",
        ),
        ({"step": lambda p: full_step(p)._replace(state=0.5), "state": np.int32(1)}, "as a float"),
        ({"step": reporting(lambda round: {"rho": 2.0})}, "diagnostic named 'rho'"),
        ({"step": reporting(lambda round: {"train_loss": 2.0})}, "named 'train_loss'"),
        ({"step": lambda p: p.take(jnp.ones(2))}, "step rule's rho"),
        ({"sample": lambda r: r.g[:, :9]}, "sample rule must give a multiplier for each row"),
        ({"grow": lambda task: None}, "grow rule must give a GrownTree"),
        ({"grow": lambda task: task.grow(features=[0])}, "grow rule must give features as a mask"),
        ({"grow": lambda task: task.grow()._replace(gain=1.0)}, "grow rule must give a tree and"),
        ({"settings": {"size": "large"}}, "settings must be named numbers"),
        ({"state": "text"}, "state must be a pytree of numbers"),
    ],
)
def test_a_rules_misuse_is_named(rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**rules)


def test_each_output_can_have_its_own_rho():
    y, rho = np.digitize(Y, [-1, 1]), np.array([2, 0, 0.5])
    options = {"n_estimators": 1, "eval_set": (X, y)}
    model = fit(softmax, y, options, step=lambda proposal: proposal.take(rho))
    plain = jb.fit(softmax, X, y, method="newton", n_estimators=1)
    moves = [own.predict(X, raw=True) - own.f0 for own in (model, plain)]
    assert_allclose(moves[0], rho * moves[1], atol=1e-12)
    assert_allclose(model.history["valid_loss"], model.history["train_loss"])
    assert_array_equal(model.history["output_rho"], [rho])


@pytest.mark.parametrize("base", [jb.methods.auto, jb.methods.treeboost])
def test_searched_leaves_follow_a_prepared_gradient(base):
    def prepare(round):
        return dataclasses.replace(round, g=jnp.clip(round.g, -0.5, 2))

    method = dataclasses.replace(base, prepare=prepare)
    model = jb.fit(squared, X, Y, method=method, n_estimators=1, reg_lambda=1)
    leaf, g = model.leaf_indices(X)[:, 0], np.clip(model.f0 - Y, -0.5, 2)
    assert_allclose(model.forest.value[:, 0], -np.bincount(leaf, g) / (np.bincount(leaf) + 1))


def test_a_grow_rule_can_prune_a_tree():
    def root_only(task):
        grown = task.grow()
        return grown._replace(tree=grown.tree._replace(n_splits=jnp.int32(1)))

    stumps = jb.fit(squared, X, Y, method="newton", n_estimators=2, max_depth=1)
    assert_allclose(fit(grow=root_only).predict(X), stumps.predict(X), atol=1e-12)
