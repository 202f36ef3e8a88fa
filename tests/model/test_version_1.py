"""Files of format version 1, which every later jaxboost must open. They are never written again."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxboost as jb

FOLDER = Path(__file__).with_name("version_1")
ROW = np.arange(60)
X = pd.DataFrame(
    {
        "höhe": np.where(ROW % 11, ROW * 7 % 20 / 4, np.nan),
        "count": ROW % 4,
        "town": np.array(["Ayr", "東京", "$5", None, "Cork"])[ROW % 5],
        "day": np.datetime64("2020-01-01", "us") + ROW.astype("m8[D]"),
    }
)
Y = ROW * 7 % 20 / 10 + ROW % 5 % 2 + ROW // 30 - (ROW % 11 == 0)

normal = jb.Loss(
    lambda y, f, params: ((y - f) / jnp.exp(params["log_scale"])) ** 2 / 2 + params["log_scale"],
    params={"log_scale": 0.0},
)
softmax = jb.Loss(lambda y, f: jax.nn.logsumexp(f) - f[y], n_outputs=3, link="softmax")
poisson = jb.Loss(lambda y, f: jnp.exp(f) - y * f, link="exp")
SMALL = {"n_estimators": 3, "max_depth": 3, "learning_rate": 0.5}
HOW_THEY_WERE_MADE = {
    "trees": lambda: jb.fit(normal, X, Y.astype(np.float32), **SMALL),
    "vector_leaves": lambda: jb.fit(
        softmax, X, np.digitize(Y, [1, 2]), multi_strategy="multi_output_tree", **SMALL
    ),
    "linear": lambda: jb.fit(
        poisson, X[["höhe", "count"]], ROW % 6, base_margin=ROW / 60, base_learner="linear", **SMALL
    ),
}


def observed(model):
    rows = X[::3].replace({"town": {"Cork": "unseen"}})
    return {
        "predictions": model.predict(
            rows, base_margin=0.5 if model.needs_margin else None
        ).tolist(),
        "train_loss": model.history["train_loss"].tolist(),
        "loss_params": [leaf.item() for leaf in jax.tree.leaves(model.loss_params)],
    }


@pytest.mark.parametrize("name", HOW_THEY_WERE_MADE)
def test_the_file_opens_and_predicts_what_it_did(name):
    expected, found = (
        json.loads((FOLDER / "expected.json").read_text())[name],
        observed(jb.load(FOLDER / f"{name}.jaxboost")),
    )
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-14, strict=True)
