"""The control that shows whether a pooling reads the tissue, or only the number of tiles.

The highest of many scores exceeds the highest of few. Where one class has larger slides, a learned pooling can
therefore beat the mean on pure noise. It then does no better on the real slides than on slides of the same sizes whose
tiles are drawn from all classes.
"""

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.pooling.packed_tiles import PackedTiles
from evoslide.pooling.pooling import Pooling
from evoslide.tasks.task import LinearModel
from evoslide.utils.arrays import Floats
from evoslide.utils.metrics import softmax

MAX_SIZE_P_VALUE = 0.01


def is_size_confounded(cases: LabelledCaseTable) -> bool:
    """Return whether the tile counts of `cases` differ between strata, by a Kruskal-Wallis test."""
    from scipy.stats import kruskal

    tile_counts = np.asarray(cases.features.tile_counts)
    if np.ptp(tile_counts) == 0:
        return False
    samples = [tile_counts[cases.strata == stratum] for stratum in np.unique(cases.strata)]
    return bool(kruskal(*samples).pvalue < MAX_SIZE_P_VALUE)


def compute_control_outputs(
    holdout: LabelledCaseTable, pooling: Pooling, probe: LinearModel, rng: np.random.Generator
) -> Floats:
    """Return the outputs (cases, outputs) of slides that keep their size and mean, with tiles from all of `holdout`."""
    features = holdout.features
    packed = PackedTiles.from_coresets(features)
    logits = pooling.compute_logits(packed.tiles, np.zeros(features.feature_count, np.float32))
    tile_outputs = packed.tiles @ probe.coefficients.T.astype(np.float32)
    cumulative_masses = np.cumsum(np.exp(packed.segments.log_masses), dtype=np.float64)
    shifts = []
    for tile_count in np.asarray(features.tile_counts).tolist():
        drawn = np.searchsorted(cumulative_masses, rng.random(tile_count) * cumulative_masses[-1])
        shifts.append((softmax(logits[drawn]) - 1 / tile_count) @ tile_outputs[drawn])
    return probe.compute_outputs(features.means) + np.array(shifts)
