"""The kinds of trees that `autofit` tries. They differ widely, so that a blend of them gains."""

from collections.abc import Mapping

import numpy as np

from jaxboost.data.padding import padded_length
from jaxboost.data.sparse import SparseTable
from jaxboost.kernels.layout import TILE
from jaxboost.tools.selection.folds import fold_options
from jaxboost.tools.selection.search import Candidate, Search
from jaxboost.tools.selection.target_statistics import encoded_columns

SHALLOW = {"max_depth": 4, "min_samples_leaf": 5, "colsample_bynode": 0.5}
DEEP = {"max_depth": 8, "min_samples_leaf": 10, "colsample_bynode": 0.4}
SYMMETRIC = {"grow_policy": "symmetric", "min_samples_leaf": 1, "colsample_bynode": 0.5}
SUBSAMPLE = 0.8
MANY_OUTPUTS = 10  # past this, a tree for each output costs too much
SYMMETRIC_WORK = 300_000  # the most cuts × outputs × leaves, which is what a symmetric tree costs
FINE_BINS, COARSE_BINS = 64, 32


def first_candidates(search: Search) -> list[Candidate]:
    """Cheapest first."""
    if search.options.base_learner == "linear":
        return [Candidate({})]
    has_many = search.loss.n_outputs > MANY_OUTPUTS
    candidates = [
        _candidate(search, SHALLOW, vector_leaves=True, statistics=True),
        _candidate(search, DEEP, vector_leaves=has_many, statistics=False),
        _symmetric(search, FINE_BINS, 6, 6) or _symmetric(search, COARSE_BINS, 4, 6),
    ]
    return _distinct([x for x in candidates if x is not None]) or [Candidate({})]


def deeper_candidate(search: Search, best: Candidate) -> Candidate | None:
    """Deep symmetric trees are slow, so they are tried only where shallower ones won."""
    if best.options.get("grow_policy") != "symmetric" or "max_depth" in search.given:
        return None
    return _symmetric(search, COARSE_BINS, 7, 8)


def _symmetric(search: Search, max_bins: int, min_depth: int, max_depth: int) -> Candidate | None:
    """As deep as its cost allows: it scans every bin in every node, however few the rows."""
    if isinstance(search.data.rows.table, SparseTable):
        return None
    n_bins = search.sample.edges.n_bins.copy()
    has_order = ~search.schema.categorical
    has_order[encoded_columns(search.schema)] = True
    if "max_bins" not in search.fixed:
        n_bins[has_order] = np.minimum(n_bins[has_order], max_bins)
    cells = padded_length(int(np.sum(TILE * (n_bins // TILE + 1))))
    cuts = cells * (2 if search.sample.bins.has_missing else 1)
    depth = min(max_depth, int(np.log2(SYMMETRIC_WORK / cuts / search.loss.n_outputs)))
    if depth < min_depth:
        return None
    shape = SYMMETRIC | {"max_depth": depth, "max_bins": max_bins}
    return _candidate(search, shape, vector_leaves=True, statistics=True)


def _candidate(
    search: Search, shape: Mapping[str, object], vector_leaves: bool, statistics: bool
) -> Candidate | None:
    """Without what the user has fixed; or None if the rest cannot go with that."""
    loss, options = search.loss, dict(shape)
    if loss.over != "batch":
        options["subsample"] = SUBSAMPLE
    if vector_leaves and loss.n_outputs > 1:
        options["multi_strategy"] = "multi_output_tree"
    options = {name: x for name, x in options.items() if name not in search.fixed}
    try:
        fold_options("autofit", options | dict(search.given))
    except ValueError:
        return None
    # A statistic is no column of the table, which an earlier model or a leaf's slope would need.
    statistics &= search.options.init_model is None and search.options.base_learner == "tree"
    return Candidate(options, statistics and bool(encoded_columns(search.schema)))


def _distinct(candidates: list[Candidate]) -> list[Candidate]:
    return [x for i, x in enumerate(candidates) if x not in candidates[:i]]
