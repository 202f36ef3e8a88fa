"""Gradient-boosted trees for any loss that you can write in JAX.

Names are imported on first use, so that loading a model and predicting never import JAX.
"""

import importlib
from typing import TYPE_CHECKING

from jaxboost import forking  # noqa: F401  (it must be imported before any fork)

if TYPE_CHECKING:
    from jaxboost import links, losses, methods
    from jaxboost.errors import TrainingError
    from jaxboost.losses.loss import Loss
    from jaxboost.methods import Method
    from jaxboost.model.model import Model, load
    from jaxboost.tools.cart import fit_cart
    from jaxboost.tools.comparison.compare import compare
    from jaxboost.tools.comparison.result import Comparison
    from jaxboost.tools.diagnosis.check import check_loss
    from jaxboost.tools.diagnosis.report import LossReport
    from jaxboost.tools.estimators.classifier import JaxBoostClassifier
    from jaxboost.tools.estimators.regressor import JaxBoostRegressor
    from jaxboost.tools.plots.dependence import plot_partial_dependence
    from jaxboost.tools.plots.history import plot_history
    from jaxboost.tools.plots.loss import plot_loss
    from jaxboost.tools.plots.model import plot_importance, plot_tree
    from jaxboost.tools.replay.replay import replay
    from jaxboost.tools.selection.autofit import autofit
    from jaxboost.tools.selection.cv import CrossValidation, cv
    from jaxboost.tools.selection.evaluate import evaluate
    from jaxboost.training.checkpoint import Checkpoint
    from jaxboost.training.dataset import Dataset
    from jaxboost.training.fit import fit
    from jaxboost.training.metrics import Metric

# A new public name goes in three places: above for editors, here, and in `__all__`.
_SUBMODULES = ("links", "losses", "methods")
_MODULE_OF = {
    "Checkpoint": "training.checkpoint",
    "Comparison": "tools.comparison.result",
    "CrossValidation": "tools.selection.cv",
    "Dataset": "training.dataset",
    "JaxBoostClassifier": "tools.estimators.classifier",
    "JaxBoostRegressor": "tools.estimators.regressor",
    "Loss": "losses.loss",
    "LossReport": "tools.diagnosis.report",
    "Method": "methods",
    "Metric": "training.metrics",
    "Model": "model.model",
    "TrainingError": "errors",
    "autofit": "tools.selection.autofit",
    "check_loss": "tools.diagnosis.check",
    "compare": "tools.comparison.compare",
    "cv": "tools.selection.cv",
    "evaluate": "tools.selection.evaluate",
    "fit": "training.fit",
    "fit_cart": "tools.cart",
    "load": "model.model",
    "plot_history": "tools.plots.history",
    "plot_importance": "tools.plots.model",
    "plot_loss": "tools.plots.loss",
    "plot_partial_dependence": "tools.plots.dependence",
    "plot_tree": "tools.plots.model",
    "replay": "tools.replay.replay",
}

__all__ = [
    "Checkpoint",
    "Comparison",
    "CrossValidation",
    "Dataset",
    "JaxBoostClassifier",
    "JaxBoostRegressor",
    "Loss",
    "LossReport",
    "Method",
    "Metric",
    "Model",
    "TrainingError",
    "autofit",
    "check_loss",
    "compare",
    "cv",
    "evaluate",
    "fit",
    "fit_cart",
    "links",
    "load",
    "losses",
    "methods",
    "plot_history",
    "plot_importance",
    "plot_loss",
    "plot_partial_dependence",
    "plot_tree",
    "replay",
]


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"jaxboost.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxboost.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
