"""Annotations: their files, their classes, and their use as a mask."""

import json

import numpy as np
import pytest
from synthetic_inputs import create_tissue_image, write_slides

from evoslide import EvoslideError, embed
from evoslide.slides.annotation_classes import ClassRole, infer_class_role
from evoslide.slides.annotations import compute_coverage, find_annotation_file, read_tumour_layers
from evoslide.slides.formats import open_slide
from evoslide.slides.synthetic import GLASS_COLOUR, write_slide
from evoslide.slides.tiling import find_tiles

NAMES_BY_ROLE = {
    ClassRole.TUMOUR: "Tumor; tumour_1; Invasive; invasive carcinoma; Non-small cell carcinoma; Tumor: Negative; IDC; "
    "Gastrointestinal stromal tumour; Adenocarcinoma; Malignant; ViableTumor; Metastasis; Perineural tumor; "
    "Residual tumor; Carcinoma, not otherwise specified; Invasive carcinoma of no special type; Clear cell carcinoma",
    ClassRole.OTHER: "Stroma; Tumor stroma; Adjacent to tumor; Noncancerous; Non-tumor; non_tumour; NonTumor; "
    "no tumor; Peritumoral; Tumor-free; Necrosis; Tumor necrosis; Tumor-associated stroma; Normal; "
    "Immune cells; Tumor infiltrating lymphocytes; Non-neoplastic; Normal adjacent to tumor; "
    "No evidence of malignancy; No residual tumor; Not a tumor; Tumor absent; Negative for invasive carcinoma; "
    "Free of metastatic carcinoma; Tumour cells not seen; Absence of tumor; Margin free of tumor; Non-tumoral",
    ClassRole.DOUBTFUL: "DCIS; Carcinoma in situ; Tumor bed; Invasive margin; Tumor?; Tumor with necrosis; "
    "Non-invasive; Tumor (ink margin); Ground glass tumor; No convincing tumor; Carcinoma, no metastasis; "
    "Tumor without necrosis",
    ClassRole.EXCLUDED: "Ignore*; Artifact; exclude; Tissue fold; Ink; Tumor (ignore)",
    ClassRole.CONTAINER: "Region*; ROI 2",
    ClassRole.UNKNOWN: "Class 3; Positive",
}


def write_squares(path, *squares):
    """Write a feature for each (class name, bounds, ...). Bounds are (low, high); later ones are holes."""
    features = []
    for name, *bounds in squares:
        rings = [[[low, low], [high, low], [high, high], [low, high], [low, low]] for low, high in bounds]
        properties = {"classification": {"name": name}} if name else {}
        features.append({"geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties})
    path.write_text(json.dumps(features))
    return path


def measure_diagonal(path, requested=()):
    """Return whether each of five 100-pixel tiles on the diagonal is tumour."""
    corners = 100.0 * np.arange(5)[:, None].repeat(2, axis=1)
    return (compute_coverage(read_tumour_layers(path, requested), corners, 100) > 0.5).astype(int).tolist()


@pytest.mark.parametrize("role", NAMES_BY_ROLE)
def test_class_names_get_their_roles(role):
    assert [name for name in NAMES_BY_ROLE[role].split("; ") if infer_class_role(name) is not role] == []


@pytest.mark.parametrize(
    ("squares", "expected"),
    [
        ([("Tumor", (0, 300), (100, 200)), ("Non-tumor", (300, 400))], [1, 0, 1, 0, 0]),
        ([("Necrosis", (100, 400)), ("Tumor", (0, 500)), ("Tumor", (200, 300))], [1, 0, 1, 0, 1]),
        ([("Invasive", (100, 200)), ("Stroma", (0, 500))], [0, 1, 0, 0, 0]),
        ([("Tumor", (0, 300)), ("Region*", (0, 100)), ("Ignore*", (200, 900))], [1, 1, 0, 0, 0]),
        ([(None, (0, 300)), ("Ignore*", (100, 200))], [1, 0, 1, 0, 0]),
        ([("Normal", (0, 300))], [0, 0, 0, 0, 0]),
    ],
)
def test_holes_and_nested_classes_are_subtracted_from_tumour(tmp_path, squares, expected):
    assert measure_diagonal(write_squares(tmp_path / "s.geojson", *squares)) == expected


@pytest.mark.parametrize("name", ["DCIS", "Class 3"])
def test_an_ambiguous_class_is_refused_until_the_classes_are_listed(tmp_path, name):
    path = write_squares(tmp_path / "s.geojson", (name, (0, 100)), ("Stroma", (100, 200)))
    with pytest.raises(EvoslideError, match=rf"s\.geojson.*--tumour-classes '{name}'"):
        measure_diagonal(path)
    assert measure_diagonal(path, [name.lower()]) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("ending", [".geojson", ".mrxs.geojson", ".ome.tiff.json", ".SVS.GeoJSON"])
def test_an_annotation_file_may_keep_the_slides_suffix(tmp_path, ending):
    for name in (f"x.1{ending}", "x.10.geojson", "x.geojson"):
        (tmp_path / name).touch()
    assert find_annotation_file(tmp_path, "x.1").name == f"x.1{ending}"
    assert find_annotation_file(tmp_path, "x.2") is None


@pytest.mark.parametrize("tiling", ["fitted", "grid"])
@pytest.mark.parametrize("squares", [[("Tumor", (90, 420))], []], ids=["annotated", "only ignored"])
def test_a_mask_holds_neither_glass_nor_ignored_regions(tmp_path, tiling, squares):
    pixels = np.full((512, 512, 3), GLASS_COLOUR, np.uint8)
    pixels[128:384, 128:384] = create_tissue_image("sheets", 512)[128:384, 128:384]
    write_slide(tmp_path / "s.tif", pixels, 1.0)
    path = write_squares(tmp_path / "s.geojson", *squares, ("Ignore*", (256, 384)))
    coordinates = find_tiles(open_slide(tmp_path / "s.tif"), 1.0, 1.0, 64, path, tiling).coordinates
    cells = range(128, 384, 64)
    assert coordinates.tolist() == [[x, y] for y in cells for x in cells if min(x, y) < 256]


def test_one_annotation_file_serves_only_one_slide(tmp_path, small_encoder):
    slides, path = write_slides(tmp_path, 2), write_squares(tmp_path / "drawn.geojson", (None, (128, 256)))
    with pytest.raises(EvoslideError, match=r"drawn\.geojson holds the annotations of one slide"):
        embed(slides, tmp_path / "out", mask=str(path), **small_encoder)
    assert embed(slides / "S00.tif", tmp_path / "out", mask=str(path), **small_encoder).slides[0].tile_count == 4
