"""Pages in a browser, escaping of user input, and heat maps."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from synthetic_inputs import SMALL_BUDGETS, create_cohort, create_tissue_image

from evoslide import Model, export, fit, query
from evoslide.io.bag import BagImages, TileLayout
from evoslide.reduction.baselines import fit_pca
from evoslide.report.geojson import write_evidence_geojson
from evoslide.report.slide_maps import render_heat_map

MARKUP_LABELS = {"c0": '<script>console.log("ran")</script>', "c1": "=1+1 $\\frac{$ <img src=x>"}
BROWSER_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--enable-logging=stderr",
    "--dump-dom",
)


def get_console_messages(page, tmp_path):
    """Load `page` in Chromium and return its console lines. The security policy logs one for any request."""
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium")
    command = [browser, *BROWSER_FLAGS, f"--user-data-dir={tmp_path / 'browser'}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    process = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=90, check=True)
    assert "research software" in process.stdout
    return [line for line in process.stderr.splitlines() if "CONSOLE" in line]


def decode_image(data):
    return np.asarray(Image.open(io.BytesIO(data))).astype(int)


def read_evidence(path):
    """Return the first corner (tiles, 2) and the measurement (tiles,) of each tile in a GeoJSON file."""
    features = json.loads(path.read_text())["features"]
    corners = [feature["geometry"]["coordinates"][0][0] for feature in features]
    values = [next(iter(feature["properties"]["measurements"].values())) for feature in features]
    return np.array(corners), np.array(values)


def test_browser_check_detects_a_request(slide_study, tmp_path):
    html = (slide_study / "study/report.html").read_text()
    (tmp_path / "page.html").write_text(html.replace("<footer>", '<img src="sibling.png"><footer>'))
    assert get_console_messages(tmp_path / "page.html", tmp_path)


def test_pages_load_without_console_messages(slide_study, small_encoder, tmp_path):
    study, slide = slide_study / "study", slide_study / "slides/S02.tif"
    [query_page] = query(study, slide, output=tmp_path, weights=small_encoder["weights"]).pages
    for alt_text in ("Heat map", "Its match in that case", "Clusters on the slide", "t-SNE of tiles"):
        assert alt_text in query_page.read_text()
    for page in (query_page, study / "report.html", study / "features/contact_sheet.html"):
        assert get_console_messages(page, tmp_path) == []


def test_markup_and_formulas_in_user_input_are_escaped(tmp_path):
    synthetic = create_cohort()
    synthetic.sheet["label"] = synthetic.sheet["label"].map(MARKUP_LABELS)
    synthetic.sheet.loc[0, "slide_id"] = slide_id = "=cmd|../../<b>"
    synthetic.sheet = synthetic.sheet.drop(columns="patient_id")
    study = fit(*synthetic.write(tmp_path), tmp_path / "study", method="select", **SMALL_BUDGETS)
    np.savez(tmp_path / "query.npz", slide_id=np.array([slide_id]), features=synthetic.vectors[:1])
    [query_page] = query(study.output_directory, tmp_path / "query.npz", output=tmp_path / "pages").pages
    assert query_page.parent == tmp_path / "pages" and "no tiles" in query_page.read_text()
    for page in (query_page, study.report):
        assert "<script" not in page.read_text() and "&lt;script" in page.read_text()
        assert get_console_messages(page, tmp_path) == []

    body_text = re.sub(r"<.*?>", "", study.report.read_text().partition("<body>")[2])
    assert "independent" in body_text.strip().splitlines()[0], "the warning on patient ids must come first"
    export(study.output_directory, study.output_directory / "codes.csv")
    for path in study.output_directory.rglob("*.csv"):
        cells = pd.read_csv(path, dtype=str, header=None).stack().dropna()
        assert not cells.str.startswith("=").any()
    chart_names = {path.stem for path in study.output_directory.glob("figures/*.svg") if ElementTree.parse(path)}
    assert chart_names >= {"score_by_size", "roc", "codes_by_hospital"}
    assert chart_names >= {"frequency_histogram", "fronts", "decision_space", "stability"}
    assert chart_names == {path.stem for path in study.output_directory.glob("figures/*.csv")}


def test_report_of_a_one_dimensional_code(tmp_path, monkeypatch):
    monkeypatch.setattr("evoslide.report.code_charts.MIN_UMAP_SLIDES", 10)
    monkeypatch.setattr("evoslide.report.embeddings.fit_umap", fit_pca)  # UMAP takes minutes to compile
    study = fit(*create_cohort().write(tmp_path), tmp_path / "study", method="project", size=1, hospital="none")
    html, scores = study.report.read_text(), study.metrics["schemes"]["patient"]["overall"]["evoslide"]
    assert "UMAP before and after" in html
    assert f"1-dimensional slide code gives a macro-F1 of {100 * scores['macro_f1']:.1f} % (95 % CI" in html
    assert f"<td>{scores['auc']:.3f}</td>" in html


def test_evidence_locates_the_lesion_and_averages_to_the_slide_log_odds(tmp_path, rng, stub_report):
    coords = 256 * np.column_stack(np.divmod(np.arange(36), 6))
    lesion_mask = (coords < 768).all(axis=1)
    sheet = pd.DataFrame({"slide_id": [f"s{index}" for index in range(30)], "label": ["normal", "cancer"] * 15})
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    for slide_id, label in sheet.itertuples(index=False):
        with h5py.File(tmp_path / f"{slide_id}.h5", "w") as file:
            file["features"] = rng.normal(size=(36, 8)) + 6 * (label == "cancer") * lesion_mask[:, None]
            file["coords"] = coords
    study = fit(tmp_path, tmp_path / "sheet.csv", tmp_path / "study", method="project")
    for slide_id, has_lesion in (("s0", False), ("s1", True)):
        result = query(study.output_directory, tmp_path / f"{slide_id}.h5", output=tmp_path / "pages")
        corners, evidence = read_evidence(tmp_path / f"pages/{slide_id}.evidence.geojson")
        probabilities = result.answers[0].probabilities
        assert evidence.mean() == pytest.approx(np.log(probabilities["cancer"] / probabilities["normal"]), abs=1e-3)
        np.testing.assert_array_equal(evidence > 3, (corners < 768).all(axis=1) & has_lesion)
        assert "no pixels" in result.pages[0].read_text()


@pytest.mark.parametrize("side", [112, 448])
def test_maps_align_with_tissue_when_the_scanned_area_is_offset(tmp_path, side):
    thumbnail, buffer = np.full((100, 100, 3), 245, np.uint8), io.BytesIO()
    thumbnail[:50, 50:] = 120  # the tissue is at the top right
    Image.fromarray(thumbnail).save(buffer, "JPEG")
    images = BagImages(buffer.getvalue(), (5000, 9000, 4 * side, 4 * side), [], np.empty(0))
    coords, evidence = np.array([[5000.0 + 2 * side, 9000 + side]]), np.array([8.0])
    layout = TileLayout(coords, side, in_pixels=True, mpp=1.0, origin=(5000, 9000))

    pixels = decode_image(render_heat_map(coords, layout, images, evidence, "x"))
    pixels = pixels[:, : len(pixels)]  # crop the colour bar
    is_red = pixels[..., 0] > pixels[..., 2] + 40
    assert 0.04 < is_red.mean() < 0.07
    assert pixels[is_red].max(axis=1).mean() < 160, "a tile over background would be lighter"

    write_evidence_geojson(tmp_path / "slide.geojson", coords, layout, evidence, np.ones(len(coords)), "x")
    assert read_evidence(tmp_path / "slide.geojson")[0].tolist() == [[2 * side, side]]


def test_query_page_omits_the_slide_label_image(slide_study, small_encoder, tmp_path):
    green = (0, 255, 0)
    with tifffile.TiffWriter(tmp_path / "slide.svs") as file:
        file.write(
            create_tissue_image(), tile=(256, 256), description="Aperio Image Library\n|MPP = 1.0", metadata=None
        )
        for name in ("", "label", "macro"):
            file.write(np.full((90, 90, 3), green, np.uint8), description=f"Aperio\n{name} 90x90", subfiletype=1)
    model = Model.load(slide_study / "study")
    [page] = query(model, tmp_path / "slide.svs", output=tmp_path, weights=small_encoder["weights"]).pages
    encoded_images = re.findall(r'base64,(.*?)"', page.read_text())
    assert len(encoded_images) > 10
    for encoded_image in encoded_images:
        pixels = decode_image(base64.b64decode(encoded_image))
        assert np.abs(pixels - green).max(axis=2).min() >= 30
