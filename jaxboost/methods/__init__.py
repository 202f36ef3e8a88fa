"""Boosting methods, and the public parts that they are made of."""

from jaxboost.methods.design import Design
from jaxboost.methods.linear import exact_line, newton_line, safe_line
from jaxboost.methods.protocol import Leaves, Method, Proposal, Round, Step, full_step
from jaxboost.methods.safe import safe_leaves, safe_splits, safe_step
from jaxboost.methods.searched import exact_leaves
from jaxboost.methods.textbook import (
    gradient_leaves,
    gradient_splits,
    natural_gradient,
    newton_leaves,
    newton_splits,
    newton_step,
)
from jaxboost.trees.criterion import Criterion

gradient = Method(gradient_splits, gradient_leaves, name="gradient")
hybrid = Method(
    gradient_splits, newton_leaves, line=newton_line, needs_curvature=True, name="hybrid"
)
newton = Method(newton_splits, newton_leaves, line=newton_line, needs_curvature=True, name="newton")
treeboost = Method(gradient_splits, exact_leaves, line=exact_line, name="treeboost")
natural = Method(gradient_splits, gradient_leaves, prepare=natural_gradient, name="natural")
auto = Method(safe_splits, safe_leaves, safe_step, line=safe_line, name="auto")

NAMED = {method.name: method for method in (auto, gradient, hybrid, newton, treeboost, natural)}

__all__ = [
    "NAMED",
    "Criterion",
    "Design",
    "Leaves",
    "Method",
    "Proposal",
    "Round",
    "Step",
    "auto",
    "exact_leaves",
    "full_step",
    "gradient",
    "gradient_leaves",
    "gradient_splits",
    "hybrid",
    "natural",
    "natural_gradient",
    "newton",
    "newton_leaves",
    "newton_splits",
    "newton_step",
    "safe_leaves",
    "safe_splits",
    "safe_step",
    "treeboost",
]
