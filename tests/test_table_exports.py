"""Tables as cBioPortal, the GDC, CLAM and spreadsheet programs export them."""

import numpy as np
import pandas as pd
import pytest
from odf import opendocument
from odf import table as odf_table
from odf import text as odf_text

from evoslide import EvoslideError, check
from evoslide.data.columns import SheetOptions
from evoslide.data.given_folds import read_folds
from evoslide.data.sheet import read_sheet
from evoslide.io import text_encoding

CBIOPORTAL_ROWS = (
    "#Patient Identifier\tSubtype\tDiagnosis Age\n#Code\tSubtype\tAge\n#STRING\tSTRING\tNUMBER\n#1\t1\t1\n"
)
BARCODES = [
    "TCGA-AB-0001-01Z-00-DX1.8923A151",
    "TCGA-AB-0001-01Z-00-DX10.17CE3683",
    "TCGA-AB-0001-11A-01-TS1.D4FF32CD",
    "TCGA-AB-0002-01Z-00-DX1.90F67FDF",
]


def read_rows(directory, text, encoding="utf-8"):
    """Return the normalised rows of a sheet that holds `text`."""
    path = directory / "sheet.csv"
    path.write_bytes(text.encode(encoding))
    return read_sheet(path, SheetOptions()).rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["Zürich", "Hôpital Saint-Éloi", "São Paulo", "Tromsø", "Coruña", "O\u2019Neil", "é"])
def test_short_sheet_is_decoded(tmp_path, encoding, name):
    rows = read_rows(tmp_path, f"slide_id,label,hospital\r\na,x,Bern\r\nb,y,{name}\r\n", encoding)
    assert rows["hospital"].tolist() == ["Bern", name]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("block_bytes", range(200, 212, 2))
def test_accent_beyond_the_first_block_is_decoded(tmp_path, monkeypatch, encoding, block_bytes):
    monkeypatch.setattr(text_encoding, "_BLOCK_BYTES", block_bytes)
    text = "slide_id,label\n" + "a,x\n" * 100 + "b,Größe\n" * 100
    assert set(read_rows(tmp_path, text, encoding)["label"]) == {"x", "Größe"}


def test_unsupported_encoding_is_refused(tmp_path):
    with pytest.raises(EvoslideError, match=r"sheet\.csv is not text in UTF-8.*CSV UTF-8"):
        read_rows(tmp_path, "slide_id,label\n" + "a,аденокарцинома\n" * 9, "cp1251")


@pytest.mark.parametrize(
    "header",
    [
        CBIOPORTAL_ROWS + "PATIENT_ID\tSUBTYPE\tAGE\n",
        "# slide\tlabel\tage\nslide_id\tlabel\tage\n",
        "#slide_id\tlabel\tage\n",
    ],
)
def test_comment_rows_are_skipped_unless_they_are_the_header(tmp_path, header):
    rows = read_rows(tmp_path, header + "P-1\tcase\t50\nP-2\tcontrol\t51\n")
    assert rows[["id", "label"]].to_numpy().tolist() == [["P-1", "case"], ["P-2", "control"]]


