"""The evolved projection as a scikit-learn transformer."""

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from evoslide.reduction.config import ProjectionConfig
from evoslide.reduction.estimator_inputs import draw_seed, validate_fit_inputs
from evoslide.reduction.evolved_matrix import evolve_projection
from evoslide.reduction.presets import (
    DEFAULT_CROSSOVER,
    DEFAULT_MUTATION,
    ESTIMATOR_RESIDUAL_WEIGHT,
    FITNESS_NAMES,
    PRESETS,
)
from evoslide.tasks.sample import Sample
from evoslide.utils.arrays import Floats
from evoslide.utils.errors import EvoslideError, require_choice, require_integers
from evoslide.utils.workers import limit_blas_threads


class EvolutionaryProjection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Evolve a linear projection to a few dimensions in which the classes separate.

    Parameters
    ----------
    n_components : int, default=2
        The number of output dimensions.
    preset : {"default", "paper"}, default="default"
        "default" evolves a mixture of shrinkage LDAs and logistic regressions. That gives up to n_classes - 1
        discriminant axes, and any further components are principal axes of the residuals. "paper" runs OKEN as
        published, which evolves whole matrices from a random initialisation.
    generations : int, default=None
        The maximum number of generations. None means 300, or 30,000 for "paper". Setting it disables the default
        preset's early stopping.
    population : int, default=None
        The number of matrices, at least 2. None means 8, or 5 for "paper".
    batch_size : int, default=None
        The number of rows scored in each generation, at least 2. None means 512, or 206 for "paper".
    random_state : int, RandomState, Generator or None, default=None
        The source of the seed. Pass an int for reproducible results.
    n_jobs : int, default=None
        Accepted for compatibility and ignored: generations are sequential, so the fit uses one thread.
    fitness : {"margin", "silhouette", "davies-bouldin", "fisher"}, default=None
        The measure of class separation. None means "margin", or "silhouette" for "paper".
    patience : int, default=None
        Stop after this many generations without an improvement on the validation rows. None means 100, or no early
        stopping for "paper".
    mutation : float, default=0.8
        A child's probability of mutation.
    crossover : float, default=0.4
        A child's probability of crossover.
    residual_weight : float, default=0.01
        The standard deviation of each residual component, where a discriminant axis has about 1 within a class.
        The default keeps them from affecting a distance-based classifier. Use 1.0, as `evoslide.fit` does, to
        search for similar rows within a class. "paper" has no residual components and ignores it.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features_in_)
        The projection matrix.
    mean_ : ndarray of shape (n_features_in_,)
        The mean of the training rows, which `transform` subtracts.
    history_ : ndarray of shape (n_generations,)
        The best fitness of each generation that was run, on that generation's batch.
    evolved_ : bool
        False if the default preset kept its closed-form initialisation, because evolution gave no significant
        gain on the validation rows.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of those features. Defined only if `X` has string column names.

    See Also
    --------
    EvolutionarySelector : Select a subset of the features.

    Examples
    --------
    >>> import numpy as np
    >>> from evoslide import EvolutionaryProjection
    >>> X = np.random.default_rng(0).normal(size=(300, 40))
    >>> EvolutionaryProjection(random_state=0).fit_transform(X, X[:, 3] > 0).shape
    (300, 2)
    """

    def __init__(
        self,
        n_components: int = 2,
        preset: str = "default",
        generations: int | None = None,
        population: int | None = None,
        batch_size: int | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        *,
        fitness: str | None = None,
        patience: int | None = None,
        mutation: float = DEFAULT_MUTATION,
        crossover: float = DEFAULT_CROSSOVER,
        residual_weight: float = ESTIMATOR_RESIDUAL_WEIGHT,
    ) -> None:
        self.n_components = n_components
        self.preset = preset
        self.generations = generations
        self.population = population
        self.batch_size = batch_size
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.fitness = fitness
        self.patience = patience
        self.mutation = mutation
        self.crossover = crossover
        self.residual_weight = residual_weight

    def fit(
        self, X: Any, y: Any, groups: Any = None, hospitals: Any = None, validation: Any = None, views: Any = None
    ) -> Self:
        """Evolve a projection that separates the classes in `y`.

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
            The rows that only decide when to stop and which matrix to keep. By default, patients are held out at
            random when they are needed.
        views : array-like of shape (n_samples, n_views, n_features), default=None
            Augmented views of each row. Every generation draws among each row and its views.

        Returns
        -------
        self : EvolutionaryProjection
            The fitted estimator.
        """
        config = self._resolve_config()
        sample, validation_mask = validate_fit_inputs(self, X, y, groups, hospitals, validation)
        if views is not None:
            sample = _attach_views(sample, np.asarray(views, np.float32))
        with limit_blas_threads():
            result = evolve_projection(sample, validation_mask, config, draw_seed(self.random_state))

        self.components_ = np.asarray(result.code.matrix)
        self.mean_ = np.asarray(result.code.mean)
        self.history_ = result.history
        self.evolved_ = result.evolved
        self._n_features_out = self.n_components
        return self

    def transform(self, X: Any) -> Floats:
        """Project `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The embeddings.

        Returns
        -------
        codes : ndarray of shape (n_samples, n_components)
            `(X - mean_) @ components_.T`.
        """
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        return (rows - self.mean_) @ self.components_.T

    def _resolve_config(self) -> ProjectionConfig:
        """Validate the parameters and resolve the preset."""
        require_integers(n_components=self.n_components or 0, generations=self.generations, patience=self.patience)
        require_integers(2, population=self.population, batch_size=self.batch_size)
        require_choice("preset", self.preset, PRESETS)
        if self.fitness:
            require_choice("fitness", self.fitness, FITNESS_NAMES)
        for name, probability in (("mutation", self.mutation), ("crossover", self.crossover)):
            if not 0 <= probability <= 1:
                raise EvoslideError(f"{name} must be a probability from 0 to 1; got {probability!r}.")
        if not (isinstance(self.residual_weight, Real) and 0 <= self.residual_weight < np.inf):
            raise EvoslideError(f"residual_weight must be a finite number, 0 or more; got {self.residual_weight!r}.")
        return ProjectionConfig.from_preset(
            self.preset,
            size=self.n_components,
            generations=self.generations,
            population=self.population,
            batch_size=self.batch_size,
            fitness=self.fitness,
            patience=self.patience,
            mutation=self.mutation,
            crossover=self.crossover,
            residual_weight=self.residual_weight,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _attach_views(sample: Sample, views: Floats) -> Sample:
    """Validate `views` (rows, views, features), and add them to `sample` after each row itself."""
    row_count, feature_count = sample.rows.shape
    if views.ndim != 3 or (views.shape[0], views.shape[2]) != (row_count, feature_count):
        raise EvoslideError(f"views must have the shape ({row_count}, n_views, {feature_count}); got {views.shape}.")
    if not np.isfinite(views).all():
        raise EvoslideError("views must be finite; got NaN or infinity.")
    return replace(sample, views=np.concatenate([sample.rows[:, None], views], axis=1))
