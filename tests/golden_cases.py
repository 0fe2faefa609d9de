"""Seeded inputs and output collectors for the golden tests. Only evoslide's documented interface is used.

`python tests/golden_cases.py [CASE ...]` records tests/golden/<case>.json. Record a case again only when its
behaviour is meant to change.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import tifffile
from safetensors import safe_open
from safetensors.numpy import save_file

import evoslide

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
RECORDED_DECIMALS = 4
FEATURE_COUNT = 12
TILE_PX = 256
PROSE_KEYS = ("verdict", "doubts")
TREE_HEADS = ("tree", "forest", "xgboost")  # on projected codes, their splits depend on the CPU's rounding
SELECTION_BUDGET = {"runs": 2, "evaluations": 200, "fine_evaluations": 100}
PROJECTION_BUDGET = {"generations": 12}


# Inputs


def build_cohort(seed, class_sizes, prefix="s"):
    """Return a sheet and its slide vectors. `class_sizes` maps each label to its patient count.

    Vectors are multiples of 2**-10, so their bytes and digests do not depend on the CPU.
    """
    rng = np.random.default_rng(seed)
    rows, vectors = [], []
    for class_index, (label, patient_count) in enumerate(class_sizes.items()):
        for patient_index in range(patient_count):
            patient_id, hospital_index = f"{prefix}{label}{patient_index}", int(rng.integers(3))
            patient_mean = rng.normal(size=FEATURE_COUNT)
            patient_mean[[class_index, class_index + 4]] += 2.0, 1.2
            patient_mean[-1 - hospital_index] += 0.7
            for _ in range(rng.choice([1, 1, 2, 3])):
                rows.append((f"{prefix}{len(rows):02d}", patient_id, label, f"h{hospital_index}", patient_index))
                vectors.append(patient_mean + 0.6 * rng.normal(size=FEATURE_COUNT))
    sheet = pd.DataFrame(rows, columns=["slide_id", "patient_id", "label", "hospital", "patient_index"])
    patient_indices = sheet.pop("patient_index")
    sheet["fold"] = patient_indices % 2
    for split_index in range(2):
        parts = np.array(["test", "val", "train", "train"])
        sheet[f"split_{split_index}"] = parts[(patient_indices + 2 * split_index) % 4]
    return sheet, quantize_values(vectors)


def quantize_values(values):
    return (np.round(np.asarray(values) * 1024) / 1024).astype(np.float32)


def write_vectors(directory, sheet, vectors):
    np.savez(directory / "vectors.npz", slide_id=sheet["slide_id"].to_numpy(str), features=vectors)
    sheet.to_csv(directory / "sheet.csv", index=False)
    return directory / "vectors.npz", directory / "sheet.csv"


def write_vector_cohort(directory):
    return write_vectors(directory, *build_cohort(1, {"a": 12, "b": 8, "c": 6}))


def write_external_cohort(directory):
    """Label d is absent from every training cohort."""
    return write_vectors(directory, *build_cohort(2, {"a": 4, "b": 3, "c": 2, "d": 1}, "x"))


def write_organ_cohort(directory):
    """Two organs, two unlabelled slides, a row without a vector and a vector without a row."""
    lung_sheet, lung_vectors = build_cohort(3, {"a": 9, "b": 6}, "l")
    kidney_sheet, kidney_vectors = build_cohort(4, {"c": 7, "d": 5, "e": 4}, "k")
    sheet = pd.concat([lung_sheet.assign(organ="lung"), kidney_sheet.assign(organ="kidney")], ignore_index=True)
    sheet.loc[[2, 30], "label"] = "", "n/a"
    paths = write_vectors(directory, sheet, np.concatenate([lung_vectors, kidney_vectors]))
    sheet.loc[5, "slide_id"] = "missing"
    sheet.to_csv(directory / "sheet.csv", index=False)
    return paths


def write_bag_cohort(directory):
    """Tiles lie on a grid of 4 columns. The left 2 are tumour, and 2 slides in 3 have an outline of them."""
    sheet, vectors = build_cohort(5, {"a": 10, "b": 7})
    rng = np.random.default_rng(6)
    (directory / "bags").mkdir()
    (directory / "outlines").mkdir()
    ring = (TILE_PX * np.array([[0, 0], [2, 0], [2, 3], [0, 3], [0, 0]])).tolist()
    outline = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    for slide_index, (slide_id, vector) in enumerate(zip(sheet["slide_id"], vectors, strict=True)):
        rows, columns = np.divmod(rng.permutation(rng.integers(7, 13)), 4)
        features = vector + rng.normal(size=(len(rows), FEATURE_COUNT))
        features[columns < 2, 7] += 3
        with h5py.File(directory / "bags" / f"{slide_id}.h5", "w") as file:
            file["features"] = quantize_values(features)
            file["coords"] = TILE_PX * np.column_stack([columns, rows])
            file["coords"].attrs["patch_size_level0"] = TILE_PX
        if slide_index % 3:
            (directory / "outlines" / f"{slide_id}.geojson").write_text(json.dumps(outline))
    sheet.to_csv(directory / "sheet.csv", index=False)
    return directory / "bags", directory / "sheet.csv"


def write_slide(path):
    """PackBits is lossless and, unlike Deflate, gives the same bytes under every library version."""
    rng = np.random.default_rng(7)
    pixels = np.full((512, 512, 3), 245, np.uint8)
    is_nucleus = np.kron(rng.integers(4, size=(80, 96)) == 0, np.ones((4, 4), bool))
    tissue = np.where(is_nucleus[..., None], (110, 60, 150), (225, 150, 195))
    pixels[64:384, 64:448] = tissue + rng.integers(-12, 13, size=tissue.shape)
    tifffile.imwrite(path, pixels, tile=(128, 128), compression="packbits", metadata=None, software=False)
    return path


def write_weights(path, architecture):
    import timm

    rng = np.random.default_rng(8)
    tensors = {}
    for name, tensor in sorted(timm.create_model(architecture).state_dict().items()):
        if not tensor.is_floating_point():
            tensors[name] = tensor.numpy()
            continue
        is_scale = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
        tensors[name] = quantize_values(is_scale + rng.integers(-128, 129, size=tuple(tensor.shape)) / 1024)
    save_file(tensors, path)
    return path


def build_probe_vectors():
    return quantize_values(np.random.default_rng(9).normal(0.5, 1.0, size=(3, FEATURE_COUNT)))


COHORT_WRITERS = {
    "vectors": write_vector_cohort,
    "external": write_external_cohort,
    "organs": write_organ_cohort,
    "bags": write_bag_cohort,
}


@dataclass(frozen=True)
class FitCase:
    cohort: str
    options: dict
    use_outlines: bool = False


def define_fit(cohort, method, head=None, folds="fold", use_outlines=False, **options):
    if method in ("auto", "select"):
        options |= SELECTION_BUDGET
    if method in ("auto", "project"):
        options |= PROJECTION_BUDGET
    return FitCase(cohort, {"method": method, "head": head, "folds": folds, "max_size": 4} | options, use_outlines)


# Each fit draws a report, so methods, presets and heads are paired rather than crossed.
# TREE_HEADS get F-score or full codes, which need no matrix product.
FIT_CASES = {
    "fit_auto_organs": define_fit("organs", "auto", folds=None),
    "fit_select_svm_validation": define_fit("vectors", "select", "svm", folds="split_*", seed=3),
    "fit_select_logistic": define_fit("vectors", "select"),
    "fit_project_outlines": define_fit("bags", "project", use_outlines=True),
    "fit_project_gcnn": define_fit("bags", "project", "gcnn", epochs=2),
    "fit_pca_transmil": define_fit("bags", "pca", "transmil", epochs=1),
    "fit_fscore_xgboost": define_fit("vectors", "fscore", "xgboost"),
    "fit_full_forest": define_fit("vectors", "full", "forest"),
    "fit_lda_mil": define_fit("bags", "lda", "mil", epochs=2),
    "fit_paper_select_knn": define_fit("vectors", "select", preset="paper"),
    "fit_paper_project_cnn1d": define_fit("bags", "project", preset="paper", epochs=2),
    "fit_paper_pca_cnn2d": define_fit("bags", "pca", "cnn2d", preset="paper", epochs=1),
    "fit_paper_fscore_tree": define_fit("vectors", "fscore", "tree", preset="paper"),
    "fit_paper_lda_logistic": define_fit("bags", "lda", "logistic", preset="paper"),
    "fit_paper_full_clam": define_fit("bags", "full", "clam", preset="paper", epochs=2),
}


class Workspace:
    """Writes each cohort and fits each study once, on first use, so that cases run alone and in any order."""

    def __init__(self, root):
        self.root = root
        self._cohorts = {}
        self._studies = {}

    def create_directory(self, name):
        (self.root / name).mkdir()
        return self.root / name

    def get_cohort(self, name):
        """Return the paths of the cohort's features and sheet."""
        if name not in self._cohorts:
            self._cohorts[name] = COHORT_WRITERS[name](self.create_directory(name))
        return self._cohorts[name]

    def get_study(self, name):
        """Return the study directory of `FIT_CASES[name]`. Callers must not modify it."""
        if name not in self._studies:
            case = FIT_CASES[name]
            source, sheet = self.get_cohort(case.cohort)
            outlines = source.with_name("outlines") if case.use_outlines else None
            evoslide.fit(source, sheet, self.root / name, outlines=outlines, **case.options)
            self._studies[name] = self.root / name
        return self._studies[name]


