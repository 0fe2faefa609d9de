"""The tumour tile classifier, and its use in `fit`."""

import json

import h5py
import pytest
from PIL import Image
from synthetic_inputs import SMALL_BUDGETS, create_cohort, create_tissue_image

from evoslide import EvoslideError, fit, tumour
from evoslide.training import tumour as tumour_module

MARKER_FEATURE = 9


@pytest.fixture
def annotated_cohort(tmp_path):
    """Bags whose left half is tumour, which `MARKER_FEATURE` marks. Two in three have an annotation file."""
    bag_directory, sheet = create_cohort(slides_per_patient=1).write_bags(tmp_path, max_tile_count=24)
    annotation_directory = tmp_path / "annotations"
    annotation_directory.mkdir()
    left_half = {"type": "Polygon", "coordinates": [[[0, 0], [512, 0], [512, 1024], [0, 1024]]]}
    for index, path in enumerate(sorted(bag_directory.iterdir())):
        with h5py.File(path, "r+") as file:
            file["features"][:, MARKER_FEATURE] += 10 * (file["coords"][:, 0] < 512)
        if index % 3:
            (annotation_directory / f"{path.stem}.geojson").write_text(json.dumps({"geometry": left_half}))
    return bag_directory, sheet, annotation_directory


def test_tumour_classifier_is_never_trained_on_test_slides(annotated_cohort, tmp_path, monkeypatch, stub_report):
    bag_directory, sheet, annotation_directory = annotated_cohort
    classifier = tumour(bag_directory, tmp_path / "tumour.evoslide", outlines=annotation_directory)
    assert 0.8 < classifier.low < 0.95 < classifier.dice <= classifier.high
    with pytest.raises(EvoslideError, match="inside each fold"):
        fit(bag_directory, sheet, tmp_path / "study", tumour=classifier.path)

    tile_counts, fit_tumour_head = [], tumour_module.fit_tumour_head

    def record_tile_count(features, is_tumour):
        tile_counts.append(len(features))
        return fit_tumour_head(features, is_tumour)

    monkeypatch.setattr(tumour_module, "fit_tumour_head", record_tile_count)
    options = {"method": "project", "preset": "paper", "head": "knn", "hospital": "none"} | SMALL_BUDGETS
    study = fit(bag_directory, sheet, tmp_path / "study", outlines=annotation_directory, **options)
    *fold_tile_counts, final_tile_count = sorted(tile_counts)
    assert max(fold_tile_counts) < final_tile_count == classifier.tile_count
    assert study.model.get_predictor().code.mean[MARKER_FEATURE] > 8, "the projection must be fitted on tumour tiles"


def test_tumour_classifier_trains_on_tile_directories(tmp_path, small_encoder, slide_study, stub_report):
    for class_name, pattern, intensity_divisor in (("tumour", "sheets", 2), ("normal", "fibres", 1)):
        (tmp_path / class_name).mkdir()
        for seed in range(10):
            pixels = create_tissue_image(pattern, 256, seed)[64:192, 64:192] // intensity_divisor
            Image.fromarray(pixels).save(tmp_path / class_name / f"{seed}_0.png")
    classifier = tumour(tmp_path, tmp_path / "tumour.evoslide", **small_encoder)
    assert classifier.dice > 0.8
    inputs = slide_study / "study/features", slide_study / "sheet.csv"
    assert fit(*inputs, tmp_path / "study", method="project", tumour=classifier.path).metrics["verdict"]


def test_the_tumour_classes_are_printed_and_ambiguous_ones_refused(annotated_cohort, tmp_path, run_cli, stub_report):
    bag_directory, sheet, annotation_directory = annotated_cohort
    paths = sorted(annotation_directory.iterdir())
    for path in paths:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"properties": {"classification": "DCIS"}}))
    fit_command = "fit", bag_directory, sheet, "-o", tmp_path / "study", "--method", "project", "--generations", 5
    for command in (("tumour", bag_directory, "-o", tmp_path / "tumour.evoslide"), fit_command):
        assert "of one slide" in run_cli(*command, "--outlines", paths[0], exit_status=2).stderr
        command += "--outlines", annotation_directory
        assert "--tumour-classes" in run_cli(*command, exit_status=2).stderr
        assert "LCIS" in run_cli(*command, "--tumour-classes", "LCIS", exit_status=2).stderr
        assert "Tumour: DCIS." in run_cli(*command, "--tumour-classes", "dcis").stderr
