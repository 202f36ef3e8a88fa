"""Each library's whole fit, with the same settings. A fit returns its raw predictor."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxboost as jb
from benchmarks.workloads import CLASSES, LOSSES, Workload

Predict = Callable[[Any], np.ndarray]


def jaxboost(work: Workload, X: Any, y: np.ndarray, **options: Any) -> Predict:
    shape = {"max_depth": work.depth, "max_leaves": work.leaves, "n_estimators": work.rounds}
    return jb.fit(LOSSES[work.loss], X, y, verbose=False, **shape, **options).predict


def xgboost(work: Workload, X: Any, y: np.ndarray) -> Predict:
    import xgboost as xgb

    params = {
        "logistic": {"objective": "binary:logistic"},
        "pinball": {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        "squared": {"objective": "reg:squarederror"},
        "softmax": {"objective": "multi:softprob", "num_class": CLASSES},
    }[work.loss] | {"eta": 0.1, "max_bin": 255, "max_depth": work.depth or 0}
    if work.leaves:
        params |= {"grow_policy": "lossguide", "max_leaves": work.leaves}
    booster = xgb.train(
        params, xgb.QuantileDMatrix(X, y, max_bin=255, enable_categorical=True), work.rounds
    )
    return functools.partial(booster.inplace_predict, predict_type="margin")


def lightgbm(work: Workload, X: Any, y: np.ndarray, **options: Any) -> Predict:
    import lightgbm as lgb

    params = {
        "logistic": {"objective": "binary"},
        "pinball": {"objective": "quantile", "alpha": 0.9},
        "squared": {"objective": "l2"},
        "softmax": {"objective": "multiclass", "num_class": CLASSES},
    }[work.loss] | {
        "max_depth": work.depth or -1,
        "num_leaves": work.leaves or 2**work.depth,
        "verbose": -1,
    }
    return functools.partial(
        lgb.train(params | options, lgb.Dataset(X, y), work.rounds).predict, raw_score=True
    )


def catboost(work: Workload, X: Any, y: np.ndarray) -> Predict:
    import catboost as cb

    losses = {
        "logistic": "Logloss",
        "pinball": "Quantile:alpha=0.9",
        "squared": "RMSE",
        "softmax": "MultiClass",
    }
    params = {
        "loss_function": losses[work.loss],
        "iterations": work.rounds,
        "learning_rate": 0.1,
        "border_count": 254,
    }
    params |= {"depth": work.depth or 16, "verbose": False, "allow_writing_files": False}
    if work.leaves:
        params |= {"grow_policy": "Lossguide", "max_leaves": work.leaves}
    categories = None if isinstance(X, np.ndarray) else list(X.select_dtypes("category"))
    model = cb.CatBoost(params).fit(X, y, cat_features=categories)
    return functools.partial(model.predict, prediction_type="RawFormulaVal")


def scikit_learn(work: Workload, X: Any, y: np.ndarray) -> Predict:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    shape = {
        "max_depth": work.depth,
        "max_leaf_nodes": work.leaves,
        "max_iter": work.rounds,
        "early_stopping": False,
    }
    if work.loss in ("logistic", "softmax"):
        return HistGradientBoostingClassifier(**shape).fit(X, y).decision_function
    loss = {"loss": "quantile", "quantile": 0.9} if work.loss == "pinball" else {}
    return HistGradientBoostingRegressor(**shape, **loss).fit(X, y).predict


PEERS: dict[str, Callable[..., Predict]] = {
    "XGBoost": xgboost,
    "LightGBM": lightgbm,
    "LightGBM quantized": functools.partial(lightgbm, use_quantized_grad=True),
    "CatBoost": catboost,
    "scikit-learn": scikit_learn,
}
