"""Any loss and any table in, one model out."""

import dataclasses
import json
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array
from tqdm.auto import tqdm

from jaxboost.checks import check_number
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.tools.selection.blend import average, blend_weights
from jaxboost.tools.selection.candidates import deeper_candidate, first_candidates
from jaxboost.tools.selection.data import SplittableData
from jaxboost.tools.selection.folds import fold_options
from jaxboost.tools.selection.scorer import Scorer
from jaxboost.tools.selection.search import Candidate, Search, Trained
from jaxboost.tools.selection.splits import Fold, count_units, random_folds
from jaxboost.training.fit import own_devices
from jaxboost.training.loop import progress_bar

FOLDS = 4
FINALISTS = 2
SURE_ROWS = 1000  # with so many held out, a candidate that the blend has no use for is dropped
TRIAL = {"learning_rate": 0.15, "n_estimators": 400, "early_stopping_rounds": 20}
FINAL = {"n_estimators": 1500, "early_stopping_rounds": 40}
AIM_ROUNDS = 300  # the final rate spreads a trial's best total step over this many
RATES = 0.03, 0.15  # its bounds
RATES_FOR_FIXED_ROUNDS = 0.001, 0.5


class Blend(NamedTuple):
    members: list[Trained]
    weights: np.ndarray
    cost: float  # on the held-out rows

    @property
    def n_folds(self) -> int:
        return len(self.members[0].models)


def autofit(
    loss: Loss | Callable[..., Array],
    X: object,
    y: object = None,
    *,
    time_limit: float | None = None,
    **options: object,
) -> Model:
    """Choose the rounds, rate, tree shape and sampling on these rows alone, and train.

    It tries a few kinds of trees on one fold, and cross-validates the best two. The result is one
    model: the mean of their folds' models, weighted by held-out loss. `model.chosen` lists them.

    Args:
        loss, X, y: as in `fit`.
        time_limit: about how many seconds to take at most. Compiling cannot be cut short.
        **options: those of `fit`, but for `eval_set`. Each that is given is held fixed. A `metric`
            takes the loss's place in every choice.

    Example:
        >>> import numpy as np, jaxboost as jb
        >>> x = np.arange(100.0)
        >>> model = jb.autofit(jb.losses.squared(), x[:, None], x > 50, max_depth=1)
        >>> model.predict([[10], [90]]).round(1) + 0
        array([0., 1.])
    """
    began = time.monotonic()
    seconds = math.inf
    if time_limit is not None:
        seconds = check_number("time_limit", time_limit, strict=True)
    loss, checked = as_loss(loss), fold_options("autofit", options)
    data = SplittableData.of(X, y, options)
    if count_units(data.rows) < 2:
        raise ValueError("autofit needs at least 2 rows, or groups, so that it can hold some out.")
    folds = random_folds(data, min(FOLDS, count_units(data.rows)), checked.random_state)
    with own_devices(options), progress_bar(checked, None, "round") as bar:
        search = Search(loss, data, folds, options)
        trials = _run_trials(search, bar, began + seconds / 2, began + seconds)
        blend = _run_finals(search, trials, bar, began + seconds)
        model = _averaged(search, blend) if _can_average(search) else None
        return _refitted(search, blend, bar) if model is None else model


def _run_trials(search: Search, bar: tqdm, last_start: float, deadline: float) -> Blend:
    """Each candidate on the first fold, at a high rate."""
    # To find the rate that suits a fixed number of rounds, a trial must be free to stop.
    is_free = "learning_rate" not in search.given
    changes = {name: x for name, x in TRIAL.items() if is_free or name not in search.given}
    trials: list[Trained] = []

    def attempt(candidate: Candidate | None) -> None:
        if candidate is not None and (not trials or time.monotonic() < last_start):
            bar.set_description(f"trial {len(trials) + 1}", refresh=False)
            candidate = candidate._replace(options=candidate.options | changes)
            trials.append(search.train(candidate, search.folds[:1], changes, bar, deadline))

    for candidate in first_candidates(search):
        attempt(candidate)
    attempt(deeper_candidate(search, trials[_costs(search, trials).argmin()].candidate))
    return _blend(search, trials)


