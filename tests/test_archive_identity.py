"""Who and what an archive holds: spellings of ids, removed cases, added metadata, and organs without labels."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_inputs import Cohort, create_cohort

from evoslide import EvoslideError, Model, add, evaluate, export, fit, query, remove
from evoslide.data.overlap import find_overlap, hash_strings
from evoslide.io import container
from evoslide.io.feature_spec import FeatureSpec
from evoslide.training.tumour import CONTAINER_KIND, TumourClassifier
from evoslide.utils.fingerprints import SKETCH_SIZE, compute_fingerprints


def create_training_cohort():
    """Return a cohort of two organs. The skin slides, which are the last 20, have no labels."""
    dataset = create_cohort(patient_count=60, slides_per_patient=1)
    dataset.sheet["patient_id"] = [f"PAT-{index:04d}" for index in range(60)]
    dataset.sheet["organ"] = ["lung"] * 40 + ["skin"] * 20
    dataset.sheet.loc[40:, "label"] = ""
    return dataset


def select_rows(dataset, rows, **columns):
    return Cohort(dataset.sheet.iloc[rows].assign(**columns), dataset.vectors[rows])


def create_new_cases(**columns):
    return select_rows(
        create_cohort(patient_count=2, slides_per_patient=1, seed=5, prefix="new-"),
        [0, 1],
        **{"organ": "lung"} | columns,
    )


def list_neighbours(answer):
    return [neighbour.slide_id for neighbour in answer.neighbours]


def get_stored_strings(path, column):
    return Model.load(path).archive.spaces["lung"].cases.get_strings(column)


def save_as_version_1(path):
    """Rewrite the lung organ of the model at `path` in the layout, and with the keys, of format version 1."""
    stored, cases = container.Container(path, "model"), Model.load(path).archive.spaces["lung"].cases
    arrays = {
        name: stored[name] for name in stored if name[0] == "0" and not ("signature" in name or "removed" in name)
    }
    arrays["0/forgotten"] = stored["0/removed/fingerprints"][:, :SKETCH_SIZE]
    for column in ("patient", "hospital"):
        arrays[f"0/archive/{column}_key"] = hash_strings(map(str.casefold, cases.get_strings(column)))
    metadata = {"recipe": stored.metadata["recipe"], "notes": {}, "organs": stored.metadata["organs"][:1]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(container, "VERSION", 1)
        container.write_container(path, "model", metadata, arrays)


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("organs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evoslide.commands.fit.write_study_report", lambda path, report: (path / "report.html").touch())
        return fit(*create_training_cohort().write(directory), directory / "study", method="pca").output_directory


@pytest.fixture
def model_path(study_directory, tmp_path):
    return Path(shutil.copy(study_directory / "model.evoslide", tmp_path))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("spelling", ["pat7", "PAT_007", "Pat 7"])
def test_other_spelling_of_a_training_patient_is_recognised(model_path, tmp_path, spelling, version):
    if version == 1:
        save_as_version_1(model_path)
    inputs = create_new_cases(patient_id=[spelling, "PAT-0070"], hospital="H-00").write(tmp_path)
    with pytest.raises(EvoslideError, match=r"overlaps .* 1 slide.* new-s000"):
        evaluate(model_path, *inputs, tmp_path / "external")
    same, other = query(model_path, inputs[0], sheet=inputs[1], top=40).answers
    assert set(list_neighbours(other)) - set(list_neighbours(same)) == {"s007"}
    answer, _ = query(model_path, inputs[0], sheet=inputs[1], top=40, other_hospitals=True).answers
    assert {neighbour.hospital for neighbour in answer.neighbours} == {"h1", "h2"}

    add(model_path, *inputs)  # both spellings are then one patient, who gets one hit
    _, other = query(model_path, inputs[0], sheet=inputs[1], top=50).answers
    assert len({"s007", "new-s000"} & set(list_neighbours(other))) == 1


@pytest.mark.parametrize("column", ["patient_id", "slide_id"])
def test_removed_training_case_is_detected_and_unreadable(model_path, tmp_path, column):
    remove(model_path, ["s007"])
    assert not any(text in model_path.read_bytes() for text in (b"s007", b"PAT-0007", b"pat7"))
    inputs = create_new_cases(**{column: [{"patient_id": "pat7", "slide_id": "s007"}[column], "x"]}).write(tmp_path)
    with pytest.raises(EvoslideError, match=r"overlaps .* 1 slide"):
        evaluate(model_path, *inputs, tmp_path / "external")


def test_case_that_was_removed_under_version_1_is_detected_after_an_edit(model_path, tmp_path):
    remove(model_path, ["s007"])
    save_as_version_1(model_path)
    remove(model_path, ["s008"])
    copies = create_new_cases()
    copies.vectors = create_training_cohort().vectors[[7, 9]].astype(np.float16)
    with pytest.raises(EvoslideError, match=r"overlaps .* 2 slides"):
        evaluate(model_path, *copies.write(tmp_path), tmp_path / "external")


def test_version_1_tumour_classifier_detects_its_training_vectors(tmp_path, monkeypatch):
    fingerprints, path = compute_fingerprints(create_cohort().vectors), tmp_path / "tumour.evoslide"
    arrays = {"head/slopes": np.ones((2, 24)), "sketches": fingerprints[:40, :SKETCH_SIZE]}
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 1)
        container.write_container(path, CONTAINER_KIND, {"recipe": FeatureSpec(24).to_json(), "slides": []}, arrays)
    TumourClassifier.load(path).save(tmp_path / "saved.evoslide")
    cases = TumourClassifier(FeatureSpec(24), {}, list(map(str, range(80))), fingerprints).identities
    cases = type(cases)(cases.slide_keys, cases.slide_keys, fingerprints)
    for classifier in map(TumourClassifier.load, (path, tmp_path / "saved.evoslide")):
        assert classifier.head_arrays["slopes"].shape == (2, 24)
        assert find_overlap(cases, classifier.identities).tolist() == [True] * 40 + [False] * 40


def test_adding_again_updates_metadata_and_blanks_erase_nothing(model_path, tmp_path):
    vectors_path, sheet_path = create_new_cases().write(tmp_path)
    add(model_path, vectors_path, organ="lung")
    assert add(model_path, vectors_path, sheet_path).updated == ["new-s000", "new-s001"]
    assert not add(model_path, vectors_path, organ="lung").updated
    for column, expected in {"patient": "new-p1", "hospital": "h0", "label": "c1"}.items():
        assert get_stored_strings(model_path, column)[-1] == expected
    answer, _ = query(model_path, vectors_path, organ="lung", other_hospitals=True).answers
    assert "h0" not in {neighbour.hospital for neighbour in answer.neighbours}


def test_training_case_keeps_its_label_and_its_former_patient(model_path, tmp_path):
    dataset = select_rows(create_training_cohort(), [0, 1], label="c0", patient_id=["renamed", "PAT-0001"])
    result = add(model_path, *dataset.write(tmp_path))
    assert (result.updated, list(result.failures)) == (["s000"], ["s001"])
    with pytest.raises(EvoslideError, match=r"overlaps .* 2 slides"):
        evaluate(model_path, *create_new_cases(patient_id=["renamed", "pat0"]).write(tmp_path), tmp_path / "external")


def test_add_refuses_a_vector_of_another_encoder(model_path, tmp_path):
    dataset = create_new_cases()
    dataset.vectors[1] *= 100
    result = add(model_path, *dataset.write(tmp_path))
    assert result.added == ["new-s000"]
    assert "another encoder" in result.failures["new-s001"]


def test_query_with_an_archived_id_and_other_content_matches_that_case(model_path, tmp_path):
    vectors_path, _ = create_new_cases().write(tmp_path)
    add(model_path, vectors_path, organ="lung")  # without patients
    for slide_id in ("s003", "new-s000"):
        np.save(tmp_path / f"{slide_id}.npy", create_cohort(seed=8).vectors[0])
        [answer] = query(model_path, tmp_path / f"{slide_id}.npy", organ="lung", top=50).answers
        assert slide_id in list_neighbours(answer)
    answer, _ = query(model_path, vectors_path, organ="lung", top=50).answers
    assert "new-s000" not in list_neighbours(answer)


def test_organ_without_labels_is_searched_and_extended_but_not_evaluated(model_path, tmp_path, run_cli):
    assert len(Model.load(model_path).archive) == 60
    inputs = create_new_cases(organ=["skin", "lung"]).write(tmp_path)
    assert len(add(model_path, *inputs).added) == 2
    skin, lung = query(model_path, inputs[0], sheet=inputs[1]).answers
    assert (skin.predicted, skin.probabilities, lung.predicted) == (None, {}, "c1")
    assert min(list_neighbours(skin)) >= "s040"
    assert (
        "no prediction" in run_cli("query", model_path, inputs[0], "--organ", "skin", "-o", tmp_path / "pages").stdout
    )
    assert "No prediction" in (tmp_path / "pages/new-s000.html").read_text()
    with pytest.raises(EvoslideError, match="no labelled slide of skin"):
        evaluate(model_path, *inputs, tmp_path / "external")


def test_bag_of_an_organ_without_labels_gets_a_page(tmp_path, stub_report):
    dataset = select_rows(create_training_cohort(), [*range(12), 59])  # skin has one slide
    bag_directory, sheet_path = dataset.write_bags(tmp_path)
    model = fit(bag_directory, sheet_path, tmp_path / "study", method="pca").model
    result = query(model, bag_directory / "s000.h5", organ="skin", output=tmp_path / "pages", region=(0, 0, 256, 256))
    assert list_neighbours(result.answers[0]) == ["s059"]
    assert sorted(path.name for path in (tmp_path / "pages").glob("s000*")) == ["s000.clusters.geojson", "s000.html"]


@pytest.mark.parametrize(("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_export_of_several_organs_has_an_organ_column(model_path, tmp_path, suffix, read):
    for _ in range(2):
        table = read(export(model_path, tmp_path / f"codes.{suffix}"))
    assert table["organ"].tolist() == create_training_cohort().sheet["organ"].tolist()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs procfs")
def test_model_file_is_not_mapped_when_it_is_replaced(model_path, tmp_path, monkeypatch):
    write_container, is_mapped = container.write_container, []

    def record_mapping(path, *arguments):
        is_mapped.append(str(path) in Path("/proc/self/maps").read_text())
        write_container(path, *arguments)

    monkeypatch.setattr(container, "write_container", record_mapping)
    add(model_path, *create_new_cases().write(tmp_path))
    remove(model_path, ["s000"])
    assert is_mapped == [False, False]


@pytest.mark.parametrize("filename", ["new-s001.evidence.geojson", "new-s001.clusters.geojson", "new-s001.html"])
def test_query_that_would_replace_a_users_file_writes_nothing(model_path, tmp_path, filename):
    vectors_path, _ = create_new_cases().write(tmp_path)
    (tmp_path / "pages").mkdir()
    (tmp_path / "pages" / filename).write_text("{}")
    with pytest.raises(EvoslideError, match=filename):
        query(model_path, vectors_path, organ="lung", output=tmp_path / "pages")
    assert [path.name for path in (tmp_path / "pages").iterdir()] == [filename]
