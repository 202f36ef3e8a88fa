"""`check_loss` finds what is there, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb

rng = np.random.default_rng(0)
Y = rng.normal(size=40)
BINARY, COUNTS = np.arange(40) % 2, rng.poisson(3, 40)
FLAT_KINK = {"kink", "flat curvature"}


def stable_logistic(y, f):
    return jnp.maximum(f, 0) - y * f + jnp.log1p(jnp.exp(-jnp.abs(f)))


CASES = {
    "squared": (lambda y, f: (y - f) ** 2, Y, set()),
    "logistic": (jb.losses.logistic(), BINARY, set()),
    "softmax": (jb.Loss(lambda y, f: jax.nn.logsumexp(f) - f[y], n_outputs=3), COUNTS % 3, set()),
    "absolute": (lambda y, f: jnp.abs(y - f), Y, FLAT_KINK),
    "elastic": (lambda y, f: (y - f) ** 2 + jnp.abs(y - f) / 10, Y, {"kink"}),
    "huber": (jb.losses.huber(), Y, {"flat curvature"}),
    "power": (lambda y, f: jnp.abs(y - f) ** 1.5, Y, {"infinite curvature"}),
    "cauchy": (lambda y, f: jnp.log1p((y - f) ** 2), Y, {"negative curvature", "overshoot"}),
    "log cosh": (lambda y, f: jnp.log(jnp.cosh(y - f)), Y, {"overflow", "overshoot"}),
    "poisson": (lambda y, f: jnp.exp(f) - y * f, COUNTS, {"overflow"}),
    "stable logistic": (stable_logistic, BINARY, {"wrong gradient"}),
    "zero-one": (lambda y, f: 1.0 * ((f > 0) != y), BINARY, {"jump", "no gradient"}),
}


@pytest.mark.parametrize(("loss", "y", "kinds"), CASES.values(), ids=CASES)
def test_findings(loss, y, kinds):
    report = jb.check_loss(loss, y)
    assert set(report.findings) == kinds
    assert all(f"- {kind}:" in str(report) for kind in kinds)
    assert ("newton" in report.methods) == (kinds <= {"overflow", "wrong gradient"})
    assert ("auto" in report.methods) == ("no gradient" not in kinds)


@pytest.mark.parametrize("y", [1e-9 * Y, 1e9 * Y, Y + 1e9], ids=["small", "large", "offset"])
def test_findings_do_not_depend_on_the_scale_of_y(y):
    assert not jb.check_loss(CASES["squared"][0], y).findings
    assert set(jb.check_loss(CASES["absolute"][0], y).findings) == FLAT_KINK


def test_says_where_a_kink_is_among_many_rows():
    report = jb.check_loss(lambda y, f: (y - f) ** 2 + jnp.abs(f - 1.25), np.tile(Y, 50))
    assert "at f = 1.25 for y = " in report.findings["kink"]


def test_tells_overflow_that_training_absorbs_from_overflow_that_it_meets():
    assert "as written" in jb.check_loss(*CASES["log cosh"][:2]).findings["overflow"]
    assert "as written" not in jb.check_loss(*CASES["poisson"][:2]).findings["overflow"]


def test_gradient_boosting_does_not_suit_a_loss_that_is_out_of_scale():
    assert "gradient" in jb.check_loss(CASES["absolute"][0], Y).methods
    assert "line_search" in jb.check_loss(CASES["absolute"][0], 1e6 * Y).unsuitable["gradient"]


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda y, f: -((y - f) ** 2), Y),
        (lambda y, f: y - f, Y),
        (jb.losses.logistic(), 0 * BINARY),
    ],
    ids=["wrong sign", "linear", "one class"],
)
def test_no_minimum(loss, y):
    report = jb.check_loss(loss, y)
    assert list(report.findings) == ["no minimum"] and report.f0 is None and not report.methods


def test_a_loss_that_saturates_can_be_trained_from_zero():
    report = jb.check_loss(lambda y, f: jax.nn.sigmoid((1 - 2 * y) * f), np.arange(40) % 4 == 0)
    assert "starts at 0" in report.findings["saturation"]
    assert report.f0 == 0 and "auto" in report.methods


def test_rows_that_never_stop_pulling():
    report = jb.check_loss(lambda y, f: jnp.where(y == 0, f**2, -2 * f), BINARY)
    assert "in 50% of the rows" in report.findings["linear rows"]


def test_natural_suits_a_loss_with_its_own_curvature():
    loss = jb.Loss(CASES["cauchy"][0], curvature=lambda y, f: 2.0)
    assert {"natural", "newton"} <= set(jb.check_loss(loss, Y).methods)


def test_learnt_parameters_and_dict_targets():
    def gaussian(y, f, log_scale):
        return ((y["value"] - f) / jnp.exp(log_scale)) ** 2 / 2 + log_scale

    report = jb.check_loss(jb.Loss(gaussian, params=0.0), {"value": Y})
    assert not report.findings and report.f0 == pytest.approx(Y.mean())


def test_a_batch_loss_that_ignores_shifts_has_a_minimum_and_curvature():
    loss = jb.Loss(lambda y, f: len(y) * jnp.var(y - f), over="batch")
    assert not jb.check_loss(loss, Y).findings


def test_kinks_between_the_rows_of_a_group():
    def hinge(y, f, mask):
        pairs = (y[:, None] > y) & mask[:, None] & mask
        return jnp.sum(pairs * jnp.maximum(0, 1 - (f[:, None] - f)))

    report = jb.check_loss(jb.Loss(hinge, over="group"), Y, group=np.arange(40) // 8)
    assert set(report.findings) == FLAT_KINK


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (lambda y, f: np.log(f), "jax.numpy"),
        (lambda y, f: f if f > y else y, "jnp.where"),
        (lambda y, f: jnp.stack([f, f]), "one number"),
        (jb.losses.poisson(), "poisson"),
    ],
)
def test_reports_what_fit_would_refuse(loss, advice):
    report = jb.check_loss(loss, Y)
    assert advice in report.findings["error"] and not report.methods


@pytest.mark.parametrize("y", [None, [], {}, [1, np.nan]])
def test_refuses_bad_targets(y):
    with pytest.raises(ValueError, match=r"^y "):
        jb.check_loss(CASES["squared"][0], y)
