import subprocess
import sys

import common
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from common import regression, squared
from scipy.sparse import csr_array
from scipy.special import expit, softmax

import jaxboost as jb
from jaxboost.tools.comparison.result import Trial


@pytest.fixture(autouse=True)
def _headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def trial(score, curve):
    return Trial(score, {"n_estimators": len(curve)}, np.array(curve, float), 0.5, ())


def legend_of(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_importing_jaxboost_leaves_matplotlib_alone():
    subprocess.run(
        [sys.executable, "-c", "import sys, jaxboost; sys.exit('matplotlib' in sys.modules)"],
        check=True,
    )


def test_a_comparison_shows_mean_curves_and_paired_differences():
    trials = {
        "a": [trial(1, [4, 2, 1]), trial(2, [6, 4])],
        "b": [trial(2, [5, 1e30]), trial(5, [5, 1e30])],
    }
    by_round, by_time, paired = (
        jb.Comparison(trials | {"c": [trial(np.nan, [])] * 2}, "loss").plot().axes
    )
    assert by_round.lines[0].get_xydata().tolist() == [[1, 5], [2, 3]]
    assert by_time.lines[0].get_xydata().tolist() == [[0.5, 5], [1, 3]]
    assert by_round.get_ylim()[1] < 10  # b's divergence is out of view
    assert [1, 3] in [list(line.get_xdata()) for line in paired.lines]
    assert [text.get_text() for text in paired.texts] == ["failed"]


def test_a_score_is_marked_and_framed_at_its_highest():
    trials = {"a": [trial(0.9, [0.5, 0.9, 0.8])], "b": [trial(0.6, [0.5, 0.6, -1e30])]}
    by_round, _, paired = jb.Comparison(trials, "r2_score", greater_is_better=True).plot().axes
    low, high = by_round.get_ylim()
    assert by_round.lines[0].get_markevery() == [1]
    assert 0 < low < 0.5 and 0.9 < high < 1
    assert [pytest.approx(0.3)] in [list(line.get_xdata()) for line in paired.lines]


def test_a_comparison_in_which_all_failed_still_draws():
    figure = jb.Comparison({"a": [trial(np.nan, [])]}, "loss").plot()
    figure.canvas.draw()
    assert [text.get_text() for text in figure.axes[2].texts] == ["failed"]


def test_labels_stay_text():
    figure = jb.Comparison(
        {label: [trial(1, [2, 1])] for label in ("_mine", r"$\oops$")}, "loss"
    ).plot()
    figure.canvas.draw()  # mathtext would refuse \oops
    assert legend_of(figure.axes[0]) == ["_mine", r"\$\oops\$"]


def test_history_shows_the_losses_and_the_round_kept():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(160, 3)), rng.normal(size=160)
    options = {"method": "newton", "eval_set": (X[120:], y[120:]), "early_stopping_rounds": 5}
    model = jb.fit(squared, X[:120], y[:120], **options)
    figure = jb.plot_history(model)
    train, valid, kept = figure.axes[0].lines
    np.testing.assert_array_equal(train.get_ydata(), model.history["train_loss"])
    np.testing.assert_array_equal(valid.get_ydata(), model.history["valid_loss"])
    assert kept.get_xdata()[0] == model.n_estimators
    assert "rho" not in [axes.get_ylabel() for axes in figure.axes]  # it is 1 throughout
    with pytest.raises(TypeError, match="must be a jb"):
        jb.plot_history(model.history)


def test_a_loss_is_drawn_with_its_derivatives():
    value, g, h = jb.plot_loss(lambda y, f: jnp.logaddexp(0, f) - y * f, [0, 1, 1]).axes
    f = value.lines[1].get_xdata()
    assert legend_of(value) == ["y = 0", "y = 1"]
    np.testing.assert_allclose([f[0], f[-1]], np.log(2) + np.array([-5, 5]))
    np.testing.assert_allclose(value.lines[1].get_ydata(), np.logaddexp(0, -f))
    np.testing.assert_allclose(g.lines[1].get_ydata(), expit(f) - 1)
    np.testing.assert_allclose(h.lines[1].get_ydata(), expit(f) * expit(-f))


@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_the_range_of_scores_follows_the_targets(scale):
    y = scale * np.array([3.0, 4.0, 8.0])
    f = jb.plot_loss(squared, y).axes[0].lines[0].get_xdata()
    assert -scale < f[0] < y.min() and y.max() < f[-1] < 11 * scale


def test_one_of_several_outputs_moves():
    g = jb.plot_loss(jb.losses.softmax(3), [0, 1, 2], output=2, scores=[-1, 0, 2]).axes[1]
    np.testing.assert_allclose(
        g.lines[0].get_ydata(), [softmax([0, 0, f])[2] for f in (-1, 0, 2)], atol=1e-9
    )


def test_a_loss_of_many_rows_is_refused():
    with pytest.raises(ValueError, match='over="batch"'):
        jb.plot_loss(jb.Loss(lambda y, f: jnp.var(y - f), over="batch"), [0.0, 1.0])


def test_partial_dependence_is_the_mean_prediction_with_margins_and_several_outputs():
    (X, y), margin = regression(), np.random.default_rng(0).normal(size=(400, 3))
    model = jb.fit(common.softmax, X, np.digitize(y, [0, 1]), base_margin=margin, n_estimators=3)
    figure = jb.plot_partial_dependence(model, X, [1, 0], base_margin=margin, points=4)
    assert legend_of(figure.axes[0]) == ["output 0", "output 1", "output 2"]
    for k, line in enumerate(figure.axes[1].lines):
        for value, mean in line.get_xydata():
            varied = np.column_stack([np.full(len(X), value), X[:, 1:]])
            assert mean == pytest.approx(model.predict(varied, base_margin=margin)[:, k].mean())
    with pytest.raises(ValueError, match="base_margin"):
        jb.plot_partial_dependence(model, X, 0)


def test_partial_dependence_on_a_sparse_matrix_is_that_on_the_dense_one():
    X, y = regression()
    X = X * (X > 0)
    model = jb.fit(squared, X, y, n_estimators=3)
    figures = (jb.plot_partial_dependence(model, own, 0) for own in (X, csr_array(X)))
    np.testing.assert_allclose(*(figure.axes[0].lines[0].get_xydata() for figure in figures))


def test_partial_dependence_on_categories_and_times():
    X, y = regression()
    when = np.datetime64("2020-01-01") + np.arange(400).astype("m8[D]")
    frame = pd.DataFrame({"sign": np.where(y > 0, "up", "down"), "when": when, "x": X[:, 0]})
    model = jb.fit(squared, frame, y, n_estimators=3)
    sign, time = jb.plot_partial_dependence(model, frame, ["sign", "when"]).axes
    assert [label.get_text() for label in sign.get_xticklabels()] == ["down", "up"]
    expected = [model.predict(frame.assign(sign=level)).mean() for level in ("down", "up")]
    np.testing.assert_allclose(sign.lines[0].get_ydata(), expected)
    assert np.isin(time.lines[0].get_xdata(), when).all()


def test_a_cross_validation_plots_each_fold_and_the_mean():
    result = jb.cv(squared, *regression(), folds=2, n_estimators=3, metric="r2")
    losses, metric = result.plot().axes
    assert (len(losses.lines), len(metric.lines)) == (6, 3)
    np.testing.assert_array_equal(metric.lines[-1].get_ydata(), result.history["valid_metric"])
