"""Feature extraction: a bad file fails only its slide, and a rerun skips finished bags."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image
from scanners import LEICA_OFFSET, SCANNERS
from synthetic_inputs import (
    compute_cosine_similarities,
    create_tissue_image,
    format_cli_options,
    read_bag_features,
    write_slides,
)

from evoslide import EvoslideError, embed, query
from evoslide.extraction import reader_process
from evoslide.slides.synthetic import write_slide

EVOSLIDE = [sys.executable, "-m", "evoslide"]


def get_statuses(result):
    return {slide_result.job.slide_id: slide_result.status for slide_result in result.slides}


def test_a_bag_has_tridents_layout_and_does_not_depend_on_jobs(slide_study, small_encoder, tmp_path):
    for jobs in (1, 4):
        embed(slide_study / "slides/S00.tif", tmp_path / str(jobs), jobs=jobs, **small_encoder)
    assert (read_bag_features(tmp_path / "1/S00.h5") == read_bag_features(tmp_path / "4/S00.h5")).all()
    with h5py.File(slide_study / "study/features/S00.h5") as file:
        assert file["coords"].shape == (len(file["features"]), 2) and file["coords"].attrs["patch_size_level0"] == 64
        assert file["views"].shape == (16, 2, 512)


def test_every_file_gets_a_status(tmp_path, small_encoder, run_cli):
    slides = write_slides(tmp_path, 2)
    (slides / "S01.tif").rename(slides / "LOUD.TIF")
    for name in ("leica.lif", "._S00.tif", "lonely.mrxs", "empty.svs"):
        (slides / name).touch()
    (slides / "cut.tif").write_bytes((slides / "S00.tif").read_bytes()[:30_000])
    write_slide(slides / "blank.tif", np.full((256, 256, 3), 240, np.uint8), 1.0)
    Image.fromarray(create_tissue_image()).save(slides / "plain.png")
    output = run_cli("embed", slides, "-o", tmp_path / "out", *format_cli_options(small_encoder), exit_status=1)
    for message in (
        "bioformats2raw",
        "._S00.tif",
        "data directory",
        "empty.svs",
        "cut.tif",
        "no tissue",
        "plain.png states no",
    ):
        assert message in output.stderr
    assert sorted(path.name for path in (tmp_path / "out").glob("*.h5")) == ["LOUD.h5", "S00.h5"]
    run_cli("embed", slides / "blank.tif", "-o", tmp_path / "out", *format_cli_options(small_encoder), exit_status=2)


@pytest.mark.parametrize("scanner", SCANNERS)
def test_each_scanners_layout_gives_the_tiles_of_a_plain_tiff(tmp_path, small_encoder, scanner):
    (slides := tmp_path / "slides").mkdir()
    SCANNERS[scanner](slides, pixels := create_tissue_image(side=512))
    write_slide(slides / "plain.tif", pixels, 1.0, (1,))
    bags = embed(slides, tmp_path / "out", **small_encoder).bags
    assert sorted(bags) == ["plain", "s"]
    with h5py.File(bags["s"]) as bag, h5py.File(bags["plain"]) as plain:
        assert (bag["coords"][:] - plain["coords"][:] == (LEICA_OFFSET if scanner == "leica" else 0)).all()
    assert compute_cosine_similarities(read_bag_features(bags["s"]), read_bag_features(bags["plain"])).min() > 0.9999


def test_only_changed_slides_are_embedded_again(tmp_path, small_encoder):
    slides, sheet = write_slides(tmp_path, 3), tmp_path / "scales.csv"
    write_slide(slides / "S02.tif", create_tissue_image(), None)
    sheet.write_text("slide_id,mpp\nS02,1.0\n")
    embed(slides, tmp_path / "out", sheet=sheet, **small_encoder)
    sheet.write_text("slide_id,mpp\nS02,0.5\nS00,0.25\n")
    write_slide(slides / "S01.tif", create_tissue_image(seed=9), 1.0)
    result = embed(slides, tmp_path / "out", sheet=sheet, **small_encoder)
    assert get_statuses(result) == {"S00": "kept", "S01": "embedded", "S02": "embedded"}


def test_a_foreign_file_is_never_overwritten(tmp_path, small_encoder):
    slides = write_slides(tmp_path, 1)
    with h5py.File(tmp_path / "S00.h5", "w") as file:
        file["features"] = [[1.0]]
    (tmp_path / "contact_sheet.html").write_text("mine")
    assert "did not write" in embed(slides, tmp_path, **small_encoder).failures["S00"]
    assert read_bag_features(tmp_path / "S00.h5") == 1 and (tmp_path / "contact_sheet.html").read_text() == "mine"


@pytest.mark.parametrize("description", [None, "Aperio Image Library\n|MPP = 1.0"], ids=["tifffile", "openslide"])
def test_a_corrupt_tile_is_the_only_one_lost(tmp_path, small_encoder, description):
    path, pixels = tmp_path / "s.tif", create_tissue_image(side=640)[128:512, 128:512]
    scale = {"resolution": (1e4, 1e4), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, pixels, tile=(64, 64), compression="zlib", description=description, metadata=None, **scale)
    with tifffile.TiffFile(path) as file, path.open("r+b") as stream:
        stream.seek(file.pages[0].dataoffsets[0])
        stream.write(b"\xff" * 200)
    [slide_result] = embed(path, tmp_path / "out", **small_encoder).slides
    assert (slide_result.tile_count, slide_result.warnings) == (35, ("1 tile could not be read",))


@pytest.mark.parametrize(("fault", "message"), [("os.abort()", "crashed"), ("time.sleep(99)", "hung")])
def test_a_reader_that_crashes_or_hangs_fails_only_one_slide(tmp_path, small_encoder, monkeypatch, fault, message):
    program = f"""
