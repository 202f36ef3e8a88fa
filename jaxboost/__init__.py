"""Gradient-boosted trees for any loss that you can write in JAX."""

from typing import TYPE_CHECKING, Any

from jaxboost import links, losses, methods
from jaxboost.data.dataset import Dataset
from jaxboost.errors import TrainingError
from jaxboost.losses.loss import Loss
from jaxboost.methods import Method
from jaxboost.model.model import Model, load
from jaxboost.tools.cart import fit_cart
from jaxboost.tools.comparison.compare import compare
from jaxboost.tools.comparison.result import Comparison
from jaxboost.tools.diagnosis.check import check_loss
from jaxboost.tools.diagnosis.report import LossReport
from jaxboost.tools.plots.history import plot_history
from jaxboost.tools.plots.loss import plot_loss
from jaxboost.tools.plots.model import plot_importance, plot_tree
from jaxboost.tools.replay.replay import replay
from jaxboost.training.checkpoint import Checkpoint
from jaxboost.training.fit import fit

if TYPE_CHECKING:
    from jaxboost.tools.estimators import JaxBoostClassifier, JaxBoostRegressor

__all__ = [
    "Checkpoint",
    "Comparison",
    "Dataset",
    "JaxBoostClassifier",
    "JaxBoostRegressor",
    "Loss",
    "LossReport",
    "Method",
    "Model",
    "TrainingError",
    "check_loss",
    "compare",
    "fit",
    "fit_cart",
    "links",
    "load",
    "losses",
    "methods",
    "plot_history",
    "plot_importance",
    "plot_loss",
    "plot_tree",
    "replay",
]


def __getattr__(name: str) -> Any:
    """scikit-learn is slow to import, so the estimators load on first use."""
    if name in ("JaxBoostClassifier", "JaxBoostRegressor"):
        from jaxboost.tools import estimators

        return getattr(estimators, name)
    raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
