"""evoslide changes only the files that it wrote, and a refused command changes none."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
from synthetic_inputs import create_cohort, create_tissue_image, write_slides

import evoslide
from evoslide import EvoslideError, embed, evaluate, fit
from evoslide.io.bag_file import BagFile
from evoslide.report import contact_sheet
from evoslide.slides.synthetic import write_slide
from evoslide.utils.cache import get_cache_path
from evoslide.utils.files import lock_file


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("the user's")
    return dict.fromkeys(names, b"the user's")


@pytest.fixture
def figure_names(monkeypatch):
    """Replace the report by the figures that this list names."""
    names = ["roc", "fronts"]

    def write_report(directory, report):
        (directory / "figures").mkdir()
        for filename in ("report.html", *(f"figures/{name}{suffix}" for name in names for suffix in (".svg", ".csv"))):
            (directory / filename).write_text("evoslide's")

    monkeypatch.setattr("evoslide.commands.fit.write_study_report", write_report)
    return names


def test_fit_keeps_the_users_files_and_deletes_its_own_stale_ones(tmp_path, figure_names):
    inputs = create_cohort().write(tmp_path)
    expected = write_files(tmp_path, "figures/roc.svg", "figures/umap.svg", ".work/notes.txt", "features/x.txt")
    fit(*inputs, tmp_path, method="pca")
    assert (tmp_path / "figures/fronts.svg").exists() and (tmp_path / "predictions_hospital.csv").exists()
    figure_names.remove("fronts")
    fit(*inputs, tmp_path, method="pca", hospital="none", overwrite=True)
    assert not (tmp_path / "figures/fronts.svg").exists() and not (tmp_path / "predictions_hospital.csv").exists()
    assert expected.items() <= read_tree(tmp_path).items()


@pytest.mark.parametrize("name", ["report.html", "predictions_hospital.csv", "model.evoslide", "study.json"])
def test_overwrite_does_not_replace_a_foreign_result_file(tmp_path, name):
    inputs = create_cohort().write(tmp_path)
    write_files(tmp_path, name)
    before = read_tree(tmp_path)
    with pytest.raises(EvoslideError, match=f"{name}.*another directory"):
        fit(*inputs, tmp_path, overwrite=True)
    assert read_tree(tmp_path) == before


def test_evaluate_keeps_the_users_figures(vector_study, tmp_path):
    expected = write_files(tmp_path, "figures/roc.svg")
    evaluate(vector_study / "study", *create_cohort(class_count=3, seed=1, prefix="x").write(tmp_path), tmp_path)
    assert expected.items() <= read_tree(tmp_path).items() and (tmp_path / "figures/confusion.svg").exists()


def test_a_manifest_cannot_claim_files_outside_its_directory(tmp_path, figure_names):
    inputs, expected = create_cohort().write(tmp_path), write_files(tmp_path, "thesis.txt")
    manifest_path = fit(*inputs, tmp_path / "study", method="pca").output_directory / "study.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["files"] += ["../thesis.txt", str(tmp_path / "thesis.txt")]
    manifest_path.write_text(json.dumps(manifest))
    fit(*inputs, tmp_path / "study", method="pca", overwrite=True)
    assert expected.items() <= read_tree(tmp_path).items()


def test_a_study_of_the_first_release_is_kept_until_overwritten(tmp_path, figure_names):
    inputs, study = create_cohort().write(tmp_path), tmp_path / "study"
    fit(*inputs, study, method="pca")
    manifest = json.loads((study / "study.json").read_text())
    (study / "study.json").write_text(json.dumps({key: manifest[key] for key in ("kind", "settings", "inputs")}))
    expected, before = write_files(study, "figures/mine.svg", "figures/mine.csv"), read_tree(study)
    fit(*inputs, study, method="pca")
    assert read_tree(study) == before
    (study / "report.html").unlink()
    with pytest.raises(EvoslideError, match=r"another release.*--overwrite"):
        fit(*inputs, study, method="pca")
    figure_names.remove("fronts")
    fit(*inputs, study, method="pca", overwrite=True)
    assert not (study / "figures/fronts.svg").exists() and expected.items() <= read_tree(study).items()


def test_checkpoints_of_another_release_are_not_resumed(tmp_path, monkeypatch):
    path = get_cache_path(tmp_path, ["fold"])
    monkeypatch.setattr(evoslide, "__version__", "99")
    assert get_cache_path(tmp_path, ["fold"]) != path


@pytest.mark.parametrize("change", ["max_tiles", "mask", "new_slide", "replaced_slide"])
def test_a_refused_fit_leaves_the_study_and_its_bags_unchanged(slide_study, small_encoder, tmp_path, change):
    root = shutil.copytree(slide_study, tmp_path / "copy")
    options = {"max_tiles": {"max_tiles": 2}, "mask": {"mask": "sobel"}}.get(change, {})
    if change.endswith("slide"):
        slide_id = "S99" if change == "new_slide" else "S00"
        write_slide(root / f"slides/{slide_id}.tif", create_tissue_image(seed=99), 1.0)
        with (root / "sheet.csv").open("a") as sheet:
            sheet.write(f"{slide_id},glands,P{slide_id}\n")
    before = read_tree(root)
    with pytest.raises(EvoslideError, match="--overwrite"):
        fit(root / "slides", root / "sheet.csv", root / "study", **small_encoder, **options)
    assert read_tree(root) == before


def test_bags_of_other_slides_or_settings_are_replaced_only_with_overwrite(tmp_path, small_encoder):
    first, output = write_slides(tmp_path / "first", 1), tmp_path / "features"
    (second := tmp_path / "second").mkdir()
    write_slide(second / "S00.tif", create_tissue_image(seed=7), 1.0)
    write_slide(second / "A.tif", create_tissue_image(seed=8), 1.0)
    embed(first, output, **small_encoder)
    before = read_tree(output)
    for source, options, cause in (
        (second, {}, r"other files of the same name: S00.*--overwrite"),
        (first, {"mpp": 2}, r"mpp 2.0 against 1.0.*--overwrite"),
        (second / "A.tif", {"mpp": 2}, r"mpp 2.0 against 1.0.*another directory"),
    ):
        with pytest.raises(EvoslideError, match=cause):
            embed(source, output, **small_encoder, **options)
        assert read_tree(output) == before
    [moved] = embed(shutil.move(first, tmp_path / "moved"), output, **small_encoder).slides
    assert moved.status == "kept"
    assert {slide.status for slide in embed(second, output, overwrite=True, **small_encoder).slides} == {"embedded"}


def test_a_directory_of_bags_keeps_its_settings(tmp_path, small_encoder):
    slides, output = write_slides(tmp_path, 2), tmp_path / "features"
    embed(slides / "S00.tif", output, mpp=2, max_tiles=3, views=1, **small_encoder)
    result = embed(slides, output, weights=small_encoder["weights"], device="cpu")
    assert [(slide.status, slide.tile_count) for slide in result.slides] == [("kept", 3), ("embedded", 3)]
    with BagFile(result.bags["S01"]).open() as bag:
        assert (bag.spec.mpp, bag.spec.encoder) == (2, "resnet18") and bag.read_views() is not None


def test_the_contact_sheet_is_split_into_linked_pages(slide_study, small_encoder, tmp_path, monkeypatch):
    output = shutil.copytree(slide_study / "study/features", tmp_path / "features")
    monkeypatch.setattr(contact_sheet, "SLIDES_PER_PAGE", 6)
    embed(slide_study / "slides", output, **small_encoder)
    pages = [path.read_text() for path in sorted(output.glob("*.html"))]
    assert [page.count("<img") for page in pages] == [6, 6, 4] and 'href="contact_sheet_page_3.html"' in pages[0]
    monkeypatch.setattr(contact_sheet, "SLIDES_PER_PAGE", 8)
    embed(slide_study / "slides", output, **small_encoder)
    assert len(list(output.glob("*.html"))) == 2


def test_termination_deletes_a_querys_temporary_bags(slide_study, small_encoder, tmp_path):
    program = (
        "import sys, time, evoslide, evoslide.commands.query as command;"
        "command.answer_queries = lambda *arguments: time.sleep(600);"
        "evoslide.query(sys.argv[1], sys.argv[2], weights=sys.argv[3], device='cpu')"
    )
    arguments = slide_study / "study", slide_study / "slides/S03.tif", small_encoder["weights"]
    with subprocess.Popen(
        [sys.executable, "-c", program, *arguments], env=os.environ | {"TMPDIR": tmp_path}
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("evoslide-*/S03.h5")):
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM and not list(tmp_path.glob("evoslide-*"))


def test_a_colleague_can_open_a_lock_file(tmp_path):
    with lock_file(tmp_path / "model.evoslide"):
        [lock_path] = tmp_path.iterdir()
        assert lock_path.stat().st_mode & 0o666 == 0o666


def test_locking_works_without_a_lock_service(tmp_path, monkeypatch):
    def refuse_lock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse_lock)
    with lock_file(tmp_path / "a.h5"):
        assert list(tmp_path.glob(".*.softlock"))
    assert not list(tmp_path.glob(".*.softlock"))


def test_running_out_of_memory_is_not_blamed_on_the_bag(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"] = np.ones((2, 3))
    with pytest.raises(MemoryError), BagFile(tmp_path / "a.h5").open():
        raise MemoryError


def test_a_cluster_without_workers_is_reported_and_a_lost_scheduler_is_named(monkeypatch):
    from distributed import LocalCluster

    from evoslide.utils import cluster as cluster_module

    messages = []
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        monkeypatch.setattr(cluster_module, "_POLL_SECONDS", 0.1)
        monkeypatch.setattr("evoslide.progress.log_message", lambda text: messages.append(text) or cluster.close())
        with pytest.raises(EvoslideError, match=r"Dask scheduler at .* was lost"):
            list(cluster_module.cluster_map(abs, [(-1,)], cluster.scheduler_address))
    assert "has no workers" in messages[0]
