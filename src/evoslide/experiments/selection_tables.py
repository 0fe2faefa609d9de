"""The selection paper's tables, from the results of all repeats."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import wilcoxon

from evoslide.data.case_table import LabelledCaseTable
from evoslide.experiments.selection_trials import METHODS, RepeatResult
from evoslide.reduction.config import FINE_POOL_SIZE
from evoslide.reduction.selection import rank_features
from evoslide.reduction.stability import compute_stability

type Repeats = Sequence[RepeatResult]
type Rows = Iterator[dict[str, Any]]

EVOLVED_METHODS = ("EFV", "FFV")
COMPARISONS = (("EFV", "KFV"), ("EFV", "MFV"), ("FFV", "EFV"), ("FFV", "Ordered"), ("FFV", "MFV"))
SINGLE_FEATURE_COUNT = 10  # in Table III
SIGNIFICANCE_LEVEL = 0.05
MIN_SIGNIFICANT_REPEATS = 6  # with fewer, the signed-rank test cannot reach `SIGNIFICANCE_LEVEL`


def tabulate_selection(
    cases_by_organ: Mapping[str, LabelledCaseTable], repeats_by_organ: Mapping[str, Repeats]
) -> dict[str, pd.DataFrame]:
    """Return every table of the selection paper, by name."""
    tables = {}
    for name, list_rows in ROW_GENERATORS.items():
        rows = []
        for organ, cases in cases_by_organ.items():
            rows += [{"organ": organ} | row for row in list_rows(cases, repeats_by_organ[organ])]
        tables[name] = pd.DataFrame(rows)
    f1 = tables["repeats"].pivot(index=["organ", "diagnosis", "repeat"], columns="method", values="f1")
    sizes = tables["compression"].set_index(["organ", "method"])["size"]
    tables["table_2"] = _tabulate_mean_f1(f1, sizes, ("EFV", "MFV", "KFV"))
    tables["table_4"] = _tabulate_mean_f1(f1, sizes, ("FFV", "EFV", "Ordered"))
    tables["wilcoxon"] = _tabulate_tests(f1)
    tables["wins"] = _count_outcomes(tables["wilcoxon"])
    tables["difficulty"] = _rank_organs(f1)
    return tables


# In these functions, `f1` has a row for each organ, diagnosis and repeat, and a column for each method.


def _tabulate_mean_f1(f1: pd.DataFrame, sizes: pd.Series, methods: Sequence[str]) -> pd.DataFrame:
    available_methods = [method for method in methods if method in f1]
    table = f1.groupby(["organ", "diagnosis"])[available_methods].mean().reset_index()
    for method in EVOLVED_METHODS:
        if method in methods:
            table[f"{method} size"] = [sizes[organ, method] for organ in table["organ"]]
    return table


def _tabulate_tests(f1: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (organ, diagnosis), scores in f1.groupby(["organ", "diagnosis"]):
        for method, reference in COMPARISONS:
            if reference in f1:
                outcome, p_value = _test_differences(scores[method] - scores[reference])
                rows.append((organ, diagnosis, f"{method} against {reference}", outcome, p_value))
    return pd.DataFrame(rows, columns=["organ", "diagnosis", "comparison", "outcome", "p"])


def _test_differences(differences: pd.Series) -> tuple[str, float]:
    """Return "win", "tie" or "loss" by Wilcoxon's signed-rank test of paired `differences`, and the p-value."""
    differences = differences.dropna().round(12)  # so that rounding errors do not break ties
    p_value = float(wilcoxon(differences).pvalue) if differences.any() else 1.0
    if p_value >= SIGNIFICANCE_LEVEL:
        return "tie", p_value
    signed_rank_sum = np.sign(differences) @ differences.abs().rank()
    return "win" if signed_rank_sum > 0 else "loss", p_value


