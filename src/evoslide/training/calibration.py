"""Fitting a predictor's calibration, on patients that its head was not trained on."""

from collections.abc import Sequence

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.heads.inputs import HeadConfig
from evoslide.heads.linear import MAX_COMPACT_SIZE
from evoslide.tasks.predictions import Calibration
from evoslide.utils.arrays import Floats


def fit_calibration(
    cases: LabelledCaseTable,
    holdouts: Sequence[LabelledCaseTable],
    outputs: Sequence[Floats],
    head: HeadConfig,
    input_size: int,
) -> Calibration:
    """Calibrate to the prevalence in `cases`, from the uncalibrated `outputs` of each of `holdouts`, its subsets.

    The `outputs` are those of `head` on codes of dimension `input_size`.
    """
    if not holdouts:
        return Calibration()
    targets = np.concatenate([holdout.targets for holdout in holdouts])
    groups = np.concatenate([holdout.groups for holdout in holdouts])
    class_balance = head.class_balance if head.name == "logistic" and input_size <= MAX_COMPACT_SIZE else None
    return cases.task.fit_calibration(targets, np.concatenate(outputs), groups, cases.targets, class_balance)
