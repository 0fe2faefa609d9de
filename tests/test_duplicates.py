"""Copies of a slide vector are found within a tolerance, and distinct slides are not."""

import numpy as np
import pytest
from synthetic_inputs import Cohort, create_cohort, load_labelled_cases

from evoslide.utils import duplicate_search
from evoslide.utils.fingerprints import SKETCH_SIZE, FingerprintColumns, compute_fingerprints, find_duplicates


def round_to_bfloat16(vectors):
    return ((vectors.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


def add_device_error(vectors):
    """Add the error of inference in bfloat16: 2.7 % of each feature's standard deviation."""
    return vectors + 0.027 * vectors.std(axis=0) * np.random.default_rng(1).normal(size=vectors.shape)


ROUNDINGS = {
    "float16": lambda vectors: vectors.astype(np.float16),
    "bfloat16": round_to_bfloat16,
    "csv": lambda vectors: vectors.round(3),
}
ERRORS = ROUNDINGS | {"device": add_device_error}


def find_vector_duplicates(queries, references, patients=None):
    return find_duplicates(compute_fingerprints(queries.astype(np.float32)), compute_fingerprints(references), patients)


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize(("slide_count", "feature_count", "mean"), [(12, 64, 0), (200, 64, 0), (200, 1024, 3)])
def test_copies_are_found(rng, error, slide_count, feature_count, mean):
    vectors = rng.normal(mean, size=(slide_count, feature_count)).astype(np.float32)
    assert find_vector_duplicates(ERRORS[error](vectors), vectors).tolist() == list(range(slide_count))


@pytest.mark.parametrize("error", ROUNDINGS)
def test_rounded_copies_are_found_among_version_1_fingerprints(error):
    vectors = create_cohort().vectors
    migrated = FingerprintColumns.from_sketches(compute_fingerprints(vectors)[:, :SKETCH_SIZE]).to_rows()
    copies = compute_fingerprints(ROUNDINGS[error](vectors).astype(np.float32))
    assert find_duplicates(copies, migrated).tolist() == list(range(len(vectors)))


@pytest.mark.parametrize("feature_count", [4, 8, 24, 64, 768])
def test_similar_slides_of_one_patient_are_not_copies(feature_count):
    vectors = create_cohort(patient_count=200, feature_count=feature_count).vectors
    assert find_vector_duplicates(vectors, vectors).tolist() == list(range(len(vectors)))


@pytest.mark.parametrize(
    "create_vectors",
    [
        lambda rng: np.c_[20200101 + rng.integers(999, size=100), rng.normal(size=(100, 8))],
        lambda rng: rng.lognormal(0, 0.3, (2000, 6)) * [1e4, 300, 1, 1, 0.1, 50],
        lambda rng: rng.normal(size=(3000, 3)),
        lambda rng: rng.normal(size=(200, 64)) + np.repeat(100 * rng.normal(size=(2, 64)), 100, axis=0),
    ],
    ids=["date", "mixed units", "few features", "distant clusters"],
)
def test_distinct_slides_are_not_copies(rng, create_vectors):
    vectors = create_vectors(rng).astype(np.float32)
    assert find_vector_duplicates(vectors, vectors).tolist() == list(range(len(vectors)))


def test_tree_and_scan_agree(monkeypatch):
    vectors = create_cohort(feature_count=64).vectors
    vectors = np.concatenate([vectors, add_device_error(vectors)[:20]]).astype(np.float32)
    expected = find_vector_duplicates(vectors, vectors)
    monkeypatch.setattr(duplicate_search, "MAX_SCANNED_PAIRS", 0)
    assert find_vector_duplicates(vectors, vectors).tolist() == expected.tolist() == [*range(80), *range(20)]


@pytest.mark.parametrize("error", ERRORS)
def test_copies_under_other_patient_ids_share_a_group(tmp_path, error):
    dataset = create_cohort(patient_count=80, feature_count=64, slides_per_patient=1)
    vectors = np.concatenate([dataset.vectors[:40], ERRORS[error](dataset.vectors[:40])]).astype(np.float32)
    groups = load_labelled_cases(*Cohort(dataset.sheet, vectors).write(tmp_path)).groups
    assert groups[:40].tolist() == groups[40:].tolist()
    assert len(set(groups)) == 40


def test_tcga_has_three_copies_and_none_between_patients(data_directory):
    with np.load(data_directory / "tcga/means.npz") as stored:
        vectors, patients = stored["features"], np.unique(stored["slide_id"].astype("U12"), return_inverse=True)[1]
    assert (patients[find_vector_duplicates(vectors, vectors)] == patients).all()
    assert (find_vector_duplicates(vectors, vectors, (patients, patients)) != np.arange(len(vectors))).sum() == 3
    assert (find_vector_duplicates(add_device_error(vectors), vectors) >= 0).mean() > 0.995