def _count_outcomes(tests: pd.DataFrame) -> pd.DataFrame:
    counts = pd.crosstab(tests["comparison"], tests["outcome"])
    return counts.reindex(columns=["win", "tie", "loss"], fill_value=0).reset_index()


def _rank_organs(f1: pd.DataFrame) -> pd.DataFrame:
    available_methods = [method for method in METHODS if method in f1]
    table = f1.groupby("organ")[available_methods].mean().sort_values("FFV").reset_index()
    return table.assign(rank=np.arange(1, len(table) + 1))


# These functions yield one organ's rows. Those of a single repeat use the first.


def _list_class_counts(cases: LabelledCaseTable, repeats: Repeats) -> Rows:
    for index, name in enumerate(cases.task.stratum_names):
        slide_count = int((cases.targets == index).sum())
        yield {"diagnosis": name, "slides": slide_count, "test slides": int(repeats[0].test_counts[index])}


def _list_f1_scores(cases: LabelledCaseTable, repeats: Repeats) -> Rows:
    for method in repeats[0].class_f1:
        for repeat, result in enumerate(repeats):
            for name, f1 in zip(cases.task.stratum_names, result.class_f1[method], strict=True):
                yield {"diagnosis": name, "repeat": repeat, "method": method, "f1": f1}


def _list_single_features(cases: LabelledCaseTable, repeats: Repeats) -> Rows:
    f1 = repeats[0].single_feature_f1
    front_f1 = f1[np.isfinite(f1)]
    for feature in rank_features(repeats[0].frequency_scores)[: min(SINGLE_FEATURE_COUNT, len(front_f1))]:
        yield {
            "feature": feature,
            "F1 alone": f1[feature],
            "share beaten": np.mean(front_f1 < f1[feature]),
            "above mean": f1[feature] - front_f1.mean(),
            "of": len(front_f1),
        }


def _list_stability(cases: LabelledCaseTable, repeats: Repeats) -> Rows:
    for method in EVOLVED_METHODS:
        subsets = [result.subsets[method] for result in repeats]
        if stability := compute_stability(subsets, cases.features.feature_count):
            yield {"method": method} | stability.to_json()


def _list_compression(cases: LabelledCaseTable, repeats: Repeats) -> Rows:
    mean_tile_count = np.mean(np.asarray(cases.features.tile_counts)) if cases.features.has_tiles else np.nan
    for method in EVOLVED_METHODS:
        size = float(np.mean([len(result.subsets[method]) for result in repeats]))
        ratio = cases.features.feature_count / size
        yield {"method": method, "size": size, "ratio to MFV": ratio, "ratio to KFV": ratio * mean_tile_count}


def _list_frequencies(cases: LabelledCaseTable, repeats: Repeats) -> Rows:
    scores = repeats[0].frequency_scores
    for feature in rank_features(scores)[:FINE_POOL_SIZE]:
        yield {"feature": feature, "score": scores[feature]}


def _list_fronts(cases: LabelledCaseTable, repeats: Repeats) -> Rows:
    for stage, front in repeats[0].fronts.items():
        sizes, validation_f1, test_f1 = front.T
        for partition, scores in (("validation", validation_f1), ("test", test_f1)):
            for size, score in zip(sizes, scores, strict=True):
                yield {"front": f"{stage}, {partition}", "size": int(size), "macro_f1": score}


def _list_class_fronts(cases: LabelledCaseTable, repeats: Repeats) -> Rows:
    for class_index, size, f1 in repeats[0].class_fronts:
        yield {"diagnosis": cases.task.stratum_names[int(class_index)], "size": int(size), "validation_f1": f1}


ROW_GENERATORS = {
    "table_1": _list_class_counts,
    "repeats": _list_f1_scores,
    "table_3": _list_single_features,
    "table_5": _list_stability,
    "compression": _list_compression,
    "figure_3": _list_frequencies,
    "figure_4": _list_fronts,
    "figure_6": _list_class_fronts,
}
