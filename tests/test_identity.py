"""Patient and site ids, missing values, and the folds that depend on them."""

import numpy as np
import pandas as pd
import pytest
from synthetic_inputs import create_cohort, load_labelled_cases

from evoslide import EvoslideError, check, fit
from evoslide.data.case_table import UNKNOWN_SITE, encode_patients
from evoslide.data.columns import SheetOptions
from evoslide.data.given_folds import read_folds
from evoslide.data.identity import is_missing_value, normalize_id
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.data.sheet import read_sheet
from evoslide.evaluation.schemes import SITE_SCHEME, plan_schemes
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.extractor import BagExtractor

PLACEHOLDERS = [
    "'--", "Unknown", "UNKNOWN", "not reported", "Not_Reported", "missing", ".", "[Not Applicable]", "[Not Evaluated]",
    "[Discrepancy]", "[Not Available]", "N/A", "#N/A", "#REF!", "-", "?",
]  # fmt: skip


def plan_site_folds(paths, **options):
    """Return the labelled cases at `paths`, the splits of their site scheme, and the report's warnings as one text."""
    loader = CaseLoader(*paths, SheetOptions(**options), SlideScope.COHORT)
    cases_by_organ = loader.create_tasks(loader.load(BagExtractor(ExtractionConfig(), jobs=1), paths[0].parent))
    [schemes] = plan_schemes(loader, cases_by_organ, None, seed=0, allow_overlap=False).values()
    splits = [split for scheme in schemes if scheme.name == SITE_SCHEME for split in scheme.splits]
    return cases_by_organ["all"], splits, " ".join(loader.warnings)


def get_unused_rows(splits):
    """Return the indices of the rows that are on neither side of any of `splits`."""
    return np.flatnonzero(~np.any([split.train_mask | split.test_mask for split in splits], axis=0)).tolist()


@pytest.mark.parametrize(
    "spellings",
    [
        ["7", "0007", "7.0", "7,0", "'007", "\uff17"],
        ["P7", "P 7", "P-7", "p_7", "P007"],
        ["1012", "1,012", "1.012E+03"],
        ["Zürich", "ZURICH"],
    ],
)
def test_spellings_of_one_id_are_equal(spellings):
    assert len(set(map(normalize_id, spellings))) == 1


def test_different_ids_stay_different():
    ids = ["1-11", "11-1", "111", "7", "70", "7.5", "P7", "7P", "12.1", "12.10"]
    assert len(set(map(normalize_id, ids))) == len(ids)


def test_patient_indices_follow_the_sorted_spellings():
    patient_ids = np.array(["p10", "p2", "", "P_10", "", "p01"])
    slide_ids = np.array(["a", "b", "007", "c", "7", "d"])
    assert encode_patients(slide_ids, patient_ids).tolist() == [2, 4, 0, 2, 1, 3]


