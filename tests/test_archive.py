"""The archive in a model file: search, `add`, `remove` and `export`."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import pytest
from synthetic_inputs import SMALL_BUDGETS, TILE_PX, create_cohort

from evoslide import EvoslideError, Model, add, export, fit, query, remove
from evoslide.io import container

ARCHIVE_SIZE = 180  # of `vector_study`


@pytest.fixture
def model_path(vector_study, tmp_path):
    """Return a copy of the model of `vector_study`, which the test may modify."""
    return shutil.copy(vector_study / "study/model.evoslide", tmp_path / "model.evoslide")


def list_slide_ids(model_path):
    return Model.load(model_path).archive.list_slide_ids()


def load_case_store(model_path):
    return Model.load(model_path).archive.spaces["all"].cases


def run_cli_process(setup_code, *arguments):
    """Run the command line in a new interpreter, after the Python statements in `setup_code`."""
    program = f"{setup_code}\nfrom evoslide.cli.app import main\nmain()"
    return subprocess.run([sys.executable, "-B", "-c", program, *arguments], capture_output=True, text=True)


def test_neighbours_are_the_nearest_exported_codes_of_other_patients(vector_study, model_path, tmp_path, run_cli):
    codes = pd.read_csv(export(model_path, tmp_path / "codes.csv"), index_col="slide_id")
    patient_ids = pd.read_csv(vector_study / "sheet.csv", index_col="slide_id")["patient_id"]
    answers = json.loads(run_cli("query", model_path, vector_study / "vectors.npz", "--json").stdout)

    assert list(codes) == [f"code_{index}" for index in range(16)]
    for answer in answers[::20]:
        slide_id, neighbours = answer["slide_id"], answer["neighbours"]
        slide_distances = ((codes - codes.loc[slide_id]) ** 2).sum(axis=1) ** 0.5
        patient_distances = slide_distances.groupby(patient_ids).min()
        expected = patient_distances.drop(patient_ids[slide_id]).nsmallest(5)
        assert [patient_ids[neighbour["slide_id"]] for neighbour in neighbours] == list(expected.index)
        assert [neighbour["distance"] for neighbour in neighbours] == pytest.approx(expected.tolist(), rel=1e-3)
        assert sum(answer["probabilities"].values()) == pytest.approx(1)


def test_renamed_duplicate_is_reported_and_inherits_its_exclusions(model_path, tmp_path):
    query_path = tmp_path / "renamed.npy"
    np.save(query_path, create_cohort(patient_count=90, class_count=3).vectors[4])

    [answer] = query(model_path, query_path, other_hospitals=True).answers
    assert answer.copy_of == "s004"
    assert {neighbour.hospital for neighbour in answer.neighbours} == {"h1", "h2"}

    [answer] = query(model_path, query_path, same_patient=True).answers
    assert answer.neighbours[0].slide_id == "s004"


def test_out_of_distribution_detection_uses_the_full_vector(model_path):
    model = Model.load(model_path)
    detector = model.detectors["all"]
    vectors = create_cohort(patient_count=300, class_count=3, slides_per_patient=1, seed=9).vectors
    null_space_direction = np.linalg.svd(model.get_predictor().code.matrix).Vh[-1]  # does not change a code
    assert detector.detect(vectors).mean() < 0.1
    assert detector.detect(vectors + 9 * null_space_direction).mean() > 0.9


def test_add_keeps_predictions_and_remove_erases_the_case(model_path, tmp_path, run_cli):
    new_cases = create_cohort(patient_count=2, seed=3, prefix="added-")
    inputs = new_cases.write(tmp_path)
    expected_probabilities = Model.load(model_path).predict_proba(new_cases.vectors)

    assert "Added 4" in run_cli("add", model_path, *inputs).stdout
    assert "Already there: 4" in run_cli("add", model_path, *inputs).stdout
    assert (Model.load(model_path).predict_proba(new_cases.vectors) == expected_probabilities).all()
    code_bytes = load_case_store(model_path)["code"][-1].tobytes()
    assert code_bytes in model_path.read_bytes()

    # A mistyped id gets a suggestion, and stops the whole removal.
    assert "added-s003" in run_cli("remove", model_path, "s000", "added-s03", exit_status=2).stderr
    assert len(list_slide_ids(model_path)) == ARCHIVE_SIZE + 4

    run_cli("remove", model_path, "added-s003")
    assert code_bytes not in model_path.read_bytes()
    assert b"added-s003" not in model_path.read_bytes()

    new_cases.vectors += 1
    assert "remove it first" in run_cli("add", model_path, *new_cases.write(tmp_path), exit_status=1).stderr


@pytest.mark.parametrize(("head", "array_name"), [("knn", "codes"), ("svm", "vectors")])
def test_head_that_stores_cases_drops_removed_ones_and_is_not_shareable(tmp_path, head, array_name, stub_report):
    study = fit(*create_cohort(signal=0.5).write(tmp_path), tmp_path / "study", method="pca", head=head)
    model_path = study.output_directory / "model.evoslide"
    stored_code = study.model.get_predictor().head.arrays[array_name][0]
    case_index = np.abs(load_case_store(model_path)["code"] - stored_code).sum(axis=1).argmin()

    remove(study.output_directory, [list_slide_ids(model_path)[case_index]])

    assert stored_code.tobytes() not in model_path.read_bytes()
    with pytest.raises(EvoslideError, match="--head logistic"):
        export(study.output_directory, tmp_path / "shared.evoslide", shareable=True)


def test_shareable_model_predicts_and_holds_no_ids_images_or_paths(slide_study, tmp_path, stub_report):
    bag_directory, study_directory = slide_study / "study/features", tmp_path / "study"
    fit(
        bag_directory, slide_study / "sheet.csv", study_directory, method="select", **SMALL_BUDGETS
    )  # needs few patients
    shared_path = export(study_directory, tmp_path / "shared.evoslide", shareable=True)
    for private_bytes in (b"S03", b"JFIF", bytes(slide_study)):
        assert private_bytes not in shared_path.read_bytes()
    assert bytes(slide_study.parent) not in (study_directory / "model.evoslide").read_bytes()

    bag_path = bag_directory / "S03.h5"
    [full_answer] = query(study_directory, bag_path).answers
    [shared_answer] = query(shared_path, bag_path).answers
    assert shared_answer.probabilities == full_answer.probabilities
    assert not shared_answer.neighbours


def test_export_overwrites_only_earlier_exports(model_path, vector_study, tmp_path):
    for _ in range(2):
        export(model_path, tmp_path / "codes.parquet")
    sheet_path = shutil.copy(vector_study / "sheet.csv", tmp_path)
    for output_path in (model_path, sheet_path):
        with pytest.raises(EvoslideError, match="new file"):
            export(model_path, output_path)


def test_concurrent_additions_are_all_saved(model_path, tmp_path):
    batches = [create_cohort(patient_count=2, seed=index + 1, prefix=f"{index}-") for index in range(6)]
    batch_inputs = [batch.write(tmp_path, f"batch{index}") for index, batch in enumerate(batches)]
    with ThreadPoolExecutor(len(batches)) as executor:
        list(executor.map(lambda inputs: add(model_path, *inputs), batch_inputs))
    assert len(list_slide_ids(model_path)) == ARCHIVE_SIZE + 24


def test_failed_write_leaves_the_model_intact(model_path, tmp_path):
    original_bytes = model_path.read_bytes()
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"

    result = run_cli_process(limit_file_size, "remove", model_path, "s000")

    assert result.returncode == 2
    assert "space" in result.stderr
    assert model_path.read_bytes() == original_bytes
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_size] == [model_path.name]


def test_truncated_or_corrupt_model_is_refused_by_name(model_path, tmp_path):
    original_bytes, damaged_path = model_path.read_bytes(), tmp_path / "damaged.evoslide"
    for offset in np.linspace(0, len(original_bytes) - 1, 30).astype(int):
        with_flipped_bit = bytearray(original_bytes)
        with_flipped_bit[offset] ^= 1
        for damaged_bytes in (original_bytes[:offset], with_flipped_bit):
            damaged_path.write_bytes(damaged_bytes)
            with pytest.raises(EvoslideError, match=damaged_path.name):
                load_case_store(damaged_path).to_arrays()


def test_model_of_a_newer_format_is_refused(model_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", container.VERSION + 1)
        Model.load(model_path).save(model_path)
    with pytest.raises(EvoslideError, match="newer"):
        Model.load(model_path)


def test_region_search_matches_its_own_slide_only_with_same_patient(slide_study):
    study_directory = slide_study / "study"
    bag_path = study_directory / "features/S03.h5"
    with h5py.File(bag_path) as file:
        x, y = file["coords"][7].tolist()
    region = x, y, TILE_PX, TILE_PX

    nearest = query(study_directory, bag_path, region=region, same_patient=True).answers[0].tiles[0]
    assert (nearest["slide_id"], nearest["x"], nearest["y"]) == ("S03", x, y)

    matches = query(study_directory, bag_path, region=region).answers[0].tiles
    assert len(matches) == 5
    assert "S03" not in {match["slide_id"] for match in matches}


def test_query_on_a_bag_imports_no_slow_library(slide_study):
    print_modules_at_exit = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    study_directory = slide_study / "study"
    result = run_cli_process(print_modules_at_exit, "query", study_directory, study_directory / "features/S03.h5")
    assert result.returncode == 0, result.stderr
    assert not {"torch", "matplotlib", "sklearn", "numba", "pandas", "scipy"} & set(result.stdout.split())
