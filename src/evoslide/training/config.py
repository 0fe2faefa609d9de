"""The training options with their preset resolved, and the resources that training may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from evoslide.heads.inputs import HeadConfig
from evoslide.pooling.mean import MeanPooling
from evoslide.progress import ProgressCallback, ignore_progress, scale_progress
from evoslide.reduction.config import ProjectionConfig, SelectionConfig
from evoslide.reduction.presets import TRAINING_RESIDUAL_WEIGHT
from evoslide.training.options import AUTO_POOLINGS, TrainingOptions

AUTO_METHODS = ("project", "select", "lda", "fscore", "pca")  # the first is preferred
DEFAULT_CODE_SIZE = 16


@dataclass(frozen=True)
class TrainingPreset:
    code_size: int
    code_size_is_limit: bool  # --max-size can lower the code's size but not raise it
    inner_validation: bool
    fits_on_tile_pool: bool
    pooling: str
    head: HeadConfig
    head_by_method: Mapping[str, str] = field(default_factory=dict)  # overrides `head.name`


TRAINING_PRESETS = {
    "default": TrainingPreset(
        code_size=DEFAULT_CODE_SIZE,
        code_size_is_limit=False,
        inner_validation=True,
        fits_on_tile_pool=False,
        pooling="auto",
        head=HeadConfig(),
    ),
    "paper": TrainingPreset(
        code_size=2,
        code_size_is_limit=True,
        inner_validation=False,
        fits_on_tile_pool=True,
        pooling="mean",
        head=HeadConfig("cnn1d", class_balance=0.0, batch_size=8, patience=20),
        head_by_method={"select": "knn"},
    ),
}


@dataclass(frozen=True)
class TrainingConfig:
    """Everything that determines a model, apart from the cases and the seed."""

    methods: tuple[str, ...]  # the candidate codes; the first is kept unless another clearly wins
    code_size: int  # of a projection or a baseline code
    unsupervised_size: int  # of the PCA code of an organ that has nothing to predict
    selection: SelectionConfig
    projection: ProjectionConfig
    head: HeadConfig
    inner_validation: bool  # choose the method, the head's input size and the calibration on held-out patients
    fits_on_tile_pool: bool  # fit projections on OKEN's pool of tiles, not on slide vectors
    augment: bool
    best_for: str | None  # the class whose error selection minimises
    tumour_annotations: Path | None
    tumour_classes: str | None  # see `check_tumour_annotations`
    tumour_classifier: Path | None
    poolings: tuple[str, ...]  # the candidates; among several, the mean is kept unless another clearly wins

    @classmethod
    def from_options(cls, options: TrainingOptions, feature_count: int) -> TrainingConfig:
        """Resolve the preset of `options` for vectors of `feature_count` features."""
        preset = TRAINING_PRESETS[options.preset]
        max_size = options.max_size or preset.code_size
        code_size = options.size or (min(max_size, preset.code_size) if preset.code_size_is_limit else max_size)
        methods: tuple[str, ...] = (options.method,)
        if options.method == "auto":
            # LDA has fewer dimensions than there are classes, so it cannot fill a given size.
            methods = tuple(method for method in AUTO_METHODS if not (options.size and method == "lda"))
        head_name = options.head or preset.head_by_method.get(options.method, preset.head.name)
        pooling = options.pooling or preset.pooling
        return cls(
            poolings=AUTO_POOLINGS if pooling == "auto" else (pooling,),
            methods=methods,
            code_size=code_size,
            unsupervised_size=options.size or options.max_size or DEFAULT_CODE_SIZE,
            selection=SelectionConfig.from_preset(
                options.preset,
                feature_count,
                max_size=options.max_size,
                size=options.size,
                runs=options.runs,
                evaluations=options.evaluations,
                fine_evaluations=options.fine_evaluations,
                patience=options.patience,
                pilot=options.pilot,
            ),
            projection=ProjectionConfig.from_preset(
                options.preset,
                size=min(code_size, feature_count),
                generations=options.generations,
                population=options.population,
                fitness=options.fitness,
                patience=options.patience,
                mutation=options.mutation,
                crossover=options.crossover,
                residual_weight=TRAINING_RESIDUAL_WEIGHT,
                always_evolves=options.requests_evolved_projection,
            ),
            head=replace(preset.head, name=head_name, max_epochs=options.epochs or preset.head.max_epochs),
            inner_validation=preset.inner_validation,
            fits_on_tile_pool=preset.fits_on_tile_pool,
            augment=options.augment,
            best_for=options.best_for,
            tumour_annotations=options.outlines,
            tumour_classes=options.tumour_classes,
            tumour_classifier=options.tumour,
        )

    @property
    def learns_pooling(self) -> bool:
        """Whether any pooling other than the mean is tried, where there are tiles."""
        return self.poolings != (MeanPooling.name,)

    @property
    def tumour_only(self) -> bool:
        """Whether projections are fitted on tumour tiles, not on all tissue."""
        return bool(self.tumour_annotations or self.tumour_classifier)


@dataclass(frozen=True)
class ExecutionContext:
    """Where and how training runs. Only `device` can change a result, by rounding."""

    jobs: int | None = 1
    checkpoint_directory: Path | None = None
    on_progress: ProgressCallback = ignore_progress  # is called with fractions that sum to 1
    device: str = "cpu"  # of neural heads

    def for_step(self, fraction: float) -> ExecutionContext:
        """Return the context of a step that is `fraction` of the work."""
        return replace(self, on_progress=scale_progress(self.on_progress, fraction))