# File readers


def read_table(path, columns=None):
    """Return a CSV file's columns in order. A text column is one string, and a constant column one value."""
    table = pd.read_csv(path, usecols=columns)
    result = {}
    for name, column in table.items():
        if column.nunique(dropna=False) == 1:
            result[name] = column.tolist()[0]
        elif pd.api.types.is_numeric_dtype(column):
            result[name] = column.tolist()
        else:
            result[name] = "|".join(column.fillna(""))
    return {"header": ",".join(table.columns), "columns": list(result.values())}


def read_manifest(directory):
    """Return study.json without the release."""
    return json.loads((directory / "study.json").read_bytes()) | {"version": None}


def read_metrics(path):
    metrics = json.loads(path.read_bytes())
    return {key: type(value).__name__ if key in PROSE_KEYS else value for key, value in metrics.items()}


def read_study_metrics(study_directory):
    """Return metrics.json, with its copies of comparison.csv's rows checked and replaced by their count."""
    metrics = read_metrics(study_directory / "metrics.json")
    comparison = pd.read_csv(study_directory / "comparison.csv")

    def check_scores(scores, rows):
        expected = rows.drop(columns=["scheme", "organ"]).set_index("method").rename_axis(None)
        actual = pd.DataFrame.from_dict(scores, orient="index").astype(float)
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_like=True, atol=1e-5)
        return len(scores)

    for scheme_name, scheme in metrics["schemes"].items():
        rows = comparison[comparison["scheme"] == scheme_name]
        scheme["overall"] = check_scores(scheme["overall"], rows[rows["organ"] == rows["organ"].iloc[0]])
        for organ_name, organ in scheme["organs"].items():
            organ["methods"] = check_scores(organ["methods"], rows[rows["organ"] == organ_name])
    return metrics