@pytest.mark.parametrize("template", ["{:04d}", "{}.0", " {} "])
def test_spellings_of_one_patient_share_a_group(tmp_path, template):
    dataset = create_cohort()
    dataset.sheet["patient_id"] = [(template if row % 2 else "{}").format(row // 2) for row in range(80)]
    groups = load_labelled_cases(*dataset.write(tmp_path)).groups
    assert (groups[::2] == groups[1::2]).all()
    assert len(set(groups)) == 40


def test_spellings_of_one_hospital_are_one_site(tmp_path):
    dataset = create_cohort()
    dataset.sheet.loc[::2, "hospital"] = dataset.sheet["hospital"].str.replace("h", "H-0")
    assert load_labelled_cases(*dataset.write(tmp_path)).sites.max() == 2


def test_sample_barcodes_in_the_patient_column_are_one_patient(tmp_path):
    dataset = create_cohort()
    dataset.sheet["patient_id"] = [f"TCGA-AB-{row // 2:04d}-0{1 + row % 2}A" for row in range(80)]
    assert "40 patients" in check(*dataset.write(tmp_path)).summary


def test_stamp_tables_are_joined_across_spellings_but_not_on_placeholders(tmp_path):
    (tmp_path / "clinical.csv").write_text("PATIENT,label\n0007,a\nP 8,b\nUnknown,a\nUnknown,b\n01,a\n1,b\n")
    slide_table = tmp_path / "slides.csv"
    slide_table.write_text("PATIENT,FILENAME\n7.0,s0\np-8,s1\nUnknown,s2\n01,s3\n1,s4\n")
    options = SheetOptions(slide_table=slide_table)
    assert read_sheet(tmp_path / "clinical.csv", options).rows["label"].tolist() == ["a", "b", "", "a", "b"]

    slide_table.write_text("PATIENT,FILENAME\n001,s0\n")
    with pytest.raises(EvoslideError, match="could be any of 01, 1"):
        read_sheet(tmp_path / "clinical.csv", options)


@pytest.mark.parametrize("role", ["label", "patient_id", "hospital", "organ"])
def test_placeholders_equal_blank_cells_and_are_counted(tmp_path, role):
    dataset = create_cohort()
    dataset.sheet["organ"] = "lung"
    rows = range(len(PLACEHOLDERS))
    dataset.sheet.loc[rows, role] = ""
    expected = check(*dataset.write(tmp_path))
    dataset.sheet.loc[rows, role] = PLACEHOLDERS
    result = check(*dataset.write(tmp_path))
    pd.testing.assert_frame_equal(result.table, expected.table)
    assert f"Missing values: {role.removesuffix('_id')} (16 slides)." in result.summary


def test_placeholders_are_missing_scales_and_folds(tmp_path):
    (tmp_path / "sheet.csv").write_text("slide_id,label,mpp,fold\na,x,0.5,0\nb,y,Unknown,1\nc,x,'--,not reported\n")
    sheet = read_sheet(tmp_path / "sheet.csv", SheetOptions())
    assert sheet.rows["mpp"].isna().tolist() == [False, True, True]
    assert read_folds(sheet, "fold")[0].to_numpy().tolist() == [["test", "train"], ["train", "test"], ["", ""]]


@pytest.mark.parametrize("classes", [("+", "-"), ("none", "some"), ("0", "1"), ("NR", "R"), ("(+)", "(-)")])
def test_check_names_the_classes(tmp_path, classes):
    dataset = create_cohort()
    dataset.sheet["label"] = dataset.sheet["label"].map(dict(zip(["c0", "c1"], classes, strict=True)))
    first, second = sorted(classes)
    assert f"Classes: {first} (40), {second} (40)." in check(*dataset.write(tmp_path)).summary


@pytest.mark.parametrize("text", ["Unknown primary", "Equivocal", "NOS", "negative", "Other"])
def test_diagnosis_is_not_a_placeholder(text):
    assert not is_missing_value(text)


def test_slides_of_unknown_site_are_on_neither_side_of_site_folds(tmp_path):
    dataset = create_cohort()
    dataset.sheet.loc[[0, 5, 6, 7], "hospital"] = "", "Unknown", "None", "n/a"
    paths = dataset.write(tmp_path)
    cases, splits, warnings = plan_site_folds(paths)
    assert np.flatnonzero(cases.sites == UNKNOWN_SITE).tolist() == get_unused_rows(splits) == [0, 5, 6, 7]
    assert len(splits) == 3
    assert "4 slides of unknown hospital" in warnings
    assert "4 slides of unknown hospital" in check(*paths).warnings[-1]


def test_one_known_site_gives_no_site_folds(tmp_path):
    dataset = create_cohort()
    dataset.sheet["hospital"] = ["h0"] * 40 + [""] * 40
    cases, splits, _ = plan_site_folds(dataset.write(tmp_path))
    assert cases.sites is None
    assert not splits


def test_multi_site_patients_are_left_out_of_site_folds(tmp_path):
    dataset = create_cohort()
    dataset.sheet.loc[[0, 4], "hospital"] = "h1", "h2"  # these two patients link all three hospitals
    _, splits, warnings = plan_site_folds(dataset.write(tmp_path))
    assert len(splits) == 3
    assert get_unused_rows(splits) == [0, 1, 4, 5]
    assert "2 patients seen at several hospitals" in warnings


@pytest.mark.parametrize("site_sizes", [(14, 14, 12), (4, 4), (150, 8)])
def test_ids_that_collide_across_sites_need_an_option(tmp_path, site_sizes):
    dataset = create_cohort(patient_count=sum(site_sizes))
    dataset.sheet["hospital"] = np.repeat(np.arange(len(site_sizes)), 2 * np.array(site_sizes))
    dataset.sheet["patient_id"] = np.concatenate([np.arange(2 * size) // 2 + 1 for size in site_sizes])
    paths = dataset.write(tmp_path)
    with pytest.raises(EvoslideError, match=r"sheet\.csv.*--patient-ids per-hospital.*--patient-ids shared"):
        check(*paths)

    cases, splits, _ = plan_site_folds(paths, patient_ids="per-hospital")
    assert len(set(cases.groups)) == sum(site_sizes)
    assert len(splits) == len(site_sizes)
    assert not get_unused_rows(splits)
    assert f"{sum(site_sizes)} patients" in check(*paths, patient_ids="per-hospital").summary

    cases, _, warnings = plan_site_folds(paths, patient_ids="shared")
    assert len(set(cases.groups)) == max(site_sizes)
    assert "seen at several hospitals" in warnings


@pytest.mark.usefixtures("stub_report")
def test_study_scores_only_slides_of_one_known_site_by_site(tmp_path):
    dataset = create_cohort()
    dataset.sheet.loc[[0, 6, 7], "hospital"] = "h1", "", "Unknown"
    result = fit(*dataset.write(tmp_path), tmp_path / "study", method="pca", jobs=1)
    by_site = pd.read_csv(tmp_path / "study" / "predictions_hospital.csv")
    assert set(dataset.sheet["slide_id"]) - set(by_site["slide_id"]) == {"s000", "s001", "s006", "s007"}
    assert len(pd.read_csv(tmp_path / "study" / "predictions.csv")) == 80
    assert "2 slides of unknown hospital" in " ".join(result.metrics["doubts"])
