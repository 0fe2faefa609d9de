"""Bags and models of every format version open in every release, with all their contents."""

import json
import shutil
from pathlib import Path

import pytest

from evoslide import Model, add, query, remove
from evoslide.io import bag_format, container
from evoslide.io.bag_file import BagFile

STORED_DIRECTORY = Path(__file__).parent / "stored"
JPEG_SIGNATURE = b"\xff\xd8"


def test_current_format_versions_have_stored_files():
    assert (STORED_DIRECTORY / f"bag-{bag_format.VERSION}.h5").exists()
    assert list(STORED_DIRECTORY.glob(f"model-{container.VERSION}-*.evoslide"))


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.glob("bag-*.h5")), ids=lambda path: path.name)
def test_stored_bag_has_its_tiles_provenance_views_and_images(path):
    with BagFile(path).open() as bag:
        _, finite_tile_count = bag.compute_mean()
        assert finite_tile_count == len(bag.get_tile_layout().coords)
        assert bag.spec.weights
        assert bag.read_views().features.shape[2] == bag.feature_count
        assert bag.read_images().thumbnail.startswith(JPEG_SIGNATURE)


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.glob("*.evoslide")), ids=lambda path: path.name)
def test_stored_model_reproduces_its_answer_and_accepts_edits(path, tmp_path):
    model_path, bag_path = shutil.copy(path, tmp_path), STORED_DIRECTORY / "bag-1.h5"
    expected = json.loads(path.with_suffix(".json").read_text())

    result = query(model_path, bag_path, region=(64, 64, 64, 64), output=tmp_path)

    [answer] = result.answers
    assert answer.probabilities == pytest.approx(expected["probabilities"], abs=1e-3)
    assert [neighbour.slide_id for neighbour in answer.neighbours] == expected["neighbours"]
    assert answer.tiles
    assert "Its match in that case" in result.pages[0].read_text()

    add(model_path, bag_path)
    remove(model_path, expected["neighbours"][:1])
    assert "bag-1" in Model.load(model_path).archive.list_slide_ids()