def _run_finals(search: Search, trials: Blend, bar: tqdm, deadline: float) -> Blend:
    """The best candidates on all the folds, each at the rate that its trial points to."""
    order = np.lexsort((_costs(search, trials.members), -trials.weights))[:FINALISTS]
    if len(search.folds[0].test) >= SURE_ROWS:
        order = order[trials.weights[order] > 0]
    finals: list[Trained] = []
    for place, i in enumerate(order):
        if (now := time.monotonic()) > deadline:
            break
        bar.set_description(f"final {place + 1} of {len(order)}", refresh=False)
        own_deadline = now + (deadline - now) / (len(order) - place)
        candidate = _final_candidate(search, trials.members[i])
        finals.append(search.train(candidate, search.folds, {}, bar, own_deadline))
    if not finals:
        return trials
    blend = _blend(search, finals)
    is_late = time.monotonic() > deadline
    return trials if is_late and trials.cost < search.cost(finals, blend.weights, 1) else blend


def _final_candidate(search: Search, trial: Trained) -> Candidate:
    """Rounds times rate is about the same at any small rate."""
    fixed_rounds = "n_estimators" in search.given
    aim = search.options.n_estimators if fixed_rounds else AIM_ROUNDS
    rounds = trial.rounds if trial.converged else TRIAL["n_estimators"]
    rate = TRIAL["learning_rate"] * rounds / aim
    rate = np.clip(rate, *(RATES_FOR_FIXED_ROUNDS if fixed_rounds else RATES))
    options = {"learning_rate": float(f"{rate:.2g}"), **({} if fixed_rounds else FINAL)}
    shape = {name: x for name, x in trial.candidate.options.items() if name not in TRIAL}
    return trial.candidate._replace(options=shape | options)


def _costs(search: Search, members: list[Trained]) -> np.ndarray:
    costs = [search.cost([member], np.ones(1), len(member.models)) for member in members]
    return np.where(np.isnan(costs), np.inf, costs)


def _blend(search: Search, members: list[Trained]) -> Blend:
    def cost(weights: np.ndarray) -> float:
        return search.cost(members, weights, len(members[0].models))

    if _can_average(search):
        weights = blend_weights(cost, len(members))
    else:
        weights = np.eye(len(members))[_costs(search, members).argmin()]
    return Blend(members, weights, cost(weights))


def _can_average(search: Search) -> bool:
    """Scores belong with their own learnt parameters, and an earlier model must stay as it is."""
    options = search.options
    has_trees = options.base_learner != "linear"
    return has_trees and search.loss.params is None and options.init_model is None


def _averaged(search: Search, blend: Blend) -> Model | None:
    """None if the models disagree on what the outputs mean, as a mixture's components can."""
    pairs = [(x, weight) for x, weight in zip(blend.members, blend.weights, strict=True) if weight]
    models = [model for member, _ in pairs for model in member.models]
    model = average(models, [weight / blend.n_folds for x, weight in pairs for _ in x.models])
    # The mean has trained on most of these rows, so it should beat the scores that had not.
    cost = search.cost_of_model(model, blend.n_folds)
    if blend.n_folds > 1 and not cost <= blend.cost + 1e-6 * abs(blend.cost):
        return None
    rows = search.data.rows
    train_loss = Scorer(search.loss, None, rows, rows, search.given).curve(model, 0)
    model = dataclasses.replace(model, history={"train_loss": train_loss, "rho": model.forest.rho})
    return _with_choices(model, [_choice(search, x, weight) for x, weight in pairs])


def _refitted(search: Search, blend: Blend, bar: tqdm) -> Model:
    """The best candidate alone, trained again on all the rows."""
    best = blend.members[_costs(search, blend.members).argmin()]
    if not best.rounds:  # nothing improves on the init_model
        return _with_choices(best.models[0], [_choice(search, best, 1.0)])
    bar.set_description("refit", refresh=False)
    held_out = search.folds[0].test
    everything = Fold(np.arange(len(search.data.rows)), held_out, held_out)
    changes = {"n_estimators": best.rounds, "early_stopping_rounds": None, "metric": None}
    (model,) = search.train(best.candidate, [everything], changes, bar, math.inf).models
    history = {key: values for key, values in model.history.items() if key != "valid_loss"}
    choice = _choice(search, best, 1.0) | {"models": 1}
    return _with_choices(dataclasses.replace(model, history=history), [choice])


def _choice(search: Search, member: Trained, weight: float) -> dict[str, object]:
    left_out = {*search.given, "early_stopping_rounds"}
    options = {name: x for name, x in member.candidate.options.items() if name not in left_out}
    return {
        "weight": float(weight),
        "options": options | {"n_estimators": member.rounds},
        "target_statistics": member.candidate.target_statistics,
        "models": len(member.models),
        "valid_loss": member.valid_loss,
    }


def _with_choices(model: Model, choices: list[dict[str, object]]) -> Model:
    recipe = dataclasses.replace(model.recipe, chosen=json.dumps(choices))
    return dataclasses.replace(model, recipe=recipe)
