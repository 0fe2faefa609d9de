"""Time and memory on small inputs, on typical ones, and on ones ten times that size."""

import json
import os
from functools import partial
from unittest.mock import patch

import h5py
import numpy as np
import pandas as pd

from benchmarks.inputs import create_vectors, write_bags, write_vectors
from benchmarks.measurement import EVOSLIDE_COMMAND, benchmark_command, measure_process, measure_seconds, print_result
from evoslide import EvolutionaryProjection, EvolutionarySelector, Model, fit, query
from evoslide.heads.head import HEADS, Head
from evoslide.heads.inputs import HeadConfig, HeadTrainingData, TileCodes
from evoslide.io.bag_file import BagFile
from evoslide.io.bag_summaries import summarize_bags
from evoslide.tasks.classification import Classification

COHORT_SHAPES = (100, 192, 2), (1000, 1024, 5), (10_000, 2560, 30)  # slides, features and classes
COMPARE_BUDGET = "--only", "selection", "--repeats", 2, "--runs", 2, "--evaluations", 500, "--fine-evaluations", 500
BAG_COUNT = 10_000
LARGE_BAG_TILE_COUNTS = 10_000, 100_000
DIALECT_TILE_COUNTS = 1000, 100_000
HDF5_DIALECTS = {  # the dataset's name, and its options for h5py
    "clam": ("features", {}),
    "trident": ("features", {"chunks": (1, 1024)}),
    "stamp": ("feats", {"dtype": np.float16}),
}
HEAD_SLIDE_COUNTS = 100, 1000, 10_000  # a warm-up that loads the library, a typical size and a large size


def _describe_shape(shape):
    return "{:,} slides, {:,} features, {} classes".format(*shape)


def bench_fit(data_directory, work_directory):
    """Time each command on slide vectors as a process, starting with an empty Numba cache."""
    benchmark_command("--help", "--help")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(work_directory / "numba")}
    first_runs = ("first fit, compiling the kernels", "first fit that draws UMAP")
    for label, shape in zip(first_runs, COHORT_SHAPES, strict=False):
        inputs = write_vectors(work_directory, *create_vectors(*shape))
        output_directory = work_directory / f"cold-{shape[0]}"
        elapsed_seconds, _, _ = measure_process(
            *EVOSLIDE_COMMAND, "fit", *inputs, "-o", output_directory, env=environment
        )
        print_result(label, elapsed_seconds, unit="s")
    for shape in COHORT_SHAPES:
        print(f"  {_describe_shape(shape)}")
        _time_commands(shape, work_directory / str(shape[0]))


def _time_commands(shape, directory):
    directory.mkdir()
    inputs, study_directory = write_vectors(directory, *create_vectors(*shape)), directory / "study"
    vectors_path, _ = inputs
    benchmark_command("  check", "check", *inputs)
    benchmark_command("  fit", "fit", *inputs, "-o", study_directory)
    benchmark_command("  query all slides", "query", study_directory, vectors_path, "--json")
    benchmark_command(
        "  evaluate", "evaluate", study_directory, *inputs, "-o", directory / "external", "--allow-overlap"
    )
    added_inputs = write_vectors(directory, *create_vectors(*shape, seed=1), "added")
    benchmark_command("  add as many slides again", "add", study_directory, *added_inputs)
    benchmark_command("  export", "export", study_directory, "-o", directory / "codes.csv")
    benchmark_command("  remove one slide", "remove", study_directory, "added0")
    benchmark_command(
        "  compare, 3,000 candidates", "compare", *inputs, "-o", directory / "experiments", *COMPARE_BUDGET
    )


def bench_python(data_directory, work_directory):
    """Time the Python interface, after a warm-up that loads the libraries and the kernels."""
    _time_functions(COHORT_SHAPES[0], work_directory / "warm-up")
    for shape in COHORT_SHAPES:
        print(f"  {_describe_shape(shape)}")
        for name, elapsed_seconds in _time_functions(shape, work_directory / str(shape[0])).items():
            print_result(f"  {name}", elapsed_seconds, unit="s")


def _time_functions(shape, directory):
    """Return the seconds that each public function takes on a cohort of `shape`."""
    directory.mkdir()
    rows, labels = create_vectors(*shape)
    vectors_path, sheet_path = write_vectors(directory, rows, labels)
    study_directory, durations = directory / "study", {}
    for estimator_type in (EvolutionarySelector, EvolutionaryProjection):
        estimator = estimator_type(random_state=0)
        durations[estimator_type.__name__] = measure_seconds(partial(estimator.fit_transform, rows, labels))
    durations["fit"] = measure_seconds(partial(fit, vectors_path, sheet_path, study_directory))
    durations["query all slides"] = measure_seconds(partial(query, study_directory, vectors_path))
    durations["Model.load"] = measure_seconds(partial(Model.load, study_directory))
    durations["predict_proba of all slides"] = measure_seconds(partial(Model.load(study_directory).predict_proba, rows))
    return durations


def bench_others(data_directory, work_directory):
    """Time the commands that take no cohort."""
    benchmark_command("encoders", "encoders")
    benchmark_command("demo", "demo", "-o", work_directory / "demo")
    classifier_path = work_directory / "tumour.evoslide"
    benchmark_command("tumour, from the lung tiles", "tumour", data_directory / "lung_tiles", "-o", classifier_path)


