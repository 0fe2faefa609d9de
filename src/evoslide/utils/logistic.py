"""Weighted logistic regression along a regularisation path."""

from collections.abc import Iterator, Sequence

import numpy as np

from evoslide.utils.arrays import Floats, Ints

_MAX_NEWTON_PARAMETERS = 150  # above this, computing the Hessian is slower than L-BFGS


def fit_logistic_path(
    features: Floats, labels: Ints, sample_weights: Floats, c_values: Sequence[float]
) -> Iterator[tuple[Floats, Floats]]:
    """Fit an L2-regularised logistic regression for each of `c_values`.

    Args:
        features: Shape (rows, features).
        labels: Shape (rows,). Class indices.
        sample_weights: Shape (rows,). Only their ratios matter.
        c_values: Inverse regularisation strengths, as scikit-learn's `C`. L-BFGS warm-starts from the previous fit.

    Yields:
        Coefficients (classes, features) and intercepts (classes,), with one row per class even for two classes.
    """
    from sklearn.linear_model import LogisticRegression

    use_newton = features.shape[1] * labels.max() <= _MAX_NEWTON_PARAMETERS
    solver = "newton-cholesky" if use_newton else "lbfgs"
    model = LogisticRegression(solver=solver, max_iter=2000, warm_start=not use_newton)
    if use_newton:
        features = features.astype(np.float64)
    for c_value in c_values:
        # Scaling the sample weights is equivalent to setting `C`, which scikit-learn is renaming.
        model.fit(features, labels, c_value * sample_weights / sample_weights.mean())
        # A binary model has one logit. Split it evenly between the two classes.
        class_factors = np.array([-0.5, 0.5]) if len(model.coef_) == 1 else np.ones(1)
        yield class_factors[:, None] * model.coef_, class_factors * model.intercept_
