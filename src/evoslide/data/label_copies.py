"""Feature columns that copy or recode the label."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from evoslide.data.columns import SheetOptions
from evoslide.data.ids import match_ids
from evoslide.utils import limits
from evoslide.utils.arrays import Floats, Ints, encode_labels

MIN_SHARED_INFORMATION = 0.6  # of the smaller entropy; a binary label with 8 % of its values flipped has that much
MAX_CHANCE_COPIES = 0.01  # expected in a table of independent columns
MAX_SAMPLED_ROWS = 2000


def find_label_copies(vectors: Floats, slide_ids: Sequence[str], sheet_path: Path, options: SheetOptions) -> list[int]:
    """Return the columns of `vectors` (slides, features) that determine the sheet's label, or that it determines."""
    sampled = np.random.default_rng(0).permutation(len(vectors))[:MAX_SAMPLED_ROWS]
    level_counts = 1 + (np.diff(np.sort(vectors[sampled], axis=0), axis=0) > 0).sum(axis=0)
    columns = np.flatnonzero((level_counts > 1) & (level_counts <= min(len(sampled) // 2, limits.MAX_CLASSES)))
    if not len(columns):
        return []
    from evoslide.data.sheet import read_sheet

    rows = read_sheet(sheet_path, options, require_labels=False).rows
    rows = rows[rows["label"] != ""]
    indices = np.array(match_ids(rows["id"].tolist(), slide_ids), int)
    labels, indices = encode_labels(rows["label"].to_numpy(str))[indices >= 0], indices[indices >= 0]
    min_evidence = np.log(len(columns) / MAX_CHANCE_COPIES)
    return [column for column in columns.tolist() if _is_copy(vectors[indices, column], labels, min_evidence)]


def _is_copy(values: Floats, labels: Ints, min_evidence: float) -> bool:
    """Compare the mutual information of `values` and `labels` with their entropies, and with chance."""
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return False
    levels, labels = encode_labels(values[is_finite]), encode_labels(labels[is_finite])
    entropies = _compute_entropy(levels), _compute_entropy(labels)
    information = sum(entropies) - _compute_entropy(levels * (labels.max() + 1) + labels)
    # Levels of few slides predict their labels by chance. Shuffling the labels measures how much.
    shuffled = np.random.default_rng(0).permutation(labels)
    chance = sum(entropies) - _compute_entropy(levels * (labels.max() + 1) + shuffled)
    excess = information - chance
    return bool(excess >= MIN_SHARED_INFORMATION * (min(entropies) - chance) and len(levels) * excess >= min_evidence)


def _compute_entropy(values: Ints) -> float:
    probabilities = np.unique(values, return_counts=True)[1] / len(values)
    return float(-probabilities @ np.log(probabilities))