import os, time
from evoslide.extraction import reading
open_slide = reading.open_slide
reading.open_slide = lambda path: {fault} if path.stem == "S01" else open_slide(path)
reading.serve()
"""
    monkeypatch.setattr(reader_process, "PROGRAM", program)
    monkeypatch.chdir(tmp_path)
    result = embed(write_slides(tmp_path, 3), tmp_path / "out", read_timeout=4, jobs=1, **small_encoder)
    assert list(result.bags) == ["S00", "S02"] and message in result.failures["S01"]


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_same_bags(directory, slide_study):
    for bag in (slide_study / "study/features").glob("*.h5"):
        assert (read_bag_features(directory / bag.name) == read_bag_features(bag)).all()


def test_a_killed_run_then_two_concurrent_runs_equal_a_clean_run(slide_study, small_encoder, tmp_path):
    command = [*EVOSLIDE, "embed", slide_study / "slides", "-o", tmp_path, *format_cli_options(small_encoder)]
    with subprocess.Popen(command) as killed:
        wait_until(lambda: any(tmp_path.glob("*.h5")) and any(tmp_path.glob(".*.partial")))
        killed.kill()
    assert [run.wait() for run in [subprocess.Popen(command), subprocess.Popen(command)]] == [0, 0]
    assert_same_bags(tmp_path, slide_study)
    assert not any(tmp_path.glob(".*.partial"))


def test_a_cluster_survives_a_killed_worker(slide_study, small_encoder, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, output_directory = f"tcp://127.0.0.1:{port}", tmp_path / "out"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    dask = [sys.executable, "-m", "dask"]
    commands = [[*dask, "scheduler", "--port", str(port), *common]]
    commands += [[*dask, "worker", address, "--nthreads", "1", "--no-nanny", *common]] * 2
    cluster = [subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) for command in commands]
    try:
        command = [
            *EVOSLIDE,
            "embed",
            slide_study / "slides",
            "-o",
            output_directory,
            "--scheduler",
            address,
            *format_cli_options(small_encoder),
        ]
        with subprocess.Popen(command) as run:
            wait_until(lambda: any(output_directory.glob("*.h5")))
            busy_worker = next(worker for worker in cluster[1:] if psutil.Process(worker.pid).children())
            busy_worker.send_signal(signal.SIGKILL)
            assert len(list(output_directory.glob("*.h5"))) < 16
        assert run.returncode == 0
    finally:
        for process in cluster:
            process.kill()
            process.wait()
    assert_same_bags(output_directory, slide_study)


def test_shards_filters_limits_and_dry_runs(slide_study, small_encoder, tmp_path):
    slides, slide = slide_study / "slides", slide_study / "slides/S01.tif"
    shards = [
        embed(slides, tmp_path / "none", shard=f"{index}/3", dry_run=True, **small_encoder) for index in (1, 2, 3)
    ]
    planned = {slide_result.job.slide_id: slide_result.tile_count for shard in shards for slide_result in shard.slides}
    assert sum(len(shard.slides) for shard in shards) == len(planned) == 16 and not (tmp_path / "none").exists()
    all_features = read_bag_features(slide_study / "study/features/S01.h5")
    assert planned["S01"] == len(all_features)
    for options, count in (({"max_tiles": 5}, 5), ({"tile_filter": "cellular"}, -(-len(all_features) // 5))):
        subset = read_bag_features(embed(slide, tmp_path, overwrite=True, **options, **small_encoder).bags["S01"])
        assert len(subset) == count and all((row == all_features).all(axis=1).any() for row in subset)
    (tmp_path / "S01.geojson").write_text(
        '{"type": "Polygon", "coordinates": [[[128,128], [256,128], [256,192], [128,192]]]}'
    )
    with h5py.File(embed(slide, tmp_path, overwrite=True, mask=str(tmp_path), **small_encoder).bags["S01"]) as file:
        assert file["coords"][:].tolist() == [[128, 128], [192, 128]]


def test_ink_is_excluded_and_its_association_with_a_label_reported(tmp_path, small_encoder, stub_report):
    from evoslide import fit

    slides = write_slides(tmp_path, 8)
    for index in range(8):
        pixels = create_tissue_image(seed=index // 2).copy()
        pixels[130:190] = (30, 130, 70) if index % 2 else pixels[130:190]
        write_slide(slides / f"S{index:02d}.tif", pixels, 1.0)
    study = fit(slides, tmp_path / "sheet.csv", tmp_path / "study", method="pca", **small_encoder)
    with h5py.File(study.output_directory / "features/S01.h5") as file:
        assert 128 not in file["coords"][:, 1]
    assert any("Pen ink correlates with the label" in warning for warning in study.metrics["doubts"])


def test_a_query_is_embedded_as_the_models_slides_were(slide_study, small_encoder, tmp_path):
    study, weights = slide_study / "study", {"weights": small_encoder["weights"], "device": "cpu"}
    [from_slide] = query(study, shutil.copy(slide_study / "slides/S03.tif", tmp_path / "new.tif"), **weights).answers
    assert from_slide.probabilities == query(study, study / "features/S03.h5").answers[0].probabilities
    assert from_slide.copy_of == "S03"
    with pytest.raises(EvoslideError, match=r"mpp 2\.0 against 1\.0"):
        query(study, tmp_path / "new.tif", mpp=2.0, **weights)


def test_a_script_needs_no_main_guard_no_network_and_no_home(slide_study, small_encoder, tmp_path):
    options = {name: str(value) if isinstance(value, Path) else value for name, value in small_encoder.items()}
    (tmp_path / "script.py").write_text(f"""
