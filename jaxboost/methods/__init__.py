"""Boosting methods, and the public parts that they are made of."""

from jaxboost.core.criterion import Criterion
from jaxboost.core.grow import GrownTree
from jaxboost.core.learner import Leaves, joint_leaves
from jaxboost.core.method import Method, Proposal, Round, Step, full_step, search_step
from jaxboost.methods.design import Design
from jaxboost.methods.dropout import Past, dart
from jaxboost.methods.exact import exact_leaves
from jaxboost.methods.growing import TreeTask
from jaxboost.methods.linear import exact_line, newton_line, safe_line
from jaxboost.methods.named import NAMED, auto, gradient, hybrid, natural, newton, treeboost
from jaxboost.methods.safe import safe_leaves, safe_splits, safe_step
from jaxboost.methods.sampling import goss, mvs
from jaxboost.methods.symmetric import symmetric_tree
from jaxboost.methods.textbook import (
    gradient_leaves,
    gradient_splits,
    natural_gradient,
    newton_leaves,
    newton_splits,
    newton_step,
)

__all__ = [
    "NAMED",
    "Criterion",
    "Design",
    "GrownTree",
    "Leaves",
    "Method",
    "Past",
    "Proposal",
    "Round",
    "Step",
    "TreeTask",
    "auto",
    "dart",
    "exact_leaves",
    "exact_line",
    "full_step",
    "goss",
    "gradient",
    "gradient_leaves",
    "gradient_splits",
    "hybrid",
    "joint_leaves",
    "mvs",
    "natural",
    "natural_gradient",
    "newton",
    "newton_leaves",
    "newton_line",
    "newton_splits",
    "newton_step",
    "safe_leaves",
    "safe_line",
    "safe_splits",
    "safe_step",
    "search_step",
    "symmetric_tree",
    "treeboost",
]
