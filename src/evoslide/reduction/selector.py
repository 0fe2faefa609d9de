"""Evolutionary feature selection as a scikit-learn transformer."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted

from evoslide.reduction.config import SelectionConfig
from evoslide.reduction.estimator_inputs import draw_seed, validate_fit_inputs
from evoslide.reduction.presets import PRESETS
from evoslide.reduction.selection import rank_features, select_features
from evoslide.reduction.stability import compute_stability
from evoslide.utils.arrays import Mask
from evoslide.utils.errors import EvoslideError, format_list, require_choice, require_integers
from evoslide.utils.workers import limit_blas_threads


class EvolutionarySelector(SelectorMixin, BaseEstimator):
    """Select a small feature subset by two-stage multi-objective evolutionary search.

    Several coarse NSGA-III runs minimise error and subset size over all features. A fine run then searches the
    features that are most frequent in their Pareto fronts.

    Parameters
    ----------
    preset : {"default", "paper"}, default="default"
        "default" maximises the Mahalanobis separation of the classes. "paper" runs the published method, which
        maximises the macro-F1 of 3-NN on validation rows.
    max_features : int, default=None
        The maximum size of a subset. None means 16, or 50 for "paper".
    runs : int, default=None
        The number of coarse runs. None means 6, or 10 for "paper".
    evaluations : int, default=None
        The number of candidates in each coarse run. None means 30 per feature and at least 12,000, or 512,000 for
        "paper". Setting it disables the default preset's early stopping.
    fine_evaluations : int, default=None
        The number of candidates in the fine run. None means 8,000, or 30,000 for "paper". Setting it disables the
        default preset's early stopping in that run.
    random_state : int, RandomState, Generator or None, default=None
        The source of the seed. Pass an int for reproducible results.
    n_jobs : int, default=None
        The number of threads for the coarse runs. None and -1 use every core. It does not affect the result.
    n_features : int, default=None
        Select exactly this many features, or all of them if `X` has fewer. It overrides a smaller `max_features`,
        and `best_for`.
    best_for : class label, default=None
        Select the subset with the lowest error for this class.
    pilot : bool, default=False
        First search without a size limit, and use the size of the best subset as the limit, up to `max_features`.
    patience : int, default=None
        Stop a run after this many candidates without an improvement. None means a quarter of a coarse run's
        budget, or no early stopping for "paper".
    checkpoints : str or Path, default=None
        A directory from which an interrupted fit resumes. Resuming requires an int `random_state`.

    Attributes
    ----------
    support_ : ndarray of shape (n_features_in_,)
        The boolean mask of the selected features.
    frequency_scores_ : ndarray of shape (n_features_in_,)
        Each feature's frequency score in the coarse fronts.
    ranking_ : ndarray of shape (n_features_in_,)
        The feature indices, by descending frequency score.
    coarse_fronts_ : list of list of Subset
        Each coarse run's Pareto front, smallest subset first. A `Subset` has the attributes `features`, `size`,
        `error` and `class_errors`. Its errors are search fitness, not estimates of generalisation.
    pareto_front_ : list of Subset
        The fine run's Pareto front.
    class_fronts_ : dict of class label to list of Subset
        The Pareto front of size against each class's error.
    stability_ : Stability or None
        The agreement between the largest subsets of the coarse fronts, with the attributes `jaccard`, `chance` and
        `nogueira`. None if there is only one run.
    n_evaluations_ : int
        The number of candidates in all runs.
    cap_ : int
        The size limit that the search used.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of those features. Defined only if `X` has string column names.

    See Also
    --------
    EvolutionaryProjection : Evolve a linear projection of all features.

    Examples
    --------
    >>> import numpy as np
    >>> from evoslide import EvolutionarySelector
    >>> X = np.random.default_rng(0).normal(size=(300, 40))
    >>> y = X[:, 3] + X[:, 17] > 0
    >>> EvolutionarySelector(max_features=2, random_state=0).fit(X, y).get_support(indices=True)
    array([ 3, 17])
    """

    def __init__(
        self,
        preset: str = "default",
        max_features: int | None = None,
        runs: int | None = None,
        evaluations: int | None = None,
        fine_evaluations: int | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        *,
        n_features: int | None = None,
        best_for: Any = None,
        pilot: bool = False,
        patience: int | None = None,
        checkpoints: str | Path | None = None,
    ) -> None:
        self.preset = preset
        self.max_features = max_features
        self.runs = runs
        self.evaluations = evaluations
        self.fine_evaluations = fine_evaluations
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.n_features = n_features
        self.best_for = best_for
        self.pilot = pilot
        self.patience = patience
        self.checkpoints = checkpoints

    def fit(self, X: Any, y: Any, groups: Any = None, hospitals: Any = None, validation: Any = None) -> Self:
        """Search for a feature subset that separates the classes in `y`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The embeddings.
        y : array-like of shape (n_samples,)
            The class labels.
        groups : array-like of shape (n_samples,), default=None
            The patient of each row. Internal splits keep a patient's rows together. By default, each row is a
            separate patient.
        hospitals : array-like of shape (n_samples,), default=None
            The site of each row. The default preset penalises variation between sites.
        validation : array-like of bool of shape (n_samples,), default=None
            The rows that only score subsets and are never fitted on. By default, patients are held out at random.

        Returns
        -------
        self : EvolutionarySelector
            The fitted estimator.
        """
        self._check_parameters()
        sample, validation_mask = validate_fit_inputs(self, X, y, groups, hospitals, validation)
        classes = np.unique(np.asarray(y)).tolist()
        config = self._resolve_config(classes)
        seed = draw_seed(self.random_state)
        checkpoints = Path(self.checkpoints) if self.checkpoints else None
        with limit_blas_threads():
            result = select_features(sample, validation_mask, config, seed, self.n_jobs, checkpoints)

        self.support_ = np.isin(np.arange(self.n_features_in_), result.selected.features)
        self.frequency_scores_ = result.frequency_scores
        self.ranking_ = rank_features(result.frequency_scores)
        self.coarse_fronts_ = result.coarse_fronts
        self.pareto_front_ = result.front
        self.class_fronts_ = {name: result.get_class_front(label) for label, name in enumerate(classes)}
        largest_subsets = [front[-1].features for front in result.coarse_fronts]
        self.stability_ = compute_stability(largest_subsets, self.n_features_in_)
        self.n_evaluations_ = result.evaluation_count
        self.cap_ = result.max_size
        return self

    def _check_parameters(self) -> None:
        require_integers(
            max_features=self.max_features,
            n_features=self.n_features,
            runs=self.runs,
            evaluations=self.evaluations,
            fine_evaluations=self.fine_evaluations,
            patience=self.patience,
        )
        require_choice("preset", self.preset, PRESETS)

    def _resolve_config(self, classes: list[Any]) -> SelectionConfig:
        """Resolve the parameters for the fitted data, whose sorted class labels are `classes`."""
        if self.best_for is not None and self.best_for not in classes:
            raise EvoslideError(f"best_for must be one of {format_list(classes)}; got {self.best_for!r}.")
        return SelectionConfig.from_preset(
            self.preset,
            self.n_features_in_,
            max_size=self.max_features,
            size=self.n_features,
            runs=self.runs,
            evaluations=self.evaluations,
            fine_evaluations=self.fine_evaluations,
            patience=self.patience,
            best_class=None if self.best_for is None else classes.index(self.best_for),
            pilot=self.pilot,
        )

    def _get_support_mask(self) -> Mask:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
