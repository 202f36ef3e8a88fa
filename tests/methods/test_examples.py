"""The example methods against their papers' formulas, written out in NumPy for stumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import softmax, squared

import jaxboost as jb
from examples.methods.accelerated import accelerated
from examples.methods.cyclic import cyclic
from examples.methods.fully_corrective import fully_corrective
from examples.methods.langevin import langevin
from examples.methods.regularised_newton import regularised_newton
from examples.methods.sketchboost import sketchboost
from examples.methods.trboost import trboost
from jaxboost.core.sampling import round_key

rng = np.random.default_rng(0)
X = rng.integers(12, size=(200, 3)).astype(float)
Y = 3 * np.sin(X[:, 0]) + X[:, 1] / 2 + rng.normal(size=len(X))
STUMPS = {"max_depth": 1, "min_samples_leaf": 1}


def best_stump(score, value):
    """Each row's value under the best cut; both rules take a node's row mask."""
    cuts = [column <= cut for column in X.T for cut in np.unique(column)[:-1]]
    left = max(cuts, key=lambda left: score(left) + score(~left))
    assert score(left) + score(~left) > score(left | ~left)
    return np.where(left, value(left), value(~left))


def charbonnier(y, f):
    return jnp.sqrt(1 + (f - y) ** 2) - 1


def regularised_newton_round(f, w, strength, floor):
    g, h = (f - Y) / np.hypot(1, f - Y), np.hypot(1, f - Y) ** -3
    damping = floor + np.sqrt(strength * np.sqrt(np.average(g**2, weights=w)))

    def value(node):
        return -(w * g)[node].sum() / ((w * h)[node].sum() + damping * w[node].sum())

    return f + best_stump(lambda node: -(w * g)[node].sum() * value(node), value)


@pytest.mark.parametrize(("strength", "floor", "weighted"), [(1, 1e-5, False), (0.2, 0.3, True)])
def test_regularised_newton_follows_the_formula(strength, floor, weighted):
    w = np.linspace(0.5, 3, len(Y)) if weighted else np.ones(len(Y))
    method = regularised_newton(strength, floor)
    model = jb.fit(
        charbonnier, X, Y, method=method, n_estimators=6, learning_rate=1, sample_weight=w, **STUMPS
    )
    f = np.full(len(Y), model.f0)
    for stage in model.staged_predict(X):
        f = regularised_newton_round(f, w, strength, floor)
        np.testing.assert_allclose(stage, f, rtol=1e-9)


def test_regularised_newton_converges_where_undamped_newton_diverges():
    options = {"n_estimators": 3, "learning_rate": 1, "max_depth": 4, "min_samples_leaf": 1}
    with pytest.warns(RuntimeWarning, match="training loss rose"):
        jb.fit(charbonnier, X, Y, method=regularised_newton(strength=0), **options)
    losses = jb.fit(
        charbonnier, X, Y, method=regularised_newton(), **options | {"n_estimators": 30}
    ).history
    assert (np.diff(losses["train_loss"]) < 0).all()


def test_regularised_newton_damps_the_diagonal_of_a_full_hessian():
    A, y = np.array([[2.0, 1.0], [1.0, 3.0]]), np.column_stack([Y, -2 * Y + X[:, 2]])
    loss = jb.Loss(lambda y, f: (f - y) @ A @ (f - y) / 2, n_outputs=2)
    method = regularised_newton(floor=0)
    model = jb.fit(
        loss, X, y, method=method, hessian="full", n_estimators=1, learning_rate=1, **STUMPS
    )
    g = (model.f0 - y) @ A
    damped = A + np.mean(np.sum(g**2, axis=1)) ** 0.25 * np.eye(2)
    moves, leaf = np.unique(model.predict(X) - model.f0, axis=0, return_inverse=True)
    np.testing.assert_allclose(
        moves, [-np.linalg.solve(damped, g[leaf == k].mean(0)) for k in (0, 1)], rtol=1e-9
    )


def cauchy(y, f):
    return jnp.log1p((f - y) ** 2)


def trboost_round(f, alpha, beta):
    """The proposed move, and the ratio of its actual fall to its predicted one."""
    r = f - Y
    g, h = 2 * r / (1 + r**2), 2 * (1 - r**2) / (1 + r**2) ** 2

    def value(node):
        return -g[node].sum() / (h[node].sum() + alpha * node.sum() + beta)

    move = best_stump(
        lambda node: -g[node].sum() * value(node) - h[node].sum() * value(node) ** 2 / 2, value
    )
    return move, np.sum(np.log1p((r + move) ** 2) - np.log1p(r**2)) / np.sum(
        g * move + h * move**2 / 2
    )


@pytest.mark.parametrize(("eta", "drops"), [(0.01, False), (0.5, True)])
def test_trboost_follows_the_formula(eta, drops):
    alpha, beta = 0.26, 0.1  # h is at least −1/4, so every H + αn is positive
    method = trboost(alpha, beta, eta, growth=1.2)
    model = jb.fit(cauchy, X, Y, method=method, n_estimators=15, learning_rate=1, **STUMPS)
    f, history = np.full(len(Y), model.f0), model.history
    for t, stage in enumerate(model.staged_predict(X)):
        move, ratio = trboost_round(f, alpha, beta)
        f = f + move * (ratio > eta)
        if not 0.9 < ratio < 1.1:
            alpha, beta = 1.2 * alpha, 1.2 * beta
        np.testing.assert_allclose(stage, f, rtol=1e-9)
        np.testing.assert_allclose(
            [history["ratio"][t], history["alpha"][t]], [ratio, alpha], rtol=1e-9
        )
    assert (history["rho"] == 0).any() == drops
    assert 1 < len(set(history["alpha"])) < 15


def accelerated_stages(rounds, rate):
    F = Q = np.full(len(Y), Y.mean())
    now = 0
    for _ in range(rounds):
        r = Y - Q
        tree = best_stump(
            lambda node, r=r: r[node].sum() ** 2 / node.sum(), lambda node, r=r: r[node].mean()
        )
        following = (1 + np.sqrt(1 + 4 * now**2)) / 2
        c, new = (1 - now) / following, Q + rate * tree
        F, Q, now = new, (1 - c) * new + c * F, following
        yield F


def fit_accelerated(y_valid, **options):
    return jb.fit(
        squared,
        X,
        Y,
        method=accelerated(),
        reg_lambda=0,
        eval_set=(X, y_valid),
        **STUMPS,
        **options,
    )


def test_accelerated_follows_the_recursion_at_every_stage():
    model, expected = (
        fit_accelerated(Y, n_estimators=20),
        np.array(list(accelerated_stages(20, 0.1))),
    )
    np.testing.assert_allclose(list(model.staged_predict(X)), expected, rtol=1e-9)
    np.testing.assert_allclose(
        [model.predict(X, n_estimators=t + 1) for t in range(20)], expected, rtol=1e-9
    )
    for key in ("train_loss", "valid_loss"):
        np.testing.assert_allclose(model.history[key], squared(Y, expected).mean(1), rtol=1e-9)


def test_accelerated_is_cut_back_to_its_best_round():
    expected = list(accelerated_stages(8, 0.1))[-1]
    model = fit_accelerated(expected, early_stopping_rounds=5)
    assert (model.n_estimators, len(model.history["rho"])) == (8, 13)
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-9)


def newton_stump(g, h):
    def value(node):
        return -g[node].sum() / (h[node].sum() + 1)

    return best_stump(lambda node: -g[node].sum() * value(node), value)


def test_fully_corrective_boosting_refits_every_trees_weight():
    options = {"n_estimators": 6, "reg_lambda": 1, **STUMPS}
    model = jb.fit(squared, X, Y, method=fully_corrective(8), **options)
    f, trees = np.full(len(Y), model.f0), []
    for stage in model.staged_predict(X):
        trees.append(newton_stump(f - Y, np.ones(len(Y))))
        weights = np.linalg.lstsq(np.transpose(trees), Y - model.f0)[0]
        f = model.f0 + weights @ trees
        np.testing.assert_allclose(stage, f, atol=1e-8)


def test_langevin_boosting_shrinks_the_model_and_adds_noise_of_the_right_size():
    options = {"learning_rate": 0.5, "reg_lambda": 1, **STUMPS}
    model = jb.fit(squared, X, Y, method=langevin(1e30, gamma=0.2), n_estimators=6, **options)
    f = np.zeros(len(Y))
    for r, stage in enumerate(model.staged_predict(X)):
        f = (1 - 0.2 * 0.5) * f + 0.5 * newton_stump(model.f0 + f - Y, np.ones(len(Y)))
        np.testing.assert_allclose(stage, model.f0 + f, atol=1e-9)
        np.testing.assert_allclose(model.history["train_loss"][r], squared(Y, stage).mean())

    # With no splits and y = 0, a round is f ← (1 − ε)·f + noise of variance 2ε/β.
    options |= {"reg_lambda": 0, "gamma": 1e30, "n_estimators": 500, "init": 1}
    model = jb.fit(squared, X, 0 * Y, method=langevin(100, gamma=0), **options)
    f = np.array([stage[0] for stage in model.staged_predict(X[:1])])
    assert np.var(f[1:] - 0.5 * f[:-1]) == pytest.approx(2 * 0.5 / 100, rel=0.2)


def test_cyclic_boosting_fits_each_feature_in_turn():
    method = cyclic(jb.methods.newton, max_depth=1)
    model = jb.fit(squared, X, Y, method=method, n_estimators=7, reg_lambda=1, min_samples_leaf=1)
    f = np.full(len(Y), model.f0)
    for r, stage in enumerate(model.staged_predict(X)):
        sides = [(X[:, r % 3] > cut).astype(int) for cut in range(11)]
        trees = [(np.bincount(x, Y - f) / (np.bincount(x) + 1))[x] for x in sides]
        f = f + 0.1 * max(trees, key=lambda tree: tree @ (Y - f))
        np.testing.assert_allclose(stage, f, atol=1e-12)


def test_sketchboost_splits_on_projected_gradients_and_fits_leaves_on_all():
    y = np.digitize(Y, np.quantile(Y, [0.3, 0.7]))
    options = {"multi_strategy": "multi_output_tree", "reg_lambda": 1, "n_estimators": 4, **STUMPS}
    model = jb.fit(softmax, X, y, method=sketchboost(k=2), **options)
    f = np.tile(model.f0, (len(y), 1))
    for r, stage in enumerate(model.staged_predict(X, raw=True)):
        with jax.enable_x64(True):
            projection = np.asarray(jax.random.normal(round_key(0, r), (2, 3))) / np.sqrt(2)
        p = np.exp(f) / np.exp(f).sum(1, keepdims=True)
        g, h = p - np.eye(3)[y], p * (1 - p)
        sketch = g @ projection.T
        side = best_stump(
            lambda node, sketch=sketch: np.sum(sketch[node].sum(0) ** 2) / (node.sum() + 1),
            lambda node: node[0],
        )
        for node in (side, ~side):
            f[node] -= 0.1 * g[node].sum(0) / (h[node].sum(0) + 1)
        np.testing.assert_allclose(stage, f, atol=1e-10)
