"""The figure of a fit's history."""

from typing import TYPE_CHECKING

import numpy as np

from jaxboost.model.model import Model
from jaxboost.tools.plots.canvas import legend, literal, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOSSES = {"train_loss": "training", "valid_loss": "validation"}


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
    others = [key for key in history if key not in _LOSSES and len(np.unique(history[key])) > 1]
    figure, row = panels(1 + len(others))
    lines = {}
    for key, name in _LOSSES.items():
        if key in history:
            (lines[name],) = row[0].plot(rounds, history[key])
    legend(row[0], lines)
    for axes, key in zip(row[1:], others, strict=True):
        curves = history[key].reshape(len(rounds), -1)  # a diagnostic may be an array
        axes.plot(rounds, curves, color="C1" if key == "valid_metric" else "C0")
    for axes, name in zip(row, ["mean loss", *others], strict=True):
        axes.set(xlabel="round", ylabel=literal(name))
        if model.n_estimators < len(rounds):
            axes.axvline(model.n_estimators, color="gray", linestyle="--", linewidth=1)
    return figure
