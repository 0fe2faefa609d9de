"""Sheets and tables of vectors, in the formats and with the irregularities of real ones."""

import numpy as np
import pandas as pd
import pytest
from synthetic_inputs import create_cohort

from evoslide import EvoslideError, check
from evoslide.data.columns import SheetOptions
from evoslide.data.given_folds import read_folds
from evoslide.data.sheet import read_sheet
from evoslide.data.source import open_source
from evoslide.utils import limits

SLIDE_IDS = ["007", "7", "1E5", "NA", "12.10", "a.b"]  # type inference or suffix removal would change these
LABELS = ["LUSC", "LUAD"] * 3
EXPECTED_LABELS = dict(zip(SLIDE_IDS, LABELS, strict=True))
CLEAN_CSV = "slide_id,label\n" + "".join(f"{slide_id},{label}\n" for slide_id, label in EXPECTED_LABELS.items())
CSV_VARIANTS = {
    "semicolons and a BOM": "\ufeff" + CLEAN_CSV.replace(",", ";"),
    "tabs and CRLF": CLEAN_CSV.replace(",", "\t").replace("\n", "\r\n"),
    "title and empty rows": "Our cohort, 2026\n\n" + CLEAN_CSV.replace("\n", "\n,\n"),
    "letter case and whitespace": (
        CLEAN_CSV.replace("slide_id,label", " Slide ID , DIAGNOSIS").replace("7,LUAD", "7 , luad ")
    ),
    "trailing period and NUL": CLEAN_CSV.replace("7,LUAD", "7,LUAD.").replace("a.b,LUAD", "a.b,LUAD\0"),
    "file suffixes": CLEAN_CSV.replace(",L", ".svs,L"),
    "Windows paths": CLEAN_CSV.replace(",L", ".h5,L").replace("\n", "\nC:\\data\\", 6),
    "duplicate row": CLEAN_CSV + "NA,LUAD\n",
}


@pytest.fixture
def vectors_path(tmp_path, rng):
    """Return a table with a vector of 8 features for each of `SLIDE_IDS`."""
    path = tmp_path / "vectors.npz"
    np.savez(path, slide_id=SLIDE_IDS, features=rng.normal(size=(len(SLIDE_IDS), 8)))
    return path


def get_used_labels(check_result):
    """Return the label of each slide whose status is `used`, by slide id."""
    used_rows = check_result.table[check_result.table["status"] == "used"]
    return dict(zip(used_rows["slide_id"], used_rows["label"], strict=True))


def check_csv(vectors_path, csv_text, **options):
    """Run `check` on a sheet that holds `csv_text`."""
    sheet_path = vectors_path.with_name("sheet.csv")
    sheet_path.write_bytes(csv_text.encode())
    return check(vectors_path, sheet_path, **options)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_the_same_labels(vectors_path, variant):
    assert get_used_labels(check_csv(vectors_path, CSV_VARIANTS[variant])) == EXPECTED_LABELS


def test_xlsx_and_parquet_give_the_same_labels_as_csv(vectors_path, tmp_path):
    table = pd.DataFrame({"slide_id": SLIDE_IDS, "label": LABELS})
    table.to_parquet(tmp_path / "sheet.parquet")
    with pd.ExcelWriter(tmp_path / "sheet.xlsx") as workbook:
        pd.DataFrame({"Notes": ["see next"]}).to_excel(workbook, sheet_name="Read me")
        table.to_excel(workbook, sheet_name="Cases", startrow=2, index=False)
    expected = get_used_labels(check_csv(vectors_path, CLEAN_CSV))
    for filename in ("sheet.parquet", "sheet.xlsx"):
        assert get_used_labels(check(vectors_path, tmp_path / filename)) == expected


def test_vertically_merged_xlsx_cell_applies_to_each_row(tmp_path):
    table = pd.DataFrame({"patient_id": list("aabbcc"), "label": list("xxyyxx"), "slide_id": SLIDE_IDS, "note": ""})
    table.set_index(["patient_id", "label", "slide_id"]).to_excel(tmp_path / "sheet.xlsx", merge_cells=True)
    rows = read_sheet(tmp_path / "sheet.xlsx", SheetOptions()).rows
    assert list(rows["patient"]) == list("aabbcc")
    assert list(rows["label"]) == list("xxyyxx")


@pytest.mark.parametrize("merge_cells", [False, True])
def test_ods_is_read_with_or_without_merged_cells(tmp_path, merge_cells):
    path = tmp_path / "sheet.ods"
    table = pd.DataFrame({"patient_id": list("aabbcc"), "slide_id": SLIDE_IDS, "label": list("xxyyxx")})
    table.set_index(["patient_id", "slide_id"]).to_excel(path, engine="odf", merge_cells=merge_cells)
    assert list(read_sheet(path, SheetOptions()).rows["patient"]) == list("aabbcc")


