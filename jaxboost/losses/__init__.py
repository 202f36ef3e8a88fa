"""The standard losses. Call one to get a `Loss`."""

from jaxboost.losses.classification import exponential, logistic, softmax
from jaxboost.losses.families import likelihood
from jaxboost.losses.likelihoods import gamma, normal, poisson, tweedie
from jaxboost.losses.ranking import lambdarank
from jaxboost.losses.regression import absolute, huber, quantile, squared
from jaxboost.losses.survival import cox

__all__ = [
    "absolute",
    "cox",
    "exponential",
    "gamma",
    "huber",
    "lambdarank",
    "likelihood",
    "logistic",
    "normal",
    "poisson",
    "quantile",
    "softmax",
    "squared",
    "tweedie",
]
