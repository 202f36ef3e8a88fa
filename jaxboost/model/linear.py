"""A model's linear learners."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """Round r's learner is intercept[r] + (x − centre) · slopes[r]. A missing x is the centre."""

    centre: np.ndarray  # [features]
    intercept: np.ndarray  # [rounds, outputs], before shrinkage and ρ
    slopes: np.ndarray  # [rounds, features, outputs]

    def centred(self, matrix: np.ndarray) -> np.ndarray:
        if np.isinf(matrix).any():
            column = np.isinf(matrix).any(0).argmax()
            raise ValueError(
                f"Column {column} of X holds an infinity, which a linear learner cannot use."
            )
        return np.where(np.isnan(matrix), 0, matrix - self.centre)

    def sums(self, centred: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Σ coefficient · learner over the rounds, as [rows, outputs]."""
        return coefficients @ self.intercept + centred @ np.tensordot(coefficients, self.slopes, 1)
