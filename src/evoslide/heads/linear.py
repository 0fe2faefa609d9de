"""The task's linear model on standardised codes: logistic regression, for classes."""

import numpy as np

from evoslide.heads.inputs import HeadTrainingData
from evoslide.utils.arrays import ArrayDict, Floats

MAX_COMPACT_SIZE = 64  # a longer code is regularised and balanced as full features are


def fit_head(name: str, data: HeadTrainingData) -> ArrayDict:
    """Fit the model, and fold the standardisation into its coefficients."""
    mean, std = data.codes.mean(axis=0), data.codes.std(axis=0)
    std[std <= 1e-6 * np.abs(mean) + 1e-30] = np.inf  # a constant feature gets a coefficient of 0
    is_compact = len(mean) <= MAX_COMPACT_SIZE
    inverse_penalty, class_balance = (1.0, data.config.class_balance) if is_compact else (0.1, 1.0)
    strata = data.task.get_strata(data.targets)
    weights = np.bincount(strata)[strata] ** -class_balance
    model = data.task.fit_linear_model((data.codes - mean) / std, data.targets, weights, inverse_penalty)
    return {"centre": mean, "slopes": model.coefficients / std, "intercepts": model.intercepts}


def compute_outputs(name: str, arrays: ArrayDict, codes: Floats) -> Floats:
    """Map `codes` (cases, code size) to outputs (cases, outputs)."""
    return (codes - arrays["centre"]) @ arrays["slopes"].T + arrays["intercepts"]