@pytest.mark.parametrize(
    ("csv_text", "expected_message"),
    [
        ("slide_id,label,diagnosis\n7,a,b\n", "--label"),
        (CLEAN_CSV + "7,LUSC\n", "different values"),
        (CLEAN_CSV + "x,LUAD,grade 2\n", "more cells"),
        ("slide_id,label\n", "no rows"),
        ("", "empty"),
        ("slide_id,label\nzzz,a\n", "No labelled row"),
    ],
)
def test_ambiguous_or_unusable_sheet_is_refused_with_its_cause(vectors_path, csv_text, expected_message):
    with pytest.raises(EvoslideError, match=expected_message):
        check_csv(vectors_path, csv_text)


def test_every_row_and_file_has_a_status(vectors_path):
    result = check_csv(vectors_path, "slide_id,label\n7,a\n12.1,a\n1E5,n/a\nNA,b\n,b\n")
    assert result.table["status"].tolist() == ["used", "no file", "unlabelled", "used", "no id", *["no row"] * 3]
    assert "12.10" in result.table["detail"][1]  # is suggested for 12.1
    assert "independent" in result.warnings[0]  # there is no patient column


def test_tcga_barcode_gives_the_patient_and_conflicting_labels_get_a_warning(tmp_path):
    dataset = create_cohort(patient_count=4, slides_per_patient=1)
    barcodes = [f"TCGA-AB-000{index // 2}-01Z-00-DX{index}" for index in range(4)]
    dataset.sheet = dataset.sheet[["label"]].assign(slide_id=barcodes)
    result = check(*dataset.write(tmp_path))
    assert result.table["patient"].tolist() == ["TCGA-AB-0000"] * 2 + ["TCGA-AB-0001"] * 2
    assert "Conflicting labels within 2 patients" in result.warnings[0]


def test_stamp_clinical_and_slide_tables_are_joined(vectors_path, tmp_path):
    slide_table = tmp_path / "slides.csv"
    slide_table.write_text("PATIENT,FILENAME\np1,007.h5\np1,7.h5\np2,NA.h5\n")
    result = check_csv(vectors_path, "PATIENT,isMSIH\np1,yes\np2,no\n", label="isMSIH", slide_table=slide_table)
    assert get_used_labels(result) == {"007": "yes", "7": "yes", "NA": "no"}


def test_clam_split_files_are_read_in_both_layouts(tmp_path):
    (tmp_path / "sheet.csv").write_text(CLEAN_CSV)
    (tmp_path / "splits_0.csv").write_text(",train,val,test\n0,007,7,NA\n1,1E5,,12.10\n")
    (tmp_path / "splits_1_bool.csv").write_text(",train,val,test\n7,True,False,False\n007,False,False,True\n")
    splits, is_pooled = read_folds(read_sheet(tmp_path / "sheet.csv", SheetOptions()), str(tmp_path))
    assert splits["splits_0"].tolist() == ["train", "val", "train", "test", "test", ""]
    assert splits["splits_1"].tolist()[:3] == ["test", "train", ""]
    assert not is_pooled


@pytest.mark.parametrize(
    ("suffix", "csv_options"),
    [(".csv", {}), (".csv", {"sep": ";", "decimal": ","}), (".csv", {"sep": "\t"}), (".parquet", None)],
)
def test_numeric_metadata_columns_are_not_read_as_features(tmp_path, suffix, csv_options):
    dataset, path = create_cohort(feature_count=12), tmp_path / f"table{suffix}"
    metadata = dataset.sheet.assign(label=1, age=60, fold_0=1, fold_1=2)
    table = pd.concat([metadata, pd.DataFrame(dataset.vectors).add_prefix("f")], axis=1)
    table = table[sorted(table)]  # f10 now precedes f2
    if suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False, **csv_options)
    assert open_source(path, sheet_path=path).vectors == pytest.approx(dataset.vectors)


def test_vector_with_nan_fails_only_its_slide(tmp_path, run_cli):
    dataset = create_cohort()
    dataset.vectors[3, 2] = np.nan
    assert "s003" in run_cli("check", *dataset.write(tmp_path), exit_status=1).stderr


def test_feature_count_limit_is_enforced(vectors_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FEATURES", 7)
    with pytest.raises(EvoslideError, match="8 features, and the limit is 7"):
        check_csv(vectors_path, CLEAN_CSV)
