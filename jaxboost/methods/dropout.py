"""What the rules about earlier rounds see, and DART, which is two such rules."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxboost.checks import check_number
from jaxboost.core.method import Method
from jaxboost.methods.named import as_method


@dataclasses.dataclass(frozen=True)
class Past:
    """This fit's rounds so far. `drop` and `reweight` get it between rounds, and run in NumPy.

    For `reweight`, the last of the rounds is the one just added.
    """

    weights: np.ndarray  # [rounds]: what multiplies each one's trees; at first learning_rate · ρ
    dropped: np.ndarray  # bool[rounds]: those that the round did not see; none yet for `drop`
    learning_rate: float
    settings: Mapping[str, np.ndarray]  # the method's
    diagnostics: Mapping[str, np.ndarray]  # of the round's step; none yet for `drop`
    rng: np.random.Generator  # follows `random_state` and the round


def dart(method: str | Method = "auto", drop_rate: float = 0.1, skip_drop: float = 0.5) -> Method:
    """Dropouts meet multiple additive regression trees (Rashmi and Gilad-Bachrach, 2015).

    A round is fitted without k of the earlier ones, each dropped with probability `drop_rate`.
    Then its trees are scaled by 1/(k + 1), and the dropped ones by k/(k + 1). With probability
    `skip_drop`, a round drops none.

    Example:
        >>> import jaxboost as jb
        >>> jb.methods.dart("newton", drop_rate=0.05).name
        'dart(newton)'
    """
    base = as_method(method)
    if base.drop is not None or base.reweight is not None:
        raise ValueError(f"dart needs a method that reweights no trees, but {base.name!r} does.")
    settings = {
        **(base.settings or {}),
        "drop_rate": check_number("drop_rate", drop_rate, 0, 1),
        "skip_drop": check_number("skip_drop", skip_drop, 0, 1),
    }
    return dataclasses.replace(
        base, drop=drop_at_random, reweight=normalise, settings=settings, name=f"dart({base.name})"
    )


def drop_at_random(past: Past) -> np.ndarray:
    skips = past.rng.random() < past.settings["skip_drop"]
    chosen = past.rng.random(len(past.weights)) < past.settings["drop_rate"]
    return chosen & (past.weights != 0) & ~skips


def normalise(past: Past) -> np.ndarray:
    k = past.dropped.sum()
    if past.weights[-1] == 0:  # the new trees were rejected, so nothing replaces the dropped ones
        return np.ones(len(past.weights))
    factors = np.where(past.dropped, k / (k + 1), 1)
    factors[-1] = 1 / (k + 1)
    return factors
