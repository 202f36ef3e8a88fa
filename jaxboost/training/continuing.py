"""Checks that a fit can carry on from its `init_model`, and that what it promises will hold."""

import numpy as np

from jaxboost.data.rows import Rows
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.training.options import Options
from jaxboost.training.tree_options import interaction_sets, monotone_directions


def check_continues(previous: Model, loss: Loss, rows: Rows, options: Options) -> None:
    if (previous.linear is not None) != (options.base_learner == "linear"):
        raise ValueError("base_learner must be the one that init_model was trained with.")
    if (previous.n_outputs, previous.link) != (loss.n_outputs, loss.link):
        raise ValueError(
            f"init_model has {previous.n_outputs} outputs and link {previous.link!r}, but the loss "
            f"has {loss.n_outputs} and {loss.link!r}. Continue with a loss that matches."
        )
    if previous.needs_margin and rows.margin is None:
        raise ValueError(
            "init_model was fitted with a base_margin, so pass one here too (0 is allowed)."
        )
    if (directions := monotone_directions(options, previous.schema)) is not None:
        _check_monotone(previous, directions)
    if (sets := interaction_sets(options, previous.schema)) is not None:
        _check_interactions(previous, sets)


def _check_monotone(model: Model, directions: np.ndarray) -> None:
    """A tree is monotone if, at each constrained split, one side's leaves are all the lower."""
    forest = model.on_host().forest
    if forest.has_linear_leaves:
        raise ValueError(
            'monotone_constraints cannot hold for an init_model with base_learner="linear_tree".'
        )
    least, most = forest.shrunk_values(), forest.shrunk_values()
    for tree, first in enumerate(forest.offsets[:-1].tolist()):
        for s in reversed(range(forest.n_splits[tree])):
            left, right = first + tree + forest.parent[first + s], first + tree + s + 1
            feature = forest.feature[first + s]
            lower, upper = (left, right) if directions[feature] > 0 else (right, left)
            if directions[feature] and (most[lower] > least[upper]).any():
                raise ValueError(
                    f"monotone_constraints names {model.schema.labels[feature]!r}, but "
                    "init_model's trees do not obey it, so neither would the result. Train the "
                    "first model with the same constraints."
                )
            least[left] = np.minimum(least[left], least[right])
            most[left] = np.maximum(most[left], most[right])


def _check_interactions(model: Model, sets: np.ndarray) -> None:
    forest = model.forest
    for tree, first in enumerate(forest.offsets[:-1].tolist()):
        open_sets = [np.ones(len(sets), bool)]  # for each leaf, those that hold its whole path
        for split in range(first, first + forest.n_splits[tree]):
            feature, parent = forest.feature[split], forest.parent[split]
            open_sets[parent] = open_sets[parent] & sets[:, feature]
            open_sets.append(open_sets[parent])
            if not open_sets[parent].any():
                raise ValueError(
                    f"init_model's trees use {model.schema.labels[feature]!r} in a way that "
                    "interaction_constraints forbids. Train the first model with the same "
                    "constraints."
                )
