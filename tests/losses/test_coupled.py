"""Losses whose rows interact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import regression, table
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.data.groups import bucket_shapes
from jaxboost.data.rows import Rows
from jaxboost.training.initialize import initialize, new_runner


def pairwise(y, f, mask):
    gap = f[:, None] - f
    losses = jnp.maximum(-gap, 0) + jnp.log1p(jnp.exp(-jnp.abs(gap)))
    return jnp.sum(jnp.where((y[:, None] > y) & mask[:, None] & mask, losses, 0))


def centred(y, f):
    return 0.5 * jnp.sum((y - f - jnp.mean(y - f)) ** 2)


def derivatives(loss, y, f, **rows):
    with jax.enable_x64(True):
        rows = Rows.of(table(y), y, **rows)
        bound = initialize(loss, rows, np.dtype(float), new_runner(), init=0).bound
        g, h = jax.jit(lambda o, f: o.derivatives(f))(bound.objective, bound.put_scores(f[:, None]))
    return [np.asarray(part)[0, : len(y)] for part in (g, h)]


def test_group_derivatives_are_the_true_ones_even_where_scores_tie():
    rng = np.random.default_rng(0)
    group, y = rng.permutation(np.repeat([7, 3, 9], [1, 5, 40])), rng.normal(size=46)
    g, h = derivatives(
        jb.Loss(pairwise, over="group"), y, np.ones(46), group=group, sample_weight=group
    )
    order = np.sign(y[:, None] - y) * (group[:, None] == group)
    assert_allclose([g, h], [-group * order.sum(1) / 2, group * abs(order).sum(1) / 4], atol=1e-10)


@pytest.mark.parametrize(("n", "tolerance"), [(20, 1e-12), (2000, 0.03)])
def test_a_batch_gets_the_diagonal_and_not_the_row_sum(n, tolerance):
    y = np.random.default_rng(0).normal(size=n)
    assert_allclose(
        derivatives(jb.Loss(centred, over="batch"), y, 0 * y)[1], 1 - 1 / n, rtol=tolerance
    )


def test_one_long_group_does_not_pad_the_others():
    group = np.repeat(np.arange(5001), [4000] + [8] * 5000)
    assert (
        sum(count * length**2 for count, length in bucket_shapes([np.bincount(group)]).values())
        < 1.1 * 4000**2
    )


def test_groups_train_from_a_flat_start_and_log_the_mean_over_groups():
    X, y = regression()
    group = np.arange(len(y)) % 40
    model = jb.fit(jb.Loss(pairwise, over="group"), X, y, group=group, n_estimators=20)
    assert model.f0 == 0
    assert (np.diff(model.history["train_loss"]) < 0).all()
    f = model.predict(X)
    losses = [pairwise(y[group == k], f[group == k], np.ones(10, bool)) for k in range(40)]
    assert model.history["train_loss"][-1] == pytest.approx(np.mean(losses), rel=1e-5)

    sampled = jb.fit(
        jb.Loss(pairwise, over="group"), X, y, group=group, n_estimators=1, subsample=0.33
    )
    assert sampled.forest.weight.sum() == 13 * 10


def test_a_batch_loss_with_no_curvature_trains_at_any_scale():
    X, y = regression()
    model = jb.fit(jb.Loss(lambda y, f: jnp.abs(y - f).sum(), over="batch"), X, 1e6 * y)
    assert (np.diff(model.history["train_loss"]) <= 0).all()
    assert model.history["train_loss"][-1] == pytest.approx(
        np.mean(abs(1e6 * y - model.predict(X)))
    )
    assert model.history["train_loss"][-1] < 0.25e6


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (jb.Loss(pairwise, over="group"), {}, "needs group"),
        (jb.Loss(pairwise, over="group"), {"group": [2, 2]}, "np.repeat"),
        (
            jb.Loss(pairwise, over="group"),
            {"group": [0, 0, 1, 1], "sample_weight": [1, 2, 1, 1]},
            "whole groups",
        ),
        (jb.Loss(centred, over="batch"), {"sample_weight": [1, 2, 1, 1]}, "sample_weight"),
    ],
)
def test_bad_layouts_are_refused(loss, options, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(loss, *regression(4), **options)
