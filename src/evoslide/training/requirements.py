"""Checking, before any training, that a cohort has what the options need."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from evoslide.data.case_table import CaseTable
from evoslide.data.loader import CaseLoader
from evoslide.data.overlap import find_overlap
from evoslide.heads.head import HEADS
from evoslide.pooling.mean import MeanPooling
from evoslide.tasks.task import Task
from evoslide.training.config import TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.training.tile_codes import require_coords
from evoslide.training.tumour import TumourClassifier, check_tumour_annotations
from evoslide.utils.errors import EvoslideError, format_list


def adapt_options(options: TrainingOptions, loader: CaseLoader, cases: CaseTable) -> TrainingOptions:
    """Replace a preset's head that reads tiles by the logistic head, with a warning, if `cases` have no tiles."""
    head_name = TrainingConfig.from_options(options, cases.features.feature_count).head.name
    if options.head is None and HEADS[head_name].reads_tiles and not cases.features.has_tiles:
        loader.warnings.append(f"The paper's {head_name} head reads tiles, and there are none: the head is logistic.")
        return replace(options, head="logistic")
    return options


def check_requirements(config: TrainingConfig, cases: CaseTable, tasks: Iterable[Task], source_path: Path) -> None:
    """Raise `EvoslideError` if `cases`, which were read from `source_path`, cannot be trained on under `config`."""
    _check_tiles(config, cases, source_path)
    size, feature_count = config.selection.size, cases.features.feature_count
    if size and size > feature_count:
        raise EvoslideError(f"--size {size} is more than the {feature_count} features. Lower it.")
    class_names = sorted({name for task in tasks for name in task.stratum_names})
    if config.best_for and config.best_for.casefold() not in map(str.casefold, class_names):
        raise EvoslideError(f"--best-for must be one of {format_list(class_names, 30)}; got {config.best_for!r}.")
    if config.tumour_annotations:
        check_tumour_annotations(config.tumour_annotations, cases.slide_ids.tolist(), config.tumour_classes)
    if config.tumour_classifier:
        _check_tumour_classifier(config.tumour_classifier, cases)


def choose_head_device(config: TrainingConfig, requested: str) -> str:
    """Return the device that the head trains on: a CUDA device only if `requested` names one.

    "auto" gives the CPU, so that by default a model does not depend on the machine that trained it.
    """
    if not HEADS[config.head.name].reads_tiles or not requested.startswith("cuda"):
        return "cpu"
    from evoslide.heads.devices import resolve_device

    return str(resolve_device(requested))


def _check_tiles(config: TrainingConfig, cases: CaseTable, source_path: Path) -> None:
    head_spec = HEADS[config.head.name]
    if not cases.features.has_tiles and (head_spec.reads_tiles or config.tumour_only):
        subject = f"The {config.head.name} head" if head_spec.reads_tiles else "Choosing tumour tiles"
        requirement = "tiles with coordinates" if head_spec.needs_coords or config.tumour_annotations else "tiles"
        raise EvoslideError(
            f"{subject} needs {requirement}, and {source_path} has only slide vectors. Give bags or slides."
        )
    if not cases.features.has_tiles and MeanPooling.name not in config.poolings:
        raise EvoslideError(
            f"--pooling {config.poolings[0]} needs tiles, and {source_path} has only slide vectors. "
            "Give bags or slides."
        )
    if head_spec.needs_coords:
        for index in range(len(cases)):
            with cases.features.get_bag_file(index).open() as bag:
                require_coords(bag, config.head.name)


def _check_tumour_classifier(path: Path, cases: CaseTable) -> None:
    classifier = TumourClassifier.load(path)
    if differences := classifier.spec.list_differences(cases.features.spec):
        raise EvoslideError(
            f"{path} was trained under other extraction settings: {'; '.join(differences)}. Train it under these."
        )
    is_shared = find_overlap(cases.identities, classifier.identities)
    if is_shared.any():
        raise EvoslideError(
            f"{path} was trained on {format_list(cases.slide_ids[is_shared])}, which folds would test. "
            "Give --outlines instead: a classifier is then trained inside each fold."
        )
