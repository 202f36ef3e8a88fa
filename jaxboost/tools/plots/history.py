"""Figures of the history of a fit, and of a cross-validation."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxboost.model.model import Model
from jaxboost.tools.plots.canvas import legend, literal, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_LABELS = {"train_loss": "training", "valid_loss": "validation"}


def plot_history(model: Model) -> "Figure":
    """The losses by round, and a panel for each other entry of `model.history` that varies.

    A dashed line marks the last round kept, if early stopping cut the model back.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jb.Model, as fit returns; got {type(model).__name__}.")
    history = model.history
    if not len(history.get("train_loss", ())):
        raise ValueError("This model has no history to plot, since it ran no rounds.")
    rounds = np.arange(1, len(history["train_loss"]) + 1)
    losses = [key for key in history if key.endswith("_loss") and history[key].ndim == 1]
    others = [key for key in history if key not in losses and len(np.unique(history[key])) > 1]
    figure, row = panels(1 + len(others))
    lines = {}
    for key in losses:
        label = _LABELS.get(key, key.removesuffix("_loss"))
        (lines[label],) = row[0].plot(rounds, history[key])
    legend(row[0], lines)
    for axes, key in zip(row[1:], others, strict=True):
        curves = history[key].reshape(len(rounds), -1)  # a diagnostic may be an array
        axes.plot(rounds, curves, color="C1" if key == "valid_metric" else "C0")
    for axes, name in zip(row, ["mean loss", *others], strict=True):
        axes.set(xlabel="round", ylabel=literal(name))
        if model.n_estimators < len(rounds):
            axes.axvline(model.n_estimators, color="gray", linestyle="--", linewidth=1)
    return figure


def plot_folds(models: Sequence[Model], means: Mapping[str, np.ndarray]) -> "Figure":
    """Thin lines for the folds and thick ones for their means: the losses, then each metric."""
    metrics = [key for key in means if key.startswith("valid_") and key not in _LABELS]
    figure, row = panels(1 + len(metrics))
    rounds = np.arange(1, len(means["train_loss"]) + 1)

    def draw(axes: "Axes", key: str, colour: str) -> "Line2D":
        for model in models:
            axes.plot(rounds, model.history[key], color=colour, linewidth=0.7, alpha=0.35)
        return axes.plot(rounds, means[key], color=colour, linewidth=2)[0]

    colours = dict(zip(_LABELS, ("C0", "C1"), strict=True))
    legend(row[0], {label: draw(row[0], key, colours[key]) for key, label in _LABELS.items()})
    for axes, key in zip(row[1:], metrics, strict=True):
        draw(axes, key, "C1")
    for axes, name in zip(row, ["mean loss", *metrics], strict=True):
        axes.set(xlabel="round", ylabel=literal(name))
        if models[0].n_estimators < len(rounds):
            axes.axvline(models[0].n_estimators, color="gray", linestyle="--", linewidth=1)
    return figure
