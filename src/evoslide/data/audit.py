"""Warnings about what in a cohort could make its scores misleading.

The functions take a frame with one row for each slide and the columns slide_id, label, patient, hospital and organ,
and patient_index, which is equal for the slides of one patient.
"""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from evoslide.data.case_table import DEFAULT_ORGAN
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.errors import format_list, pluralize

NO_PATIENT_WARNING = (
    "There is no patient column, so slides were taken to be independent. If a patient has several, scores are too high."
)
MIN_CLASS_PATIENTS = 10
MAX_SITE_ERROR_REDUCTION = 0.3  # fraction of the majority-class errors that knowing the site may remove
MAX_INK_RATE_DIFFERENCE = 0.3  # between two classes' fractions of inked slides
MAX_CLUSTER_SEPARATION = 3.0  # distance between two clusters of vectors, in cluster radii
MAX_CLUSTERED_SLIDES = 2000


def format_organ_suffix(organ: str) -> str:
    """Return " in <organ>", or nothing for a cohort without organs."""
    return "" if organ == DEFAULT_ORGAN else f" in {organ}"


def audit_metadata(slides: pd.DataFrame, original_indices: Ints) -> Iterator[str]:
    """Yield warnings that need no features. `original_indices` gives each slide's first duplicate, itself or -1."""
    labelled = slides[slides["label"] != ""]
    yield from _check_patients(labelled)
    yield from _check_duplicates(slides, original_indices)
    for organ, organ_slides in labelled.groupby("organ"):
        yield from _check_class_sizes(organ_slides, format_organ_suffix(organ))
        yield from _check_site_confounding(organ_slides, format_organ_suffix(organ))


