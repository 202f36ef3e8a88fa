"""The standard losses: their formulas, domains and tails, and what their fits predict."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

import jaxboost as jb
from jaxboost import losses

rng = np.random.default_rng(0)
N = 4000
X, X_TEST = rng.uniform(-1, 1, (2, N, 3))
REAL, SCORES = rng.normal(0, 2, (2, 50))
COUNTS, BITS = rng.poisson(2, 50), rng.integers(0, 2, 50)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def row_losses(loss, y, f):
    return np.asarray(jax.jit(jax.vmap(lambda y, f: loss.fn(y, f, **loss.args or {})))(y, f))


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        (losses.squared(), REAL, (REAL - SCORES) ** 2 / 2),
        (losses.absolute(), REAL, abs(REAL - SCORES)),
        (losses.huber(), REAL, special.huber(1, REAL - SCORES)),
        (losses.huber(2.5), REAL, special.huber(2.5, REAL - SCORES)),
        (losses.quantile(0.9), REAL, (REAL - SCORES) * (0.9 - (REAL < SCORES))),
        (losses.logistic(), BITS, -stats.bernoulli.logpmf(BITS, special.expit(SCORES))),
        (
            losses.logistic(),
            special.expit(REAL),
            np.logaddexp(SCORES, 0) - special.expit(REAL) * SCORES,
        ),
        (losses.exponential(), BITS, np.exp(np.where(BITS, -SCORES, SCORES) / 2)),
        (
            losses.poisson(),
            COUNTS,
            -stats.poisson.logpmf(COUNTS, np.exp(SCORES)) - special.gammaln(COUNTS + 1),
        ),
        (losses.gamma(), abs(REAL), -stats.expon.logpdf(abs(REAL), scale=np.exp(SCORES))),
    ],
)
def test_scalar_formulas(x64, loss, y, expected):
    np.testing.assert_allclose(row_losses(loss, y, SCORES), expected, 1e-10)


@pytest.mark.parametrize("power", [1.1, 1.5, 1.9])
def test_tweedie_is_half_the_deviance_up_to_a_constant(x64, power):
    ours = [row_losses(losses.tweedie(power), COUNTS, f).mean() for f in (SCORES, REAL)]
    theirs = [metrics.mean_tweedie_deviance(COUNTS, np.exp(f), power=power) for f in (SCORES, REAL)]
    np.testing.assert_allclose(2 * np.diff(ours), np.diff(theirs))


def test_vector_formulas(x64):
    f = np.column_stack([SCORES, REAL[::-1] / 2])
    np.testing.assert_allclose(
        row_losses(losses.normal(), REAL, f), -stats.norm.logpdf(REAL, f[:, 0], np.exp(f[:, 1]))
    )
    for labels in (BITS, BITS.astype(float)):
        np.testing.assert_allclose(
            row_losses(losses.softmax(2), labels, f), -special.log_softmax(f, 1)[range(50), BITS]
        )


def test_the_normal_curvature_is_the_expected_hessian(x64):
    loss, f = losses.normal(), jnp.array([1.0, 0.4])
    z, weights = special.roots_hermitenorm(5)
    hessians = jax.vmap(jax.hessian(loss.fn, 1), (0, None))(f[0] + jnp.exp(f[1]) * z, f)
    np.testing.assert_allclose(
        np.average(hessians, 0, weights), np.diag(loss.curvature(0.0, f)), atol=1e-12
    )


@pytest.mark.parametrize(("n", "scale"), [(1, 1), (49, 1), (50, 2000)])
def test_cox_is_breslows_likelihood_with_ties_and_weights(x64, n, scale):
    time, event, weight, f = COUNTS[:n], BITS[:n], 1 + abs(REAL[:n]), scale * SCORES[:n]
    risk = np.array([special.logsumexp(f[time >= t], b=weight[time >= t]) for t in time])
    y = {"time": time, "event": event, "weight": weight}
    value, gradient = jax.jit(jax.value_and_grad(losses.cox().fn, 1))(y, f)
    assert value == pytest.approx(weight * event @ (risk - f), abs=1e-9)
    assert np.isfinite(gradient).all() and gradient.sum() == pytest.approx(0, abs=1e-8)


def test_lambdarank_weighs_pairs_by_the_ndcg_of_a_swap_and_ignores_padding(x64):
    y, f = np.array([1, 3, 0, 2]), SCORES[:4]

    def cost(i, j):
        swapped = np.where(y == y[i], y[j], np.where(y == y[j], y[i], y))
        return 1 - metrics.ndcg_score([2.0**y - 1], [swapped])

    pairs = [(i, j) for i, j in itertools.permutations(range(4), 2) if y[i] > y[j]]
    expected = sum(cost(i, j) * np.logaddexp(f[j] - f[i], 0) for i, j in pairs)
    assert losses.lambdarank().fn(np.r_[y, 9, 0], SCORES[:6], np.arange(6) < 4) == pytest.approx(
        expected
    )


def test_lambdarank_ignores_row_order_and_groups_with_nothing_to_rank(x64):
    loss, mask = jax.jit(losses.lambdarank().fn), np.ones(50, bool)
    assert loss(COUNTS, SCORES, mask) == pytest.approx(loss(COUNTS[::-1], SCORES[::-1], mask))
    assert (
        loss(0 * COUNTS, SCORES, mask)
        == loss(0 * COUNTS + 2, SCORES, mask)
        == loss(COUNTS, SCORES, ~mask)
        == 0
    )
    assert np.isfinite(loss(1000 * COUNTS, SCORES, mask))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "loss",
    [
        *(
            make()
            for make in (
                losses.huber,
                losses.logistic,
                losses.exponential,
                losses.poisson,
                losses.gamma,
            )
        ),
        *(losses.tweedie(), losses.normal(), losses.softmax(2), losses.quantile([0.1, 0.9])),
    ],
)
def test_values_and_derivatives_are_finite_at_extreme_scores(x64, loss, dtype):
    def everything(y, f):
        def row(f):
            return loss.fn(y, f if loss.n_outputs > 1 else f[0], **loss.args or {})

        return row(f), jax.grad(row)(f), jax.hessian(row)(f)

    cases = np.array(
        list(itertools.product([0, 1], *[[-1e4, -100, 0, 100, 1e4]] * loss.n_outputs)), dtype
    )
    assert all(
        np.isfinite(part).all() for part in jax.jit(jax.vmap(everything))(cases[:, 0], cases[:, 1:])
    )


def test_logistic_keeps_the_gradient_of_a_well_fitted_row():
    slope = jax.grad(losses.logistic().fn, 1)
    assert -slope(1, 40.0) == slope(0, -40.0) == pytest.approx(np.exp(-40), rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (losses.squared(), [[1.0, 2.0], [3.0, 4.0]], "one number per row"),
        (losses.absolute(), {"a": [1.0, 2.0]}, "one number per row"),
        (losses.logistic(), [-1, 1], "0 or 1.*row 0 is -1"),
        (losses.logistic(), [1, 2], "0 or 1.*row 1 is 2"),
        (losses.exponential(), [0.5, 1], "labels from 0 to 1"),
        (losses.softmax(3), [1, 3], "labels from 0 to 2"),
        (losses.softmax(3), [0, 1.5], "whole-number"),
        (losses.poisson(), [1, -1], "non-negative"),
        (losses.gamma(), [1, 0], "positive"),
        (losses.tweedie(), [1, -0.1], "non-negative"),
        (losses.lambdarank(), [1, -1], "non-negative"),
        (losses.cox(), [1, 2], '"time".*"event"'),
        (losses.cox(), {"time": [1, 2], "status": [1, 0]}, "status"),
        (losses.cox(), {"time": [1, -2], "event": [1, 0]}, "time.*non-negative"),
        (losses.cox(), {"time": [1, 2], "event": [1, 2]}, "event.*0 to 1"),
        (losses.cox(), {"time": [1, 2], "event": [0, 0]}, "at least one event"),
    ],
)
def test_targets_outside_the_domain_are_refused(loss, y, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(loss, [[0], [1]], y, group=[0, 0] if loss.over == "group" else None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.huber(0), "delta"),
        (lambda: losses.huber(quantile=1.5), "quantile"),
        (lambda: losses.huber(1, quantile=0.9), "not both"),
        (lambda: losses.quantile(1), "between 0 and 1"),
        (lambda: losses.quantile([0.9, 0.1]), "increasing"),
        (lambda: losses.quantile([]), "increasing"),
        (lambda: losses.softmax(1), "n_classes"),
        (lambda: losses.tweedie(2), "between 1 and 2"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_friedmans_delta_is_a_weighted_quantile_that_is_never_zero(x64):
    def delta(level, y, w):
        return losses.huber(quantile=level).refresh(
            jnp.asarray(y), jnp.zeros(len(y)), jnp.asarray(w)
        )["delta"]

    for level in (0.3, 0.9, 1):
        assert delta(level, REAL, COUNTS) == np.quantile(
            abs(REAL), level, weights=COUNTS, method="inverted_cdf"
        )
    assert delta(0.5, [0.0, 0.0, 0.0, 2.0, 5.0], np.ones(5)) == 2


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (losses.logistic(), BITS),
        (losses.exponential(), BITS),
        (losses.poisson(), COUNTS),
        (losses.gamma(), abs(REAL)),
        (losses.tweedie(), COUNTS),
    ],
)
def test_the_link_turns_the_best_score_into_the_mean(x64, loss, y):
    best = special.logit(y.mean()) if loss.link == "sigmoid" else np.log(y.mean())
    assert jb.links.apply(loss.link, best) == pytest.approx(y.mean())
    assert jax.grad(lambda f: loss.fn(y, f, **loss.args or {}).mean())(best) == pytest.approx(
        0, abs=1e-12
    )


@pytest.mark.parametrize("scale", [1e-4, 1, 1e5])
def test_a_list_of_quantiles_is_calibrated_and_never_crosses(scale):
    noise = np.random.default_rng(1).normal(size=(2, N))
    y, y_test = (
        scale * (5 * x[:, 0] + (1.2 + x[:, 1]) * e) for x, e in zip((X, X_TEST), noise, strict=True)
    )
    levels = [0.1, 0.5, 0.52, 0.9]
    quantiles = jb.fit(losses.quantile(levels), X, y, max_depth=2).predict(X_TEST)
    assert (np.diff(quantiles) >= 0).all()
    np.testing.assert_allclose((y_test[:, None] <= quantiles).mean(0), levels, atol=0.03)


def test_friedmans_huber_ignores_outliers_at_any_scale():
    y = X[:, 0] + 0.1 * np.random.default_rng(1).standard_cauchy(N)
    small, large = (
        jb.fit(losses.huber(quantile=0.8), X, s * y, max_depth=2).predict(X_TEST) / s
        for s in (1, 2**20)
    )
    assert abs(small - X_TEST[:, 0]).mean() < 0.05
    np.testing.assert_allclose(small, large, atol=1e-6)


def test_lambdarank_does_not_stall_on_ties_or_noisy_labels():
    y = np.clip(np.round(X[:, 0] + X[:, 1] + np.random.default_rng(1).normal(1, 1, N)), 0, 4)
    model = jb.fit(losses.lambdarank(), X, y, group=np.arange(N) // 20, max_depth=2)
    assert (np.diff(model.history["train_loss"]) < 0).all()
    assert stats.spearmanr(model.predict(X_TEST), X_TEST[:, 0] + X_TEST[:, 1]).statistic > 0.9


@pytest.mark.parametrize("scale", [0.3, 1.0, 40.0])
def test_a_learnt_noise_scale_is_within_seven_percent(scale):
    def normal(y, f, log_scale):
        return log_scale + 0.5 * ((y - f) * jnp.exp(-log_scale)) ** 2

    y = np.random.default_rng(1).normal(2 * X[:, 0] + np.sin(3 * X[:, 1]), scale)
    model = jb.fit(jb.Loss(normal, params=0.0), X, y, max_depth=2)
    assert np.exp(model.loss_params) == pytest.approx(scale, rel=0.07)
