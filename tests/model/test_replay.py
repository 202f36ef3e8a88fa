"""Replay gives the model back, and its derivatives match finite differences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb

OPTIONS = {"n_estimators": 6, "max_depth": 4, "learning_rate": 0.3}


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def assert_reproduced(model, loss, X, y, atol=1e-9, **given):
    again = jb.replay(model, loss, X, y, **given)
    np.testing.assert_allclose(again.f0, model.f0, atol=atol)
    np.testing.assert_allclose(
        *(each.predict(X, raw=True, base_margin=0) for each in (again, model)), atol=atol
    )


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
    # On a kink, rounding steers the leaves' search, so only its tolerance of 3% of a step is promised.
    assert (
        abs(again.predict(X) - model.predict(X)).max()
        < 0.03 * abs(model.forest.shrunk_values()).max()
    )


def test_with_a_batch_loss_that_is_flat_in_f0(table):
    X, y = table[0][:200], table[1][:200]
    cox = jb.Loss(
        lambda y, f: jnp.sum(
            jax.nn.logsumexp(f, where=y >= y[:, None], b=jnp.ones((len(y), 1)), axis=1) - f
        ),
        over="batch",
    )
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
        return jnp.mean(
            (jb.replay(model, pseudo_huber(point["delta"]), X, **given).apply(X, base_margin=0) - y)
            ** 2
        )

    point = {
        "delta": 0.3,
        "y": y,
        "sample_weight": np.ones(len(y)),
        "base_margin": np.zeros(len(y)),
    }
    point |= {"reg_lambda": model.recipe.lambda_h[0], "learning_rate": 0.3}
    assert assert_derivatives_match(score, point) == pytest.approx(
        np.mean((model.predict(X) - y) ** 2), rel=1e-9
    )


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
    model = dataclasses.replace(
        regression.model, recipe=dataclasses.replace(regression.model.recipe, **recipe)
    )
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
