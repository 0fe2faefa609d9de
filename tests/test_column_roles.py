"""Columns and options whose meaning is doubtful are refused, and ordinary ones are read unasked."""

import numpy as np
import pytest
from synthetic_inputs import create_cohort

from evoslide import EvoslideError, check

PATIENT_INDICES = np.arange(80) // 2


def check_columns(directory, columns, options=None, drop=()):
    """Run `check` on 40 patients with two slides each, after adding `columns` and removing `drop`."""
    dataset = create_cohort()
    dataset.sheet = dataset.sheet.drop(columns=list(drop)).assign(**columns)
    return check(*dataset.write(directory), **options or {})


@pytest.mark.parametrize(
    "name",
    ["case_submitter_id", "cases.submitter_id", "bcr_patient_barcode", "Patient No", "Pt ID", "Case number", "MRN"],
)
def test_usual_patient_column_is_found(tmp_path, name):
    assert "40 patients" in check_columns(tmp_path, {name: PATIENT_INDICES}, drop=["patient_id"]).summary


@pytest.mark.parametrize("flags", [(0, 1), ("case", "control"), ("TRUE", "FALSE")])
def test_case_control_flag_is_not_the_patient(tmp_path, flags):
    columns = {"case": np.array(flags)[PATIENT_INDICES % 2]}
    assert "40 patients" in check_columns(tmp_path, columns | {"mrn": PATIENT_INDICES}, drop=["patient_id"]).summary
    with pytest.raises(EvoslideError, match=r"Column case .*--patient"):
        check_columns(tmp_path, columns, drop=["patient_id"])


@pytest.mark.parametrize(
    ("name", "template"),
    [("study_id", "{}"), ("Proband", "{}"), ("anon patient key", "x{}"), ("Fall", "K-{:03d}"), ("who", "{}")],
)
def test_unrecognised_column_of_patients_needs_an_option(tmp_path, name, template):
    columns = {name: [template.format(index) for index in PATIENT_INDICES]}
    with pytest.raises(EvoslideError, match=rf"sheet\.csv.*{name}.*--patient none"):
        check_columns(tmp_path, columns, drop=["patient_id"])
    assert "40 patients" in check_columns(tmp_path, columns, {"patient": name}, ["patient_id"]).summary
    assert "independent" in check_columns(tmp_path, columns, {"patient": "none"}, ["patient_id"]).warnings[0]


@pytest.mark.parametrize(
    "columns",
    [{"case_id": np.arange(80), "mrn": PATIENT_INDICES}, {"case": PATIENT_INDICES % 3, "mrn": PATIENT_INDICES}],
)
def test_patient_columns_that_disagree_need_an_option(tmp_path, columns):
    with pytest.raises(EvoslideError, match=r"case.*mrn.*--patient"):
        check_columns(tmp_path, columns, drop=["patient_id"])


@pytest.mark.parametrize("drop", [[], ["patient_id"]])
def test_clinical_columns_are_not_taken_for_patients(tmp_path, drop):
    columns = {
        "patient_age": 30 + PATIENT_INDICES,
        "patient_fold": PATIENT_INDICES % 5,
        "os_days": 7 * PATIENT_INDICES,
        "purity": PATIENT_INDICES / 41,
        "surgery": [f"{1980 + index}-01-02" for index in PATIENT_INDICES],
        "stage": [f"T{index % 4}" for index in PATIENT_INDICES],
        "block_id": ["A1", "A2"] * 40,
        "scan_id": np.arange(80),
    }
    assert "80 labelled slides" in check_columns(tmp_path, columns, drop=drop).summary


def test_equivalent_or_finer_id_columns_are_not_doubtful(tmp_path):
    columns = {"mrn": 1000 - PATIENT_INDICES, "case_number": np.arange(80)}
    assert "40 patients" in check_columns(tmp_path, columns).summary


@pytest.mark.parametrize(
    "values",
    [
        30 + PATIENT_INDICES,
        50 + PATIENT_INDICES % 12,
        PATIENT_INDICES,
        PATIENT_INDICES / 41,
        [f"{index},5" for index in PATIENT_INDICES],
        [f"{50 + index} years" if index else ">89" for index in PATIENT_INDICES],
    ],
)
def test_measurements_are_refused_as_labels(tmp_path, values):
    with pytest.raises(EvoslideError, match=r"sheet\.csv.*--target, which is not available yet"):
        check_columns(tmp_path, {"label": values})


def test_column_of_matched_pairs_is_a_question(tmp_path):
    indices = np.arange(len(PATIENT_INDICES))
    columns = {"who": [f"K{index // 2}" for index in indices], "label": np.array(["normal", "tumour"])[indices % 2]}
    with pytest.raises(EvoslideError, match=r"who.*--patient"):
        check_columns(tmp_path, columns, drop=["patient_id"])


@pytest.mark.parametrize(
    "classes", [[1, 2, 3], [6, 7, 8, 9, 10], range(11), range(1, 14), range(8010, 8130, 10), [0.5, 1.5]]
)
def test_grades_and_class_codes_are_classes(tmp_path, classes):
    labels = np.array(classes)[PATIENT_INDICES % len(classes)]
    assert f"{len(classes)} classes" in check_columns(tmp_path, {"label": labels}).summary


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["--label", "a", "--label=b"], "--label"),
        (["--seed", "1", "--seed", "2"], "--seed"),
        (["--output", "elsewhere"], "--output"),
    ],
)
def test_repeated_option_is_refused(tmp_path, run_cli, arguments, flag):
    result = run_cli("fit", *create_cohort().write(tmp_path), "-o", tmp_path / "study", *arguments, exit_status=2)
    assert f"{flag} was given 2 times" in result.stderr
    assert not (tmp_path / "study").exists()


def test_repeatable_option_is_accepted(tmp_path, run_cli):
    arguments = ["--only", "selection", "--only", "oken", "--overwrite", "--overwrite"]
    result = run_cli(
        "compare", tmp_path / "a.npz", tmp_path / "a.csv", "-o", tmp_path / "out", *arguments, exit_status=2
    )
    assert "not found" in result.stderr


def test_list_for_a_single_value_is_refused(tmp_path):
    with pytest.raises(EvoslideError, match="label takes one value, not a list"):
        check(*create_cohort().write(tmp_path), label=["label", "hospital"])