def test_merged_ods_cell_applies_to_each_row(tmp_path):
    table = pd.DataFrame({"patient_id": list("aabbbc"), "label": list("xxyyyx"), "slide_id": list("123456"), "n": ""})
    with pd.ExcelWriter(tmp_path / "sheet.ods", engine="odf") as workbook:
        pd.DataFrame({"Notes": ["see next"]}).to_excel(workbook, sheet_name="Read me")
        table.set_index(["patient_id", "label", "slide_id"]).to_excel(workbook, sheet_name="Cases", startrow=2)
    rows = read_sheet(tmp_path / "sheet.ods", SheetOptions()).rows
    assert list(rows["patient"]) == list("aabbbc")
    assert list(rows["label"]) == list("xxyyyx")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bcr_patient_barcode,label\nTCGA-AB-0001,x\ntcga-ab-0002,y\nTCGA-AB-0003,y\n", ["x", "x", "", "y"]),
        (
            "case_id,case_submitter_id,label\nu1,TCGA-AB-0001,x\nu1,TCGA-AB-0001,x\nu2,TCGA-AB-0002,y\n",
            ["x", "x", "", "y"],
        ),
        ("SAMPLE_ID,label\nTCGA-AB-0001-01,x\nTCGA-AB-0001-11,normal\n", ["x", "x", "normal", ""]),
        ("slide_id,label\nTCGA-AB-0001-01Z-00-DX1,x\n", ["x", "", "", ""]),
    ],
)
def test_tcga_row_applies_to_the_slides_that_start_with_its_barcode(tmp_path, rng, text, expected):
    np.savez(tmp_path / "vectors.npz", slide_id=BARCODES, features=rng.normal(size=(4, 8)))
    (tmp_path / "sheet.csv").write_text(text)
    table = check(tmp_path / "vectors.npz", tmp_path / "sheet.csv").table
    used = table[table["status"] == "used"].set_index("slide_id")
    assert used["label"].reindex(BARCODES, fill_value="").tolist() == expected
    assert used["patient"].str.upper().tolist() == [slide_id[:12] for slide_id in used.index]


def test_clam_ids_that_became_floats_match_unless_ambiguous(tmp_path):
    (tmp_path / "sheet.csv").write_text("slide_id,label\n1012,x\n0013,y\n1014.svs,x\n007,y\n7,x\n")
    sheet = read_sheet(tmp_path / "sheet.csv", SheetOptions())
    (tmp_path / "splits_0.csv").write_text(",train,val,test\n0,1012,13.0,1014.0\n1,7,,nan\n")
    assert read_folds(sheet, str(tmp_path))[0]["splits_0"].tolist() == ["train", "val", "test", "", "train"]

    (tmp_path / "splits_0.csv").write_text(",train,test\n0,1012,7.0\n")
    with pytest.raises(EvoslideError, match=r"not in .*: 7\.0"):
        read_folds(sheet, str(tmp_path))


def test_ods_merge_with_covered_and_repeated_cells(tmp_path):
    """LibreOffice writes a merge as covered cells, and compresses equal neighbours."""
    document, table = opendocument.OpenDocumentSpreadsheet(), odf_table.Table(name="Cases")

    def create_cell(text, **attributes):
        cell = odf_table.TableCell(valuetype="string", **attributes)
        cell.addElement(odf_text.P(text=text))
        return cell

    table.addElement(odf_table.TableRow(numberrowsrepeated=2))
    table.lastChild.addElement(odf_table.TableCell())
    for cells in (
        map(create_cell, ["slide_id", "label", "patient_id"]),
        [create_cell("a", numbercolumnsrepeated=2), create_cell("p", numberrowsspanned=2)],
        [create_cell("b", numbercolumnsrepeated=2), odf_table.CoveredTableCell()],
        [create_cell("c", numbercolumnsrepeated=2), odf_table.TableCell()],
    ):
        table.addElement(odf_table.TableRow())
        for cell in cells:
            table.lastChild.addElement(cell)
    document.spreadsheet.addElement(table)
    document.save(tmp_path / "sheet.ods")
    assert read_sheet(tmp_path / "sheet.ods", SheetOptions()).rows["patient"].tolist() == ["p", "p", ""]


def test_boolean_split_file_may_have_any_column_order_but_not_be_empty(tmp_path):
    (tmp_path / "sheet.csv").write_text("slide_id,label\na,x\nb,y\n")
    sheet = read_sheet(tmp_path / "sheet.csv", SheetOptions())
    (tmp_path / "splits_0_bool.csv").write_text("test,val,train,slide\nTRUE,,FALSE,a\nFALSE,,TRUE,b\n")
    assert read_folds(sheet, str(tmp_path))[0]["splits_0"].tolist() == ["test", "train"]

    (tmp_path / "splits_1.csv").write_text(",train,val,test\n")
    with pytest.raises(EvoslideError, match=r"splits_1\.csv has a header and no rows"):
        read_folds(sheet, str(tmp_path))
