"""How a model was trained, as far as refitting its leaves needs to know."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """If the model continued an `init_model`, this describes the rounds from `first_round` on."""

    first_round: int
    method: str  # its name
    line_search: bool
    multi_strategy: str
    hessian: str
    reg_lambda: float | None  # as given
    lambda_w: np.ndarray  # [outputs], as used
    lambda_h: np.ndarray
    given_init: bool
    monotone: bool
    subsample: float
    random_state: int
    reg_alpha: float = 0.0
    max_delta_step: float = 0.0
