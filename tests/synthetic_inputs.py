"""Synthetic cohorts, bags and slides."""

from dataclasses import dataclass

import h5py
import numpy as np
import pandas as pd

from evoslide.data.columns import SheetOptions
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.extractor import BagExtractor
from evoslide.slides.synthetic import draw_tissue, write_slide

TILE_PX = 64
SMALL_BUDGETS = {"runs": 2, "evaluations": 1000, "fine_evaluations": 500, "generations": 50}  # small search budgets
SITE_COUNT = 3


@dataclass
class Cohort:
    """A sheet, and the vector (slides, features) of each of its rows."""

    sheet: pd.DataFrame
    vectors: np.ndarray

    def write(self, directory, name="vectors"):
        """Write `<name>.npz` and its sheet to the directory `directory`, and return both paths."""
        directory.mkdir(exist_ok=True)
        vectors_path = directory / f"{name}.npz"
        sheet_path = directory / ("sheet.csv" if name == "vectors" else f"{name}.csv")
        np.savez(vectors_path, slide_id=self.sheet["slide_id"].to_numpy(str), features=self.vectors)
        self.sheet.to_csv(sheet_path, index=False)
        return vectors_path, sheet_path

    def write_bags(self, directory, coords=True, max_tile_count=12):
        """Write a bag of up to `max_tile_count` noisy copies of each vector. Return their directory and the sheet."""
        rng = np.random.default_rng(0)
        bag_directory, sheet_path = directory / "bags", directory / "sheet.csv"
        bag_directory.mkdir(parents=True)
        for slide_id, vector in zip(self.sheet["slide_id"], self.vectors, strict=True):
            tile_count = rng.integers(max_tile_count // 2, max_tile_count + 1)
            with h5py.File(bag_directory / f"{slide_id}.h5", "w") as file:
                file["features"] = (vector + rng.normal(size=(tile_count, len(vector)))).astype(np.float32)
                if coords:
                    file["coords"] = 256 * np.column_stack(np.divmod(rng.permutation(tile_count), 4))
        self.sheet.to_csv(sheet_path, index=False)
        return bag_directory, sheet_path


def _create_sheet(patient_indices, labels, site_indices, prefix=""):
    columns = {
        "slide_id": [f"{prefix}s{index:03d}" for index in range(len(labels))],
        "patient_id": [f"{prefix}p{index}" for index in patient_indices],
        "label": [f"c{label}" for label in labels],
        "hospital": [f"h{index}" for index in site_indices],
    }
    return pd.DataFrame(columns)


def create_cohort(
    patient_count=40, class_count=2, feature_count=24, signal=3.0, slides_per_patient=2, seed=0, prefix=""
):
    """Create a balanced cohort of `feature_count` features, in which class k shifts feature k by `signal`.

    Each patient has `slides_per_patient` nearly identical slides. `prefix` starts every slide id and patient id.
    """
    rng = np.random.default_rng(seed)
    patient_indices = np.repeat(np.arange(patient_count), slides_per_patient)
    labels = patient_indices % class_count
    vectors = rng.normal(size=(patient_count, feature_count))[patient_indices]
    vectors += 0.05 * rng.normal(size=vectors.shape)
    vectors[np.arange(len(labels)), labels] += signal
    sheet = _create_sheet(patient_indices, labels, patient_indices // class_count % SITE_COUNT, prefix)
    return Cohort(sheet, vectors.astype(np.float32))


def create_unbalanced_cohort(class_sizes=(36, 14), feature_count=24, signal=1.5, seed=0):
    """Create a cohort with `class_sizes` patients by class, in which class k shifts feature k by `signal`.

    Each patient has one to three correlated slides, and a random site.
    """
    rng = np.random.default_rng(seed)
    patient_labels = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    patient_count = len(patient_labels)
    patient_indices = np.repeat(np.arange(patient_count), rng.integers(1, 4, patient_count))
    labels = patient_labels[patient_indices]
    vectors = rng.normal(size=(patient_count, feature_count))[patient_indices]
    vectors += 0.5 * rng.normal(size=vectors.shape)
    vectors[np.arange(len(labels)), labels] += signal
    site_indices = rng.integers(SITE_COUNT, size=patient_count)[patient_indices]
    return Cohort(_create_sheet(patient_indices, labels, site_indices), vectors.astype(np.float32))


def load_labelled_cases(source_path, sheet_path):
    """Load the features of one organ as `fit` does, and return their `LabelledCaseTable`."""
    loader = CaseLoader(source_path, sheet_path, SheetOptions(), SlideScope.COHORT)
    with BagExtractor(ExtractionConfig(), jobs=1) as extractor:
        [cases] = loader.create_tasks(loader.load(extractor, source_path.parent)).values()
    return cases


def create_tissue_image(pattern="glands", side=384, seed=0):
    """Draw an RGB image (side, side, 3) of a synthetic tissue `pattern`."""
    return draw_tissue(pattern, side, side, np.random.default_rng(seed))


def write_slides(directory, slide_count, side=384):
    """Write `slide_count` slides of two classes and sheet.csv to `directory`. Return the slide directory."""
    slide_directory = directory / "slides"
    slide_directory.mkdir(parents=True)
    slide_ids = [f"S{index:02d}" for index in range(slide_count)]
    patterns = [("glands", "sheets")[index % 2] for index in range(slide_count)]
    for index, (slide_id, pattern) in enumerate(zip(slide_ids, patterns, strict=True)):
        write_slide(slide_directory / f"{slide_id}.tif", create_tissue_image(pattern, side, seed=index), 1.0)
    sheet = pd.DataFrame({"slide_id": slide_ids, "diagnosis": patterns})
    sheet["patient_id"] = "P" + sheet["slide_id"]
    sheet.to_csv(directory / "sheet.csv", index=False)
    return slide_directory


def format_cli_options(options):
    """Convert the keyword arguments in `options` to command-line arguments."""
    arguments = []
    for name, value in options.items():
        arguments += ["--" + name.replace("_", "-"), str(value)]
    return arguments


def read_bag_features(bag):
    """Read the tile features (tiles, features) of the HDF5 file at the path `bag`."""
    with h5py.File(bag) as file:
        return file["features"][:]


def compute_cosine_similarities(left, right):
    """Return the cosine similarity of each row of `left` and the same row of `right`."""
    return (left * right).sum(axis=1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)
