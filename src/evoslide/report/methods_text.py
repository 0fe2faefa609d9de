"""The Methods section, generated from the settings that a study used."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

from evoslide.data.case_table import DEFAULT_ORGAN, LabelledCaseTable
from evoslide.evaluation.results import CrossValidationResult
from evoslide.evaluation.schemes import FOLD_COUNT, GIVEN_SCHEME, SITE_SCHEME
from evoslide.evaluation.scores import RESAMPLE_COUNT
from evoslide.evaluation.study import StudyResult
from evoslide.heads.head import HEADS
from evoslide.io.slide_features import SlideFeatures
from evoslide.reduction.config import SelectionConfig
from evoslide.reduction.presets import PROJECTION_PRESETS, SELECTION_PRESETS
from evoslide.training.config import TRAINING_PRESETS, TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.training.train import TrainingResult

type Trainings = Mapping[str, TrainingResult]  # by organ

PAPER_PRESET = "paper"
TUMOUR_SENTENCE = "It was fitted on tumour tiles sampled evenly from patients, and applied to all tissue."
METHOD_PHRASES = {
    "select": "evolutionary selection",
    "project": "the projection",
    "pca": "PCA",
    "fscore": "top F-scores",
    "lda": "shrinkage LDA",
    "full": "all features",
}
POOLING_SENTENCES = {
    "focal": (
        "Focal pooling weighs tiles by a softmax of linear scores, which were found by an evolutionary search and "
        "refined by L-BFGS on the logistic loss of their log-mean-exp."
    ),
    "attention": (
        "Attention pooling weighs tiles by a softmax of one linear score, fitted to the loss of a cross-fitted linear "
        "model."
    ),
}


def describe_methods(
    options: TrainingOptions,
    config: TrainingConfig,
    seed: int,
    cases_by_organ: Mapping[str, LabelledCaseTable],
    study: StudyResult,
) -> list[str]:
    """Return paragraphs on the model, on each search that ran with its departures from the paper, and on scoring."""
    features, trainings = next(iter(cases_by_organ.values())).features, study.final_trainings
    is_paper_preset = options.preset == PAPER_PRESET
    paragraphs = [_describe_model(config, features, trainings)]
    searches = {
        "select": _describe_selection(config.selection, is_paper_preset),
        "project": _describe_projection(config, is_paper_preset, features, trainings),
    }
    final_methods = {training.predictor.method for training in trainings.values()}
    for method, sentences in searches.items():
        if method in config.methods:
            notes = [] if method in final_methods else [f"No final model uses {METHOD_PHRASES[method]}."]
            paragraphs.append(chain(sentences, notes))
    paragraphs.append(_describe_evaluation(study.results, seed))
    return [" ".join(sentences) for sentences in paragraphs]


def _describe_model(config: TrainingConfig, features: SlideFeatures, trainings: Trainings) -> Iterator[str]:
    if features.has_tiles and config.learns_pooling:
        yield f"Each slide was represented by a weighted mean of its tile features ({features.spec})."
        yield from _describe_pooling(config, trainings)
    else:
        representation = "the mean of its tile features" if features.has_tiles else "one vector"
        yield f"Each slide was represented by {representation} ({features.spec})."
    if features.has_tiles and features.spec.tiling == "fitted":
        yield "Each tile counted in proportion to the tissue area that it covers."
    if len(config.methods) > 1:
        *candidates, last_candidate = (METHOD_PHRASES[method] for method in config.methods)
        yield f"Inner validation on held-out patients chose among {', '.join(candidates)} and {last_candidate}."
    codes = _describe_by_organ(trainings, _describe_code)
    has_head = any(training.predictor.head.arrays for training in trainings.values())
    head = f"under a {config.head.name} head" if has_head else "for search only"
    yield f"The final model uses {codes}, {head}."
    if any(training.predictor.calibration.offsets is not None for training in trainings.values()):
        patients = "the early-stopping" if HEADS[config.head.name].reads_tiles else "inner held-out"
        yield (
            "Probabilities were calibrated to the training prevalence, by a regularised affine map of the logits, "
            f"fitted on {patients} patients. The predicted class is that of the highest uncalibrated output."
        )
    elif has_head:
        yield "Its probabilities are not calibrated."


def _describe_by_organ(trainings: Trainings, describe: Callable[[TrainingResult], str]) -> str:
    """Join the distinct results of `describe`, each with its organs."""
    organs_by_phrase = defaultdict(list)
    for organ, training in trainings.items():
        organs_by_phrase[describe(training)].append(organ)
    return "; ".join(
        phrase if organs == [DEFAULT_ORGAN] else f"{phrase} for {', '.join(organs)}"
        for phrase, organs in organs_by_phrase.items()
    )


def _describe_pooling(config: TrainingConfig, trainings: Trainings) -> Iterator[str]:
    yield from (POOLING_SENTENCES[name] for name in config.poolings if name in POOLING_SENTENCES)
    if len(config.poolings) > 1:
        yield "Either replaced the mean only if it gained significantly in inner cross-validation."
    yield "Where the classes differed in slide size, a gain that shuffled tiles reproduced was rejected."
    poolings = _describe_by_organ(trainings, lambda training: f"{training.predictor.pooling.name} pooling")
    yield f"Training on all slides gave {poolings}."


def _describe_code(training: TrainingResult) -> str:
    projection, method = training.code_fit.projection, METHOD_PHRASES[training.predictor.method]
    if projection and len(projection.history):
        method = (
            "the evolved projection" if projection.evolved else "the projection's initialisation, without evolution"
        )
    return f"{method} ({training.predictor.code.size}-dimensional slide code)"


def _describe_selection(config: SelectionConfig, is_paper_preset: bool) -> Iterator[str]:
    size_limit = f"at most {config.coarse.max_size} features"
    if config.pilot:
        size_limit = "a size limit set by an unconstrained pilot run"
    yield (
        f"Selection ran NSGA-III in {config.run_count} coarse runs of up to {config.coarse.evaluations:,} candidates "
        f"with {size_limit}, then a fine run of up to {config.fine.evaluations:,} among the most frequent features."
    )
    if not is_paper_preset:
        yield (
            "Departures from the selection paper: the fitness is the Mahalanobis separation of the classes, with "
            "differences between known sites counted as noise, in place of 3-NN; each coarse run has its own "
            "three quarters of the patients; moves add, drop or swap a feature; runs may stop early; the size is "
            "chosen on held-out patients; and search whitens the selected features."
        )
        return
    yield "The fitness was the macro-F1 of 3-NN on validation patients, on whom the subset was also chosen."
    paper = SELECTION_PRESETS[PAPER_PRESET]
    matches_paper = (
        config.run_count == paper.run_count
        and config.coarse.evaluations == paper.min_evaluations
        and config.fine.evaluations == paper.fine_evaluations
        and config.coarse.max_size == paper.max_size
        and config.coarse.patience is None
    )
    if not matches_paper:
        yield (
            f"Departure from the paper: it has {paper.run_count} runs of {paper.min_evaluations:,} candidates, "
            f"at most {paper.max_size} features, and {paper.fine_evaluations:,} fine candidates."
        )


def _describe_projection(
    config: TrainingConfig, is_paper_preset: bool, features: SlideFeatures, trainings: Trainings
) -> Iterator[str]:
    projection = config.projection
    results = [training.code_fit.projection for training in trainings.values()]
    if not projection.always_evolves and not any(result and len(result.history) for result in results):
        yield (
            "The projection is an average of shrinkage discriminants and logistic regressions, and principal axes fill "
            "the rest of the code. It was not evolved: that is done only for a code with fewer dimensions than the "
            "discriminants need."
        )
        if config.tumour_only:
            yield TUMOUR_SENTENCE
        return
    yield (
        f"The projection evolved {projection.population} matrices for up to {projection.generations:,} generations "
        f"under the {projection.fitness} fitness, with mutation {projection.mutation:g} and crossover "
        f"{projection.crossover:g}."
    )
    if not features.has_tiles:
        yield "It was fitted on slide vectors, since there are no tiles."
    elif config.tumour_only:
        yield TUMOUR_SENTENCE
    else:
        yield "No tumour annotations or classifier were given, so it was fitted on all tissue."
    if features.has_views() and config.augment:
        yield "Augmented views were sampled from a stored bank, not recomputed in each generation."
    else:
        yield "There was no augmentation: these features have no augmented views."
    yield from _describe_paper_projection_departures(config) if is_paper_preset else _describe_mixture(trainings)


def _describe_paper_projection_departures(config: TrainingConfig) -> Iterator[str]:
    paper, paper_code_size = PROJECTION_PRESETS[PAPER_PRESET], TRAINING_PRESETS[PAPER_PRESET].code_size
    matches_paper = (
        config.projection.generations == paper.generations
        and config.projection.population == paper.population
        and config.projection.fitness == paper.fitness
        and config.projection.patience == paper.patience
        and config.code_size == paper_code_size
    )
    if not matches_paper:
        yield (
            f"Departure from OKEN: it evolves {paper.population} matrices of {paper_code_size} dimensions for "
            f"{paper.generations:,} generations under the {paper.fitness} fitness."
        )


def _describe_mixture(trainings: Trainings) -> Iterator[str]:
    projections = [training.code_fit.projection for training in trainings.values() if training.code_fit.projection]
    evolved_count = sum(projection.evolved for projection in projections)
    yield (
        "Departures from OKEN: the search starts from an average of shrinkage discriminants and logistic "
        "regressions, evolves their mixture, and is kept only if it improves on held-out patients; principal axes "
        "fill the rest of the code."
    )
    if projections:
        yield f"The evolved matrix was kept in {evolved_count} of {len(projections)} final models."


def _describe_evaluation(results: Sequence[CrossValidationResult], seed: int) -> Iterator[str]:
    scheme_names = {result.scheme.name for result in results}
    splits = f"stratified, patient-grouped cross-validation of up to {FOLD_COUNT} folds"
    if GIVEN_SCHEME in scheme_names:
        splits = "the given splits"
    if SITE_SCHEME in scheme_names:
        splits += ", and from site-grouped cross-validation"
    is_pooled = all(result.scheme.pooled for result in results)
    aggregation = "pooled within each organ" if is_pooled else "scored split by split and averaged"
    yield f"Scores come from {splits}; predictions were {aggregation}."
    yield "AUROC was computed within each fold, and a patient's prediction is the mean over all their slides."
    yield "Every step above was repeated inside each training set, and the baselines share the splits."
    yield (
        f"The 95 % CIs are from {RESAMPLE_COUNT:,} paired Bayesian bootstrap resamples of patients, with a "
        "pseudo-patient who is misclassified for the lower bound and correctly classified for the upper."
    )
    yield f"The seed was {seed}."
