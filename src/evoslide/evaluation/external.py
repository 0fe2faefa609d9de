"""External validation: a frozen predictor's results on another cohort."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from evoslide.data.case_table import CaseTable, LabelledCaseTable
from evoslide.evaluation.baselines import MODEL_NAME
from evoslide.evaluation.retrieval_metrics import compute_label_metrics, summarize_retrieval
from evoslide.evaluation.scores import PredictionSet, bootstrap_primary_metric, compute_interval, compute_scores
from evoslide.retrieval.search_space import Neighbour
from evoslide.tasks.predictions import Predictions
from evoslide.tasks.task import Columns
from evoslide.training.predictor import Predictor
from evoslide.utils.arrays import Mask
from evoslide.utils.seeds import create_rng


@dataclass(frozen=True)
class ExternalValidationResult:
    """One organ's results. A label that the model never saw is an extra output, which is never predicted."""

    organ: str
    predictor: Predictor
    cases: LabelledCaseTable  # whose task extends the predictor's
    predictions: Predictions  # of the extended task's outputs
    is_unfamiliar: Mask
    neighbours: Sequence[Sequence[Neighbour]]  # of each case, in the model's archive

    @classmethod
    def from_predictor(
        cls,
        organ: str,
        predictor: Predictor,
        cases: CaseTable,
        is_unfamiliar: Mask,
        neighbours: Sequence[Sequence[Neighbour]],
    ) -> ExternalValidationResult:
        """Predict `cases`, all of which have a value of the predictor's target."""
        cases = cases.normalize_targets(predictor.task)
        task = predictor.task.extend(cases.target_values[predictor.task.target])
        unseen_count = task.output_count - predictor.task.output_count
        known, padding = predictor.predict_for_scoring(cases.features), ((0, 0), (0, unseen_count))
        predictions = Predictions.from_values(np.pad(known.values, padding), np.pad(known.decision_scores, padding))
        return cls(organ, predictor, cases.bind_task(task), predictions, is_unfamiliar, neighbours)

    def to_json(self) -> dict[str, Any]:
        """Serialise the organ's entry of metrics.json. `known_labels` scores only labels that the model has seen."""
        task, targets, strata = self.cases.task, self.cases.targets, self.cases.strata
        prediction_sets = [PredictionSet(targets, self.cases.groups, {MODEL_NAME: self.predictions})]
        resampled = bootstrap_primary_metric(task, prediction_sets, create_rng(0, "bootstrap"))
        low, high = compute_interval(resampled[MODEL_NAME])
        known_count = len(self.predictor.task.stratum_names)
        is_known = strata < known_count
        stratum_sizes = np.bincount(strata, minlength=len(task.stratum_names)).tolist()
        known_scores = (
            task.compute_metrics(targets[is_known], self.predictions.take(is_known)) if is_known.any() else None
        )
        return {
            **compute_scores(task, prediction_sets, MODEL_NAME),
            f"{task.primary_metric}_low": low,
            f"{task.primary_metric}_high": high,
            "unseen_labels": dict(zip(task.stratum_names[known_count:], stratum_sizes[known_count:], strict=True)),
            "known_labels": known_scores,
            **task.compute_details(targets, self.predictions),
            "search": self._score_retrieval(),
        }

    def _score_retrieval(self) -> dict[str, float] | None:
        depth = min(map(len, self.neighbours))
        if not depth:
            return None
        stratum_by_name = {name: index for index, name in enumerate(self.cases.task.stratum_names)}
        no_stratum = len(stratum_by_name)
        neighbour_strata = [
            [stratum_by_name.get(neighbour.label or "", no_stratum) for neighbour in neighbours[:depth]]
            for neighbours in self.neighbours
        ]
        return summarize_retrieval(compute_label_metrics(self.cases.strata, np.array(neighbour_strata)))

    def tabulate_figures(self) -> dict[str, Columns]:
        """Return the data of the task's figures."""
        return self.cases.task.tabulate_figures(self.cases.targets, self.predictions)

    def tabulate_predictions(self) -> pd.DataFrame:
        """Return the organ's rows of predictions.csv, without columns for the outputs that the model lacks."""
        model_task, targets = self.predictor.task, self.cases.targets
        task_columns = self.cases.task.tabulate_predictions(targets, self.predictions)
        no_predictions = Predictions.from_values(np.empty((0, model_task.output_count)))
        model_columns = model_task.tabulate_predictions(targets[:0], no_predictions)
        columns = {
            "slide_id": self.cases.slide_ids,
            "organ": self.organ,
            "method": self.predictor.method,
            "code_size": self.predictor.code.size,
        }
        table = pd.DataFrame(columns | {name: task_columns[name] for name in model_columns})
        table.insert(table.columns.get_loc("predicted") + 1, "unfamiliar", self.is_unfamiliar)
        return table
