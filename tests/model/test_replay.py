"""Replay gives the model back, and its derivatives match finite differences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxboost as jb
from examples.methods.accelerated import accelerated
from examples.methods.regularised_newton import regularised_newton
from examples.methods.trboost import trboost

OPTIONS = {"n_estimators": 6, "max_depth": 4, "learning_rate": 0.3}


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def assert_reproduced(model, loss, X, y, atol=1e-9, **given):
    again = jb.replay(model, loss, X, y, **given)
    np.testing.assert_allclose(again.f0, model.f0, atol=atol)
    replayed, trained = (each.predict(X, raw=True, base_margin=0) for each in (again, model))
    np.testing.assert_allclose(replayed, trained, atol=atol)
    return again


def assert_derivatives_match(score, point, step=1e-6):
    """Along a random direction in each entry of the dict `point`. Returns the score there."""
    both, rng = jax.jit(jax.value_and_grad(score)), np.random.default_rng(0)
    point = jax.tree.map(np.asarray, point)
    result, gradient = both(point)
    for name, value in point.items():
        direction = rng.normal(size=value.shape)
        up, down = (both(point | {name: value + side * step * direction})[0] for side in (1, -1))
        difference = (up - down) / (2 * step)
        assert abs(difference) > 1e-5, name
        np.testing.assert_allclose(
            np.sum(gradient[name] * direction), difference, rtol=1e-5, err_msg=name
        )
    return result


@pytest.mark.parametrize("name", ["regression", "with_margin", "no_rounds", "no_splits", "binary"])
def test_replay_gives_the_model_back(request, name):
    model, loss, X, y, margin = request.getfixturevalue(name)
    assert_reproduced(model, loss, X, y, base_margin=margin)


@pytest.mark.parametrize("name", ["classes", "vector_leaves"])
def test_with_several_outputs(request, name):
    # Training stops f0's descent when the loss no longer falls, which leaves half of its digits.
    assert_reproduced(*request.getfixturevalue(name)[:4], atol=1e-6)


def test_in_float32(binary):
    with jax.enable_x64(False):
        assert_reproduced(*binary[:4], atol=1e-4)


def test_with_sampled_rows_and_weights_of_zero(regression):
    _, loss, X, y, _ = regression
    weight = np.where(np.arange(len(y)) % 50, np.linspace(0.5, 2, len(y)), 0)
    y = np.where(weight, y, np.nan)
    model = jb.fit(loss, X, y, sample_weight=weight, subsample=0.7, random_state=3, **OPTIONS)
    assert_reproduced(model, loss, X, y, sample_weight=weight)


def test_with_a_kinked_loss(table):
    loss = lambda y, f: jnp.abs(y - f)
    X, y = table[0][:-1], table[1][:-1]
    model = jb.fit(loss, X, y, **OPTIONS)
    again = jb.replay(model, loss, X, y)
    assert again.f0 == model.f0 == np.median(y)
    # On a kink, rounding steers the leaves' search, so only its tolerance of 3% is promised.
    tolerance = 0.03 * abs(model.forest.shrunk_values()).max()
    assert abs(again.predict(X) - model.predict(X)).max() < tolerance


def test_with_a_batch_loss_that_is_flat_in_f0(table):
    X, y = table[0][:200], table[1][:200]

    def partial_likelihood(y, f):
        at_risk = jax.nn.logsumexp(f, where=y >= y[:, None], b=jnp.ones((len(y), 1)), axis=1)
        return jnp.sum(at_risk - f)

    cox = jb.Loss(partial_likelihood, over="batch")
    assert_reproduced(jb.fit(cox, X, y, **OPTIONS), cox, X, y)


def test_other_numbers_give_the_leaves_of_the_formula(fit_like):
    model, loss, X, y, _ = fit_like(options={"n_estimators": 1})
    weight, y = np.linspace(0.1, 3, len(y)), y**2
    f0, leaf = np.average(y, weights=weight), np.unique(model.predict(X), return_inverse=True)[1]
    values = np.bincount(leaf, weight * (y - f0)) / (np.bincount(leaf, weight) + 7)
    again = jb.replay(
        model, loss, X, y, sample_weight=weight, reg_lambda=7, learning_rate=lambda r: 0.5
    )
    np.testing.assert_allclose(again.predict(X), f0 + 0.5 * values[leaf], atol=1e-12)


def pseudo_huber(delta):
    return lambda y, f: delta**2 * (jnp.sqrt(1 + ((y - f) / delta) ** 2) - 1)


@pytest.mark.parametrize("options", [{}, {"method": "treeboost", "line_search": True}], ids=str)
def test_derivatives_in_everything(table, options):
    X, y = table
    model = jb.fit(pseudo_huber(0.3), X, y, **OPTIONS, **options)

    def score(point):
        given = {name: value for name, value in point.items() if name != "delta"}
        again = jb.replay(model, pseudo_huber(point["delta"]), X, **given)
        return jnp.mean((again.apply(X, base_margin=0) - y) ** 2)

    point = {
        "delta": 0.3,
        "y": y,
        "sample_weight": np.ones(len(y)),
        "base_margin": np.zeros(len(y)),
        "reg_lambda": model.recipe.lambda_h[0],
        "learning_rate": 0.3,
    }
    trained = np.mean((model.predict(X) - y) ** 2)
    assert assert_derivatives_match(score, point) == pytest.approx(trained, rel=1e-9)


def test_derivatives_with_several_outputs_args_and_lambda_zero(classes):
    model, _, X, y, _ = classes

    def smoothed(y, f, share):
        return jax.nn.logsumexp(f) - (1 - share) * f[y] - share * f.mean()

    def score(point):
        loss = jb.Loss(smoothed, n_outputs=3, args={"share": point["share"]})
        again = jb.replay(
            model, loss, X, y, sample_weight=point["weight"], reg_lambda=point["lambda"]
        )
        return jnp.mean(again.apply(X)[np.arange(len(y)), y])

    assert_derivatives_match(score, {"share": 0.1, "weight": np.ones(len(y)), "lambda": 0.0})


def test_with_many_outputs_whose_h_is_estimated(table):
    X, y = table[0], np.digitize(table[1], [-0.5, 0.3, 1])
    loss, weight = jb.losses.softmax(4), np.where(np.arange(len(y)) % 50, 1.0, 0)
    model = jb.fit(loss, X, y, sample_weight=weight, **OPTIONS)

    def score(point):
        again = jb.replay(model, loss, X, y, sample_weight=weight * point["factor"])
        return jnp.mean(again.apply(X)[np.arange(len(y)), y])

    trained = np.mean(model.predict(X, raw=True)[np.arange(len(y)), y])
    replayed = assert_derivatives_match(score, {"factor": np.ones(len(y))})
    assert replayed == pytest.approx(trained, abs=1e-6)


def test_a_modified_method_must_be_passed_and_is_then_the_one_replayed(regression):
    _, loss, X, y, _ = regression
    halved = lambda round, leaves: jb.methods.newton_leaves(round, leaves) / 2
    method = dataclasses.replace(jb.methods.newton, leaf=halved)
    model = jb.fit(loss, X, y, method=method, **OPTIONS)
    with pytest.raises(ValueError, match="method=your_method"):
        jb.replay(model, loss, X, y)
    with pytest.raises(ValueError, match="trained with 'modified newton'"):
        jb.replay(model, loss, X, y, method="newton")
    assert_reproduced(model, loss, X, y, method=method)


def restarted(strength):
    """Momentum that follows the data, and so has derivatives of its own."""

    def step(proposal):
        taken, state = proposal.take(proposal.rho), proposal.round.state
        return taken._replace(state=state | {"m": jnp.tanh(-state["strength"] * taken.change)})

    state = {"strength": strength, "m": 0.0}
    rules = jb.methods.newton_splits, jb.methods.newton_leaves, step
    return jb.Method(*rules, state=state, momentum=lambda state: state["m"])


@pytest.mark.parametrize(
    ("make", "setting"), [(trboost, 0.1), (regularised_newton, 1.0), (restarted, 0.01)]
)
def test_derivatives_through_a_method_of_the_users(regression, make, setting):
    _, loss, X, y, _ = regression
    model = jb.fit(loss, X, y, method=make(setting), **OPTIONS)

    def score(point):
        method = make(point["setting"])
        again = jb.replay(model, loss, X, y, method=method, sample_weight=point["weight"])
        return jnp.mean((again.apply(X) - y) ** 2)

    replayed = assert_derivatives_match(score, {"setting": setting, "weight": np.ones(len(y))})
    assert replayed == pytest.approx(np.mean((model.predict(X) - y) ** 2), rel=1e-9)


def test_momentum_is_kept_round_by_round(regression):
    _, loss, X, y, _ = regression
    model = jb.fit(loss, X, y, method=accelerated(), **OPTIONS)
    again = assert_reproduced(model, loss, X, y, method=accelerated())
    stages = [list(each.staged_predict(X)) for each in (again, model)]
    np.testing.assert_allclose(*stages, atol=1e-9)


def test_a_frame_of_targets_is_read_by_name(regression):
    model, loss, X, y, _ = regression
    frame = pd.DataFrame({"other": -y, "value": y})
    assert_reproduced(model, lambda y, f: loss(y["value"], f), X, frame)


def test_targets_in_another_order_are_refused(regression):
    model, loss, X, y, _ = regression
    with pytest.raises(ValueError, match="in another order"):
        jb.replay(model, loss, X, pd.Series(y)[::-1])


def test_labels_out_of_range_are_refused_also_under_jit(classes):
    model, loss, X, y, _ = classes

    def score(weight, scale):
        scaled = jb.Loss(lambda y, f: scale * loss.fn(y, f), n_outputs=3)
        return jb.replay(model, scaled, X, y + 1, sample_weight=weight).apply(X).sum()

    for function in (score, jax.jit(score)):
        with pytest.raises(ValueError, match="out of range"):
            function(np.ones(len(y)), 2.0)


def test_a_missing_target_is_masked_by_a_traced_weight_of_zero(no_rounds):
    model, loss, X, y, _ = no_rounds
    gappy, weight = np.append(np.nan, y[1:]), np.append(0.0, np.ones(len(y) - 1))
    f0 = lambda weight: jb.replay(model, loss, X, gappy, sample_weight=weight).constant[0]
    both = jax.jit(jax.value_and_grad(f0))
    mean, slopes = both(weight)
    assert mean == pytest.approx(y[1:].mean(), rel=1e-12)
    np.testing.assert_allclose(slopes, weight * (y - mean) / weight.sum(), atol=1e-12)
    assert np.isnan(both(np.ones(len(y)))[0])


@pytest.mark.parametrize(
    ("recipe", "loss", "named"),
    [
        ({"first_round": 3}, {}, "init_model"),
        ({"monotone": True}, {}, "monotone_constraints"),
        ({"method": "custom"}, {}, r"jb\.Method"),
        ({"method": "natural"}, {}, "curvature"),
        ({"method": "treeboost"}, {"over": "batch"}, "treeboost"),
        ({}, {"over": "group"}, 'over="group"'),
        ({}, {"params": 1.0}, "params="),
        ({}, {"refresh": dict}, "refresh="),
        ({}, {"n_outputs": 2}, "n_outputs=2"),
    ],
)
def test_what_cannot_be_replayed_is_named(regression, recipe, loss, named):
    recipe = dataclasses.replace(regression.model.recipe, **recipe)
    model = dataclasses.replace(regression.model, recipe=recipe)
    with pytest.raises(ValueError, match=named):
        jb.replay(model, jb.Loss(regression.loss, **loss), regression.X, regression.y)


def test_linear_learners_are_refused(linear):
    with pytest.raises(ValueError, match='base_learner="linear"'):
        jb.replay(*linear[:4])


@pytest.mark.parametrize(
    "given",
    [
        {"y": np.full(600, np.nan)},
        {"y": np.ones(5)},
        {"sample_weight": -np.ones(600)},
        {"reg_lambda": -1},
        {"learning_rate": [1, 2]},
    ],
)
def test_bad_arguments_are_named(regression, given):
    with pytest.raises(ValueError, match=f"^{next(iter(given))} "):
        jb.replay(*regression[:3], **{"y": regression.y} | given)