def bench_bags(data_directory, work_directory):
    """Time reading many small bags, and the commands on a few large bags."""
    bag_directory, _ = write_bags(work_directory, BAG_COUNT, 50, 384)
    bag_paths = sorted(bag_directory.iterdir())

    def compute_means_with_h5py():
        for path in bag_paths:
            with h5py.File(path) as file:
                file["features"][:].mean(axis=0)

    h5py_seconds = measure_seconds(compute_means_with_h5py, 2)
    compute_means = partial(summarize_bags, [BagFile(path) for path in bag_paths])
    with patch.dict(os.environ, EVOSLIDE_CACHE=str(work_directory / "cache")):
        label = f"{BAG_COUNT:,} bags, time relative to an h5py loop ({h5py_seconds:.1f} s)"
        print_result(label, measure_seconds(compute_means) / h5py_seconds, at_most=1.5)
        print_result("  with cached means", measure_seconds(compute_means) / h5py_seconds)
    for tile_count in LARGE_BAG_TILE_COUNTS:
        _time_large_bags(tile_count, work_directory / str(tile_count))


def _time_large_bags(tile_count, directory):
    bag_directory, sheet_path = write_bags(directory, 12, tile_count, 384)
    study_directory, annotation_directory = directory / "study", directory / "annotations"
    benchmark_command(
        f"fit on 12 bags of {tile_count:,} tiles", "fit", bag_directory, sheet_path, "-o", study_directory
    )
    benchmark_command(
        "  query with a page", "query", study_directory, bag_directory / "s0.h5", "-o", directory / "pages"
    )
    annotation_directory.mkdir()
    top_half = {"type": "Polygon", "coordinates": [[[0, 0], [1e5, 0], [1e5, 38_400], [0, 38_400]]]}
    for bag_path in bag_directory.iterdir():
        (annotation_directory / f"{bag_path.stem}.geojson").write_text(json.dumps(top_half))
    classifier_path = directory / "tumour.evoslide"
    benchmark_command("  tumour", "tumour", bag_directory, "--outlines", annotation_directory, "-o", classifier_path)


def bench_dialects(data_directory, work_directory):
    """Time reading one bag in each format, and the largest table of vectors in each format."""
    for tile_count in DIALECT_TILE_COUNTS:
        _write_bag_in_each_format(np.ones((tile_count, 1024), np.float32), work_directory)
        for path in sorted(work_directory.iterdir()):
            elapsed_seconds = measure_seconds(partial(summarize_bags, [BagFile(path)]), 2)
            print_result(f"{path.name}, {tile_count:,} tiles", 1e3 * elapsed_seconds, unit="ms")

    slide_count, feature_count, _ = COHORT_SHAPES[-1]
    rows, labels = create_vectors(slide_count, feature_count, 2)
    npz_path, sheet_path = write_vectors(work_directory, rows, labels)
    parquet_path, csv_path = work_directory / "table.parquet", work_directory / "table.csv"
    table = pd.DataFrame(rows, pd.read_csv(sheet_path)["slide_id"]).add_prefix("f").round(4)
    table.to_parquet(parquet_path)
    table.to_csv(csv_path)
    for path in (npz_path, parquet_path, csv_path):
        benchmark_command(f"check {path.suffix}, {slide_count:,} by {feature_count:,}", "check", path, sheet_path)


def _write_bag_in_each_format(features, directory):
    import torch
    import zarr

    np.save(directory / "bag.npy", features)
    torch.save(torch.tensor(features), directory / "bag.pt")
    for dialect, (dataset_name, options) in HDF5_DIALECTS.items():
        with h5py.File(directory / f"{dialect}.h5", "w") as file:
            file.create_dataset(dataset_name, data=features, **options)
    store = zarr.open_group(directory / "bag.zarr", mode="w")
    store.create_group("tables/a_tiles", attributes={"region": "tiles"})["X"] = features


def bench_heads(data_directory, work_directory):
    """Show how each head's time to fit and predict grows when its input is ten times larger.

    A head on slide codes gets 1,000 and 10,000 slides of 30 classes. A head on tiles gets one epoch, of 8 batches of
    8 bags, with 10,000 and 100,000 tiles in each bag.
    """
    for name in HEADS:
        _, typical_seconds, large_seconds = (_time_head(name, slide_count) for slide_count in HEAD_SLIDE_COUNTS)
        label = f"{name}: large / typical ({large_seconds:.2f} s / {typical_seconds:.2f} s)"
        print_result(label, large_seconds / typical_seconds)


def _time_head(name, slide_count):
    config = HeadConfig(name, batch_size=8, max_epochs=1)
    if HEADS[name].reads_tiles:
        codes, labels = create_vectors(10 * slide_count, 16, 2)
        coords = np.column_stack(np.divmod(np.arange(len(codes)), 300))
        inputs = [TileCodes(codes, coords)] * 3
        data = HeadTrainingData(
            codes,
            targets=np.array([0, 1, 0]),
            task=Classification.from_values("label", labels),
            config=config,
            read_tiles=inputs.__getitem__,
            validation_mask=np.array([False, False, True]),
        )
    else:
        inputs, labels = create_vectors(slide_count, 16, 30)
        data = HeadTrainingData(inputs, labels, Classification.from_values("label", labels), config=config)
    return measure_seconds(lambda: Head.fit(data).compute_outputs(inputs))