import os, sys
def exit_on_connection(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        os._exit(9)
sys.addaudithook(exit_on_connection)
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    from evoslide.utils.workers import resolve_worker_count
    assert resolve_worker_count(None) == 1
import evoslide
assert evoslide.embed({str(slide_study / "slides/S00.tif")!r}, "out", **{options!r}).bags
""")
    (home := tmp_path / "home").mkdir()
    environment = os.environ | {"HOME": str(home), "EVOSLIDE_CACHE": str(tmp_path / "script.py" / "unwritable")}
    assert subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment).returncode == 0
    assert not list(home.iterdir())


def test_a_first_run_prints_no_library_output(slide_study, small_encoder, tmp_path):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in small_encoder.items()]
    command = [sys.executable, "-m", "evoslide", "embed", slide_study / "slides/S00.tif", "-o", tmp_path, *options]
    environment = os.environ | {"EVOSLIDE_CACHE": str(tmp_path / "cache")}
    lines = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr.splitlines()
    assert {line.split()[0] for line in lines} - {"Embedding:"} == {"1", "Converting"}


def test_a_run_with_a_warm_cache_does_not_import_torch(slide_study, small_encoder, tmp_path):
    options = {name: str(value) if isinstance(value, Path) else value for name, value in small_encoder.items()}
    program = f"""
import sys, evoslide
assert evoslide.embed({str(slide_study / "slides/S00.tif")!r}, {str(tmp_path)!r}, **{options!r}).bags
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_huge_slide_with_no_pyramid_is_streamed(small_encoder, slide_study, tmp_path):
    side, stored_tile = 51_200, create_tissue_image(side=512)
    tiles = (imagecodecs.jpeg8_encode(stored_tile) if index == 5050 else b"" for index in range((side // 512) ** 2))
    scale = {"resolution": (4e4, 4e4), "resolutionunit": "centimeter"}
    tifffile.imwrite(
        tmp_path / "s.tif", tiles, shape=(side, side, 3), dtype=np.uint8, tile=(512, 512), compression="jpeg", **scale
    )
    with psutil.Popen(
        [*EVOSLIDE, "embed", tmp_path / "s.tif", "-o", tmp_path / "out", *format_cli_options(small_encoder)]
    ) as run:
        usage = os.wait4(run.pid, 0)[2]
    assert 2 <= len(read_bag_features(tmp_path / "out/s.h5")) <= 4
    assert sys.platform != "linux" or usage.ru_maxrss < 2**20 + psutil.Process().memory_info().rss / 1024


def test_open_files_do_not_grow_with_slides(slide_study, small_encoder, tmp_path):
    before = psutil.Process().num_fds(), len(psutil.Process().children())
    embed(slide_study / "slides", tmp_path, max_tiles=1, **small_encoder)
    assert (psutil.Process().num_fds(), len(psutil.Process().children())) <= before


@pytest.mark.data
def test_real_slides_get_the_expected_results(data_directory, small_encoder, tmp_path):
    failures = " ".join(embed(data_directory / "slides", tmp_path, **small_encoder).failures.values())
    for message in (
        "ts1.svs states no scale",
        ".dcm states an implausible",
        ".ndpi is a fluorescence",
        "tiff.tif states an impl",
    ):
        assert message in failures
    assert len(embed(data_directory / "slides", tmp_path, slide_mpp=0.5, **small_encoder).bags) == 2