def read_container(path):
    """Return the JSON header of a model or tumour classifier, and each tensor's dtype and shape by name prefix."""
    tensors = {}
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["evoslide"][8:])  # after 8 hexadecimal digits of CRC-32
        names = sorted(file.keys())
        for name in names:
            prefix, _, leaf = name.rpartition("/")
            tensor = file.get_slice(name)
            tensors.setdefault(prefix, []).append(f"{leaf}:{tensor.get_dtype()}{tensor.get_shape()}".replace(" ", ""))
    header["checksums"] = sorted(header["checksums"]) == names  # their values depend on floating-point rounding
    return {"header": header, "tensors": {prefix: " ".join(entries) for prefix, entries in tensors.items()}}


def run_query_command(*arguments):
    command = [sys.executable, "-m", "evoslide", "query", *map(str, arguments), "--json", "--top", "3"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


# Collectors: each takes a Workspace and returns what is recorded.


def collect_fit(name, workspace):
    study_directory = workspace.get_study(name)
    case = FIT_CASES[name]
    tables = sorted(study_directory.glob("predictions*.csv"))
    result = {path.name: read_table(path) for path in (*tables, study_directory / "comparison.csv")}
    result["metrics.json"] = read_study_metrics(study_directory)
    result["study.json"] = read_manifest(study_directory)
    result["model.evoslide"] = read_container(study_directory / "model.evoslide")
    notes = result["model.evoslide"]["header"]["facts"]["notes"]
    assert result["metrics.json"].pop("settings") == notes["settings"]
    assert notes.pop("study") == result["study.json"]["settings"] + result["study.json"]["inputs"]
    if case.cohort == "bags":
        result["study.json"]["inputs"] = None  # a digest of tile means, whose last bits may depend on the CPU

    model, vectors = evoslide.Model.load(study_directory / "model.evoslide"), build_probe_vectors()
    for organ in ("kidney", "lung") if case.cohort == "organs" else ("all",):
        result[organ] = {"classes": model.classes(organ), "codes": model.transform(vectors, organ)}
        if "epochs" in case.options:  # a neural head needs tiles
            bag = workspace.get_cohort(case.cohort)[0] / "s15.h5"
            [answer] = evoslide.query(study_directory, bag).answers
            result[organ]["probabilities"] = answer.probabilities
        else:
            result[organ]["probabilities"] = model.predict_proba(vectors, organ)
    return result


def collect_cohort_statuses(workspace):
    path = workspace.get_study("fit_auto_organs") / "cohort.csv"
    return {"header": list(pd.read_csv(path)), "statuses": read_table(path, ["slide_id", "status"])}


def collect_query(workspace):
    study_directory = workspace.get_study("fit_project_outlines")
    bags, sheet = workspace.get_cohort("bags")
    flags = {
        "default": [],
        "region": ["--region", 0, 0, 2 * TILE_PX, TILE_PX],
        "same_patient": ["--same-patient"],
        "other_hospitals": ["--other-hospitals", "--sheet", sheet],
    }
    return {name: run_query_command(study_directory, bags / "s15.h5", *flags[name]) for name in flags}


def collect_evaluate(workspace):
    output_directory = workspace.root / "evaluate"
    study_directory = workspace.get_study("fit_select_svm_validation")
    evoslide.evaluate(study_directory, *workspace.get_cohort("external"), output_directory)
    return {
        "predictions.csv": read_table(output_directory / "predictions.csv"),
        "metrics.json": read_metrics(output_directory / "metrics.json"),
        "study.json": read_manifest(output_directory),
    }


def collect_archive_edits(workspace):
    directory = workspace.create_directory("archive_edits")
    model_path = shutil.copy(workspace.get_study("fit_select_svm_validation") / "model.evoslide", directory)
    evoslide.add(model_path, *workspace.get_cohort("external"))
    evoslide.remove(model_path, ["s01", "s20", "x02"])
    evoslide.export(model_path, directory / "codes.csv")
    evoslide.export(workspace.get_study("fit_select_logistic"), directory / "shareable.evoslide", shareable=True)
    return {
        "codes.csv": read_table(directory / "codes.csv"),
        "edited": read_container(model_path),
        "shareable": read_container(directory / "shareable.evoslide"),
    }


def collect_tumour_classifier(workspace):
    bags, _ = workspace.get_cohort("bags")
    evoslide.tumour(bags, workspace.root / "tumour.evoslide", outlines=bags.with_name("outlines"))
    return read_container(workspace.root / "tumour.evoslide")


def collect_embed(workspace):
    directory = workspace.create_directory("embed")
    evoslide.embed(
        write_slide(directory / "slide.tif"),
        directory / "features",
        encoder="test_resnet",
        weights=write_weights(directory / "weights.safetensors", "test_resnet"),
        slide_mpp=1.0,
        mpp=1.0,
        tile_px=64,
        max_tiles=20,
        views=2,
        device="cpu",
        precision="fp32",
    )
    entries = {}

    def describe_entry(name, entry):
        entries[name] = {"attributes": dict(entry.attrs)}
        if isinstance(entry, h5py.Dataset):
            shape = None if name.startswith("pictures/") and entry.dtype == np.uint8 else entry.shape  # JPEG lengths
            entries[name] |= {"dtype": str(entry.dtype), "shape": shape, "checksum": entry.fletcher32}

    with h5py.File(directory / "features" / "slide.h5") as file:
        file.visititems(describe_entry)
        picture_attributes = entries["pictures"]["attributes"]
        picture_attributes["rows"] = len(picture_attributes["rows"])  # medoids tie, and rounding breaks the tie
        attributes = dict(file.attrs) | {"evoslide": json.loads(file.attrs["evoslide"])}
        attributes["evoslide"]["slide"]["source"] = None  # a digest of the slide's path
        attributes["evoslide"]["slide"]["doubts"] = len(attributes["evoslide"]["slide"]["doubts"])
        coordinates = file["coords"][:]
        order = np.lexsort(coordinates.T)  # the format promises no row order
        view_coordinates = coordinates[file["view_rows"][:]]
        view_order = np.lexsort(view_coordinates.T)
        return {
            "attributes": attributes,
            "entries": entries,
            "coords": coordinates[order],
            "blurred_count": file["blurred"][:].sum(),
            "features": file["features"][:][order, :4],
            "view_coords": view_coordinates[view_order],
            "views": file["views"][:][view_order, :, :2],
        }


def fit_estimator(estimator):
    sheet, vectors = build_cohort(10, {"a": 24, "b": 16, "c": 10})
    groups, hospitals = sheet["patient_id"].to_numpy(str), sheet["hospital"].to_numpy(str)
    return estimator.fit(vectors, sheet["label"].to_numpy(str), groups=groups, hospitals=hospitals)


def collect_selector(preset, workspace):
    selector = fit_estimator(evoslide.EvolutionarySelector(preset, 4, random_state=1, **SELECTION_BUDGET))
    names = "frequency_scores_", "ranking_", "n_evaluations_", "cap_"
    return {name: getattr(selector, name) for name in names} | {
        "support": selector.get_support(indices=True),
        "codes": selector.transform(build_probe_vectors()),
    }


def collect_projection(preset, workspace, **parameters):
    parameters = {"n_components": 3, "random_state": 1} | PROJECTION_BUDGET | parameters
    projection = fit_estimator(evoslide.EvolutionaryProjection(preset=preset, **parameters))
    names = "components_", "mean_", "history_", "evolved_"
    return {name: getattr(projection, name) for name in names} | {"codes": projection.transform(build_probe_vectors())}


def collect_comparison(name, cohort, workspace, **options):
    """Return the numeric columns of each experiment's table by position, without timings or TREE_HEADS rows."""
    output_directory = workspace.root / name
    evoslide.compare(*workspace.get_cohort(cohort), output_directory, **options)
    result = {}
    for path in sorted(output_directory.glob("*_*.csv")):
        table = pd.read_csv(path)
        table = (
            table[~table.isin(TREE_HEADS).any(axis=1)]
            .select_dtypes("number")
            .drop(columns="training_s", errors="ignore")
        )
        result[path.name] = [column.tolist() for _, column in table.items()]
    return result | {"settings": json.loads((output_directory / "study.json").read_bytes())["settings"]}


CASES = {name: partial(collect_fit, name) for name in FIT_CASES} | {
    "cohort_statuses": collect_cohort_statuses,
    "query": collect_query,
    "evaluate": collect_evaluate,
    "archive_edits": collect_archive_edits,
    "tumour_classifier": collect_tumour_classifier,
    "embed": collect_embed,
    "selector_default": partial(collect_selector, "default"),
    "selector_paper": partial(collect_selector, "paper"),
    "projection_default": partial(collect_projection, "default"),
    # The other default-preset cases keep the closed-form start. These parameters give evolved_ = True.
    "projection_evolved": partial(
        collect_projection, "default", n_components=1, fitness="davies-bouldin", random_state=3
    ),
    "projection_paper": partial(collect_projection, "paper"),
    "compare_selection": partial(
        collect_comparison,
        "compare_selection",
        "bags",
        only=["selection"],
        repeats=2,
        folds="split_*",
        **SELECTION_BUDGET,
    ),
    "compare_oken": partial(
        collect_comparison, "compare_oken", "vectors", only=["heads", "vim4path"], folds="fold", **PROJECTION_BUDGET
    ),
}


# Recording


def convert_to_json(value, decimals=None):
    """Return `value` in JSON's types, with NaN as None and floats rounded to `decimals` if it is given."""
    match value:
        case np.ndarray() | np.generic():
            return convert_to_json(value.tolist(), decimals)
        case dict():
            return {key: convert_to_json(item, decimals) for key, item in value.items()}
        case list() | tuple():
            return [convert_to_json(item, decimals) for item in value]
        case float() if math.isnan(value):
            return None
        case float() if decimals is not None:
            return round(value, decimals)
    return value


def record_cases(names):
    """Write one line for each top-level key, so that a diff shows which output changed."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["EVOSLIDE_CACHE"] = str(Path(directory, "cache"))
        workspace = Workspace(Path(directory))
        for name in names:
            result = convert_to_json(CASES[name](workspace), RECORDED_DECIMALS)
            lines = [f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in result.items()]
            (GOLDEN_DIRECTORY / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print(f"Recorded {name}", flush=True)


if __name__ == "__main__":
    record_cases(sys.argv[1:] or CASES)