def audit_features(slides: pd.DataFrame, vectors: Floats, inked_slide_ids: Collection[str]) -> Iterator[str]:
    """Yield warnings about the slides' mean `vectors` (slides, features), and about pen ink."""
    for organ, indices in slides.groupby("organ").indices.items():
        organ_slides, suffix = slides.iloc[indices], format_organ_suffix(organ)
        yield from _check_ink(organ_slides[organ_slides["label"] != ""], inked_slide_ids, suffix)
        sampled = indices[:: 1 + len(indices) // MAX_CLUSTERED_SLIDES]
        yield from _check_mixed_encoders(slides["slide_id"].iloc[sampled], vectors[sampled], suffix)


def _check_patients(slides: pd.DataFrame) -> Iterator[str]:
    is_blank = slides["patient"] == ""
    if is_blank.all():
        yield NO_PATIENT_WARNING
    elif is_blank.any():
        slide_ids = format_list(slides["slide_id"][is_blank])
        yield f"Slides with no patient ({is_blank.sum():,}) were taken to be independent: {slide_ids}."
    by_patient = slides[~is_blank].groupby(["organ", "patient_index"])
    patients = by_patient["patient"].first()[by_patient["label"].nunique() > 1]
    if len(patients):
        yield (
            f"Conflicting labels within {pluralize(len(patients), 'patient')}: {format_list(patients)}. "
            "Each slide keeps its own."
        )


def _check_duplicates(slides: pd.DataFrame, original_indices: Ints) -> Iterator[str]:
    slide_ids, labels = slides["slide_id"].to_numpy(), slides["label"].to_numpy()
    duplicates = np.flatnonzero((original_indices >= 0) & (original_indices != np.arange(len(slides))))
    if not len(duplicates):
        return
    pairs = format_list(f"{slide_ids[index]} = {slide_ids[original_indices[index]]}" for index in duplicates)
    warning = f"{pluralize(len(duplicates), 'duplicate slide')}: {pairs}. Duplicates are kept in one fold."
    if conflict_count := int((labels[duplicates] != labels[original_indices[duplicates]]).sum()):
        warning += f" {conflict_count:,} of them carry different labels."
    yield warning


def _check_class_sizes(slides: pd.DataFrame, organ_suffix: str) -> Iterator[str]:
    patient_counts = slides.groupby("label")["patient_index"].nunique()
    small_classes = patient_counts[patient_counts < MIN_CLASS_PATIENTS].sort_values()
    if len(patient_counts) == 1:
        label = patient_counts.index[0]
        yield f"There is one diagnosis{organ_suffix}, {label}, so no score can show that classes are told apart."
    elif len(small_classes):
        classes = format_list(f"{label} ({pluralize(count, 'patient')})" for label, count in small_classes.items())
        yield f"Too small to score reliably{organ_suffix}: {classes}."


def _check_site_confounding(slides: pd.DataFrame, organ_suffix: str) -> Iterator[str]:
    patients = slides[slides["hospital"] != ""].drop_duplicates(["patient_index", "label", "hospital"])
    crosstab = pd.crosstab(patients["hospital"], patients["label"])
    if min(crosstab.shape) < 2:
        return
    counts = crosstab.to_numpy()
    single_site_classes = crosstab.columns[(counts > 0).sum(axis=0) == 1]
    if len(single_site_classes):
        yield (
            f"Class and hospital cannot be told apart{organ_suffix} for {format_list(single_site_classes)}: "
            "all slides come from one hospital."
        )
    majority_accuracy = counts.sum(axis=0).max() / counts.sum()
    site_accuracy = _compute_site_accuracy(counts)
    if site_accuracy - majority_accuracy > MAX_SITE_ERROR_REDUCTION * (1 - majority_accuracy):
        yield (
            f"The hospital alone predicts the label{organ_suffix} for {site_accuracy:.0%} of patients (the majority "
            f"class: {majority_accuracy:.0%}), so a model can score by recognising the hospital."
        )


def _compute_site_accuracy(counts: Ints) -> float:
    """Return the leave-one-out accuracy of predicting a patient's class from `counts` (sites, classes)."""
    prior = counts.sum(axis=0) / counts.sum()
    correct_count = 0
    for label, left_out in enumerate(np.eye(len(prior))):
        predicted = (counts - left_out + prior / 2).argmax(axis=1)  # the prior breaks ties
        correct_count += counts[predicted == label, label].sum()
    return float(correct_count / counts.sum())


def _check_ink(slides: pd.DataFrame, inked_slide_ids: Collection[str], organ_suffix: str) -> Iterator[str]:
    """Inked tiles are left out, but the gaps that they leave can still reveal a class."""
    ink_rates = slides["slide_id"].isin(inked_slide_ids).groupby(slides["label"]).mean()
    if len(ink_rates) > 1 and ink_rates.max() - ink_rates.min() > MAX_INK_RATE_DIFFERENCE:
        yield (
            f"Pen ink correlates with the label{organ_suffix}: it is on {ink_rates.max():.0%} of "
            f"{ink_rates.idxmax()} slides and {ink_rates.min():.0%} of {ink_rates.idxmin()} slides. "
            "Inked tiles are left out, but see the contact sheet."
        )


def _check_mixed_encoders(slide_ids: pd.Series, vectors: Floats, organ_suffix: str) -> Iterator[str]:
    """Files that state no encoder may still come from two. Their vectors then form two distant clusters."""
    if len(vectors) < 6 or vectors.shape[1] < 16:
        return
    centred = vectors - vectors.mean(axis=0)
    projections = centred @ centred[(centred**2).sum(axis=1).argmax()]
    in_cluster = projections > (projections.min() + projections.max()) / 2
    if not in_cluster.any():
        return
    first, second = centred[in_cluster], centred[~in_cluster]
    distance = np.linalg.norm(first.mean(axis=0) - second.mean(axis=0))
    radius = np.sqrt(max(first.var(axis=0).sum(), second.var(axis=0).sum()))
    if distance > MAX_CLUSTER_SEPARATION * radius:
        minority = slide_ids[in_cluster if in_cluster.mean() <= 0.5 else ~in_cluster]
        yield f"Some vectors{organ_suffix} lie far from the rest, as if from another encoder: {format_list(minority)}."
