"""A quick linear model of slide vectors, under which poolings are compared."""

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.heads.inputs import HeadConfig
from evoslide.pooling.pooling import Pooling
from evoslide.reduction.evolved_matrix import fit_closed_form_projection
from evoslide.tasks.predictions import ABSENT_LOGIT
from evoslide.tasks.task import LinearModel
from evoslide.training.samples import create_slide_sample
from evoslide.training.stages import fit_slide_head


def fit_probe(cases: LabelledCaseTable, pooling: Pooling) -> LinearModel:
    """Fit the task's closed-form directions and linear head to `cases` under `pooling`, as one affine map."""
    vectors = pooling.pool_for_head(cases.features)
    code = fit_closed_form_projection(create_slide_sample(cases, vectors), cases.task.fit_directions)
    if (detectors := pooling.get_detectors()) is not None:
        code = code.blend_with(detectors, vectors)
    head = fit_slide_head(cases, vectors, code, HeadConfig(), seed=0)
    assert code.matrix is not None and code.mean is not None
    coefficients = np.zeros((head.output_count, vectors.shape[1]))
    intercepts = np.full(head.output_count, ABSENT_LOGIT)
    slopes = head.arrays["slopes"]
    coefficients[head.trained_outputs] = slopes @ code.matrix
    intercepts[head.trained_outputs] = head.arrays["intercepts"] - slopes @ head.arrays["centre"]
    return LinearModel(coefficients, intercepts - coefficients @ code.mean)
