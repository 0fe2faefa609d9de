"""Search speed against faiss, and the commands that use a large archive."""

import sys
from dataclasses import replace
from functools import partial

import faiss
import numpy as np

from benchmarks.inputs import create_vectors, write_bags, write_vectors
from benchmarks.measurement import EVOSLIDE_COMMAND, benchmark_command, measure_process, measure_seconds, print_result
from evoslide import Model, add, fit
from evoslide.retrieval.case_store import CaseStore
from evoslide.retrieval.exact_index import ExactIndex

SMALL_ARCHIVE_SIZE = 1000
LARGE_ARCHIVE_SIZE = 1_000_000
CODE_SIZE = 16
FEATURE_COUNT = 1024
NEIGHBOUR_COUNT = 5
# All full vectors would take 4 GB, so faiss searches a quarter of them and its time is multiplied by four.
FULL_INDEX_DIVISOR = 4
REGION_SLIDE_COUNT = 10_000
TILES_PER_SLIDE = 1000


def _time_process(*command):
    """Return the shortest time of three runs of `command`, in seconds."""
    return min(measure_process(*command)[0] for _ in range(3))


def bench_search(data_directory, work_directory):
    """Time exact search of codes, against faiss on the same codes and on full vectors."""
    rng = np.random.default_rng(0)
    codes = rng.standard_normal((LARGE_ARCHIVE_SIZE, CODE_SIZE), np.float32)
    faiss_full_index, block_count = faiss.IndexFlatL2(FEATURE_COUNT), 4
    block_size = LARGE_ARCHIVE_SIZE // FULL_INDEX_DIVISOR // block_count
    for _ in range(block_count):
        faiss_full_index.add(rng.standard_normal((block_size, FEATURE_COUNT), np.float32))
    faiss_code_index = faiss.IndexFlatL2(CODE_SIZE)
    faiss_code_index.add(codes)
    exact_index = ExactIndex(codes, np.arange(LARGE_ARCHIVE_SIZE))

    def time_search(index, queries, repeats):
        return measure_seconds(partial(index.search, queries, NEIGHBOUR_COUNT), repeats)

    for query_count, repeats in ((1, 20), (1000, 2)):
        query_vectors = rng.standard_normal((query_count, FEATURE_COUNT), np.float32)
        query_codes = np.ascontiguousarray(query_vectors[:, :CODE_SIZE])
        search_seconds = time_search(exact_index, query_codes, repeats)
        faiss_full_seconds = FULL_INDEX_DIVISOR * time_search(faiss_full_index, query_vectors, repeats)
        faiss_code_seconds = time_search(faiss_code_index, query_codes, repeats)
        print_result(f"{query_count:,} queries", 1e3 * search_seconds, unit="ms")
        print_result(
            f"  speed-up over faiss on {FEATURE_COUNT:,}-d vectors", faiss_full_seconds / search_seconds, at_least=30
        )
        print_result("  speed-up over faiss on the same codes", faiss_code_seconds / search_seconds, at_least=1)


def bench_commands(data_directory, work_directory):
    """Time `query`, `add`, `remove` and `export` as processes, on a small and a large archive."""
    rows, labels = create_vectors(LARGE_ARCHIVE_SIZE + 1, 64, 4)
    study_directory, query_path = work_directory / "study", work_directory / "query.npy"
    training_inputs = write_vectors(work_directory, rows[:SMALL_ARCHIVE_SIZE], labels[:SMALL_ARCHIVE_SIZE])
    fit(*training_inputs, study_directory, method="project")
    np.save(query_path, rows[-1])
    import_seconds = _time_process(sys.executable, "-c", "import sklearn.linear_model")

    def time_commands(archive_size):
        query_seconds = _time_process(*EVOSLIDE_COMMAND, "query", study_directory, query_path)
        print_result(
            f"query {archive_size:,} cases, against importing sklearn", query_seconds, at_most=import_seconds, unit="s"
        )
        benchmark_command(f"add one to {archive_size:,}", "add", study_directory, query_path)
        benchmark_command(f"remove one from {archive_size:,}", "remove", study_directory, query_path.stem)
        export_path = work_directory / "codes.parquet"
        benchmark_command(f"export {archive_size:,} to Parquet", "export", study_directory, "-o", export_path)

    time_commands(SMALL_ARCHIVE_SIZE)
    added = slice(SMALL_ARCHIVE_SIZE, LARGE_ARCHIVE_SIZE)
    added_inputs = write_vectors(work_directory, rows[added], labels[added], "added")
    benchmark_command(f"add {len(rows[added]):,} slides", "add", study_directory, *added_inputs)
    time_commands(LARGE_ARCHIVE_SIZE)


def bench_regions(data_directory, work_directory):
    """Time a region query on a model whose archive is filled with random tile codes."""
    bag_count, tile_count = 40, REGION_SLIDE_COUNT * TILES_PER_SLIDE
    study_directory, model_path = work_directory / "study", work_directory / "large.evoslide"
    bag_directory, sheet_path = write_bags(work_directory, bag_count, 50, 64)
    fit(bag_directory, sheet_path, study_directory, method="project")
    add(study_directory, *write_vectors(work_directory, *create_vectors(REGION_SLIDE_COUNT, 64, 2), "added"))

    model, rng = Model.load(study_directory), np.random.default_rng(0)
    space = model.archive.spaces["all"]
    arrays = space.cases.to_arrays() | {
        "tile_count": np.repeat([0, TILES_PER_SLIDE], [bag_count, REGION_SLIDE_COUNT]).astype(np.int32),
        "tile_code": rng.standard_normal((tile_count, CODE_SIZE), np.float32).astype(np.float16),
        "tile_place": np.zeros((tile_count, 3), np.int32),
    }
    model.archive.spaces["all"] = replace(space, cases=CaseStore.from_arrays(arrays))
    model.save(model_path)

    arguments = "query", model_path, bag_directory / "s0.h5", "--region", 0, 0, 512, 512
    benchmark_command(f"region search among {tile_count:,} tiles", *arguments, max_megabytes=1024)
