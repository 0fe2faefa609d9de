"""Which tiles are tumour: by a pathologist's annotations, or by a classifier that is trained on some."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from evoslide import progress
from evoslide.data.case_table import LabelledCaseTable
from evoslide.data.overlap import CaseIdentities, hash_strings
from evoslide.heads import linear
from evoslide.heads.inputs import HeadTrainingData
from evoslide.io import container
from evoslide.io.bag import TileLayout
from evoslide.io.bag_store import TileSample
from evoslide.io.feature_spec import FeatureSpec
from evoslide.slides.annotations import (
    Layer,
    compute_coverage,
    find_annotation_file,
    read_annotations,
    read_tumour_layers,
    require_file_per_slide,
    select_tumour_classes,
)
from evoslide.tasks.classification import Classification
from evoslide.training.config import TrainingConfig
from evoslide.utils.arrays import ArrayDict, Floats, Mask, flatten_arrays, select_prefix
from evoslide.utils.errors import EvoslideError, format_list
from evoslide.utils.fingerprints import FingerprintColumns

CONTAINER_KIND = "tumour classifier"
MIN_COVERAGE = 0.5  # of a tile, by tumour annotations


def fit_tumour_head(features: Floats, is_tumour: Mask) -> ArrayDict:
    """Fit logistic regression to tile `features` (tiles, features)."""
    if is_tumour.all() or not is_tumour.any():
        raise EvoslideError("A tumour classifier needs tiles that are tumour and tiles that are not. Add the others.")
    task = Classification("tumour", ("other", "tumour"))
    return linear.fit_head("logistic", HeadTrainingData(features, is_tumour.astype(np.int64), task))


def predict_tumour(head_arrays: ArrayDict, features: Floats) -> Mask:
    """Return which tiles of `features` (tiles, features) the result of `fit_tumour_head` calls tumour."""
    return np.asarray(linear.compute_outputs("logistic", head_arrays, features).argmax(axis=1) == 1)


@dataclass(frozen=True)
class TumourClassifier:
    """What `evoslide tumour` writes."""

    spec: FeatureSpec
    head_arrays: ArrayDict
    slide_ids: list[str]  # of its training slides
    fingerprints: Floats  # of its training slides

    @property
    def identities(self) -> CaseIdentities:
        return CaseIdentities(hash_strings(self.slide_ids), hash_strings([]), self.fingerprints)

    def save(self, path: Path) -> None:
        metadata = {"recipe": self.spec.to_json(), "slides": self.slide_ids}
        arrays = flatten_arrays(head=self.head_arrays) | {"fingerprints": self.fingerprints}
        container.write_container(path, CONTAINER_KIND, metadata, arrays)

    @classmethod
    def load(cls, path: Path) -> TumourClassifier:
        stored = container.Container(path, CONTAINER_KIND)
        spec = replace(FeatureSpec.from_json(stored.metadata["recipe"]), tiling=None)  # it judges single tiles
        if stored.version == 1:
            fingerprints = FingerprintColumns.from_sketches(stored["sketches"]).to_rows()
        else:
            fingerprints = stored["fingerprints"]
        return cls(spec, select_prefix(stored, "head"), stored.metadata["slides"], fingerprints)


@lru_cache(maxsize=16)
def _read_tumour_layers(path: Path, modification_time: int, class_list: str | None) -> list[Layer]:
    return read_tumour_layers(path, _split_class_list(class_list))


def _split_class_list(class_list: str | None) -> list[str]:
    return [name.strip() for name in (class_list or "").split(",") if name.strip()]


def check_tumour_annotations(annotations: Path, slide_ids: Sequence[str], class_list: str | None) -> None:
    """Refuse `annotations` that are ambiguous for `slide_ids`, and print which classes count as tumour.

    `class_list` is the value of --tumour-classes: names separated by commas, or None to infer them.
    """
    require_file_per_slide(annotations, len(slide_ids))
    requested = _split_class_list(class_list)
    all_names: set[str] = set()
    tumour_names: set[str] = set()
    for path in filter(None, (find_annotation_file(annotations, slide_id) for slide_id in slide_ids)):
        class_names = {annotation.class_name for annotation in read_annotations(path)}
        all_names |= class_names
        tumour_names |= select_tumour_classes(path, class_names, requested)

    def format_classes(names: set[str]) -> str:
        return format_list((name or "annotations with no class" for name in sorted(names)), 30) or "none"

    if missing := [name for name in requested if name.casefold() not in map(str.casefold, all_names)]:
        raise EvoslideError(
            f"--tumour-classes names {format_list(missing)}, and {annotations} has {format_classes(all_names)}. "
            "Give some of these."
        )
    progress.log_message(
        f"Tumour: {format_classes(tumour_names)}. Not tumour: {format_classes(all_names - tumour_names)}."
    )


def find_annotated_tumour(
    annotations: Path, slide_id: str, layout: TileLayout | None, class_list: str | None = None
) -> Mask | None:
    """Return which tiles of `layout` lie mostly in the slide's tumour annotations, or None if it has no such file.

    For `class_list`, see `check_tumour_annotations`.
    """
    path = find_annotation_file(annotations, slide_id)
    if path is None:
        return None
    if layout is None or not layout.in_pixels:
        raise EvoslideError(
            f"{path} cannot be applied to {slide_id}, whose features have no pixel coordinates. Embed the slide."
        )
    layers = _read_tumour_layers(path, path.stat().st_mtime_ns, class_list)
    return compute_coverage(layers, layout.coords - layout.origin, layout.side) > MIN_COVERAGE


def find_tumour_tiles(cases: LabelledCaseTable, samples: Sequence[TileSample], config: TrainingConfig) -> list[Mask]:
    """Return the tumour mask of each case's tile sample.

    Slides without annotations are classified by the user's classifier, or else by one that is trained here on the
    annotated training slides.
    """
    annotated: dict[int, Mask] = {}
    if config.tumour_annotations:
        for index, (slide_id, sample) in enumerate(zip(cases.slide_ids.tolist(), samples, strict=True)):
            mask = find_annotated_tumour(config.tumour_annotations, slide_id, sample.layout, config.tumour_classes)
            if mask is not None:
                annotated[index] = mask
    if len(annotated) == len(cases):
        return list(annotated.values())
    if config.tumour_classifier:
        head_arrays = TumourClassifier.load(config.tumour_classifier).head_arrays
    else:
        train_indices = [index for index in np.flatnonzero(cases.train_mask).tolist() if index in annotated]
        if not train_indices:
            raise EvoslideError(
                f"A fold has no training slide with annotations in {config.tumour_annotations}. Annotate more slides."
            )
        features = np.concatenate([samples[index].features[:, 0] for index in train_indices])
        head_arrays = fit_tumour_head(features, np.concatenate([annotated[index] for index in train_indices]))
    return [
        annotated[index] if index in annotated else predict_tumour(head_arrays, sample.features[:, 0])
        for index, sample in enumerate(samples)
    ]
