"""A rough estimate of one training's time on one core. The progress bar corrects it."""

import numpy as np

from evoslide.data.case_table import CaseTable
from evoslide.heads.head import HEADS
from evoslide.training.config import TrainingConfig

TYPICAL_EPOCHS = 40  # before early stopping


def estimate_training_seconds(cases: CaseTable, config: TrainingConfig) -> float:
    """Estimate the seconds that `train` and the baselines take on `cases`."""
    case_count, feature_count = cases.features.means.shape
    scatter_seconds = feature_count**2 * (case_count + feature_count / 3) * 2e-11 + case_count * feature_count * 2e-8
    seconds = 0.2 + 6 * scatter_seconds  # the baselines
    if "select" in config.methods:
        selection = config.selection
        candidate_count = selection.run_count * selection.coarse.evaluations + selection.fine.evaluations
        if selection.criterion == "knn":
            seconds += candidate_count * (2e-6 + case_count**2 * 1e-11)
        else:
            fit_count = 2 if config.methods[0] == "select" else 1  # the preferred method is fitted again
            seconds += fit_count * (candidate_count * 3e-6 + selection.run_count * scatter_seconds)
    if "project" in config.methods:
        projection = config.projection
        if projection.always_evolves:
            seconds += projection.generations * projection.population * (1e-5 + feature_count * 2e-8)
        if projection.initialisation == "closed-form":
            seconds += 0.2 + 30 * scatter_seconds
    if config.learns_pooling and (store := cases.features.store) is not None:
        tile_counts = np.asarray(cases.features.tile_counts)
        coreset_values = np.minimum(tile_counts, store.coreset_size).sum() * feature_count
        seconds += 0.5 + 20 * scatter_seconds + coreset_values * 4e-7 + tile_counts.sum() * feature_count * 6e-9
    if HEADS[config.head.name].reads_tiles:
        seconds_per_bag = 4e-4 + 1.3e-2 / config.head.batch_size
        seconds += min(config.head.max_epochs, TYPICAL_EPOCHS) * max(64, case_count) * seconds_per_bag
    return float(seconds)
