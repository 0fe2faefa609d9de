"""Whether needle cores get their slide's diagnosis, however they lie on the tile grid.

Slides are pasted from real lung tiles. EVOSLIDE_BENCH_COHORT may instead name a directory with `slides/` and a
`sheet.csv` of `slide_id` and `diagnosis`. Each core is a strip of one slide, with glass in place of the rest.
"""

import hashlib
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.linear_model import LogisticRegression

import evoslide
from benchmarks.measurement import print_result
from benchmarks.slide_writer import GLASS_COLOUR
from evoslide.encoders.encoder import Encoder
from evoslide.slides.formats import open_slide
from evoslide.slides.grid import read_tile, select_level
from evoslide.slides.synthetic import write_slide
from evoslide.slides.tiling import find_tiles

SLIDE_COUNT = 32
SLIDE_WIDTH, SLIDE_HEIGHT, CELL_SIDE = 1920, 1536, 192  # microns
CORE_KINDS = {"along": (220, 0, 0), "across": (220, 90, 90), "oblique": (220, 15, 75), "thin": (110, 0, 90)}
TARGET_KINDS = ("along", "across", "oblique")  # the values above are a width in microns and a range of angles
TILE_PX = 224
TRAINING_SET_COUNT = 100


def iterate_slides(data):
    """Yield each slide's diagnosis and its pixels at 1 um/px. No source image is in two slides."""
    if cohort := os.environ.get("EVOSLIDE_BENCH_COHORT"):
        for row in pd.read_csv(Path(cohort, "sheet.csv")).itertuples():
            reader = open_slide(next(Path(cohort, "slides").glob(f"{row.slide_id}.*")))
            level = select_level(reader, 1 / reader.mpp[0])
            yield row.diagnosis, reader.read_region(level, 0, 0, *reader.level_sizes[level])
        return
    for index in range(SLIDE_COUNT):
        diagnosis, rng = ("lung_aca", "lung_scc")[index % 2], np.random.default_rng(index)
        paths = sorted((data / "lung_tiles" / diagnosis).glob("*.jpg"))
        groups = sorted({path.name[:3] for path in paths})[index // 2 :: SLIDE_COUNT // 2]
        sources = np.stack([Image.open(path).resize((CELL_SIDE,) * 2) for path in paths if path.name[:3] in groups])
        cells = rng.choice(sources, (SLIDE_HEIGHT // CELL_SIDE, SLIDE_WIDTH // CELL_SIDE))
        noise = Image.fromarray(rng.standard_normal((9, 9), np.float32)).resize((SLIDE_WIDTH, SLIDE_HEIGHT))
        radii = np.hypot(np.linspace(-1, 1, SLIDE_WIDTH), np.linspace(-1, 1, SLIDE_HEIGHT)[:, None])
        yield diagnosis, replace_with_glass(np.hstack(np.hstack(cells)), radii + 0.1 * np.asarray(noise) > 0.8)


def replace_with_glass(pixels, is_glass):
    return np.where(is_glass[..., None], np.array(GLASS_COLOUR, np.uint8), pixels)


def cut_core(pixels, kind, rng):
    """Return `pixels` with only a strip of the `kind`, through a random point of tissue."""
    width, *angles = CORE_KINDS[kind]
    angle = np.radians(rng.uniform(*angles))
    rows, columns = np.ogrid[: len(pixels), : pixels.shape[1]]
    offsets = rows * np.cos(angle) - columns * np.sin(angle)
    centre = np.quantile(offsets[pixels[..., 1] < 200], rng.uniform(0.1, 0.9))
    return replace_with_glass(pixels, np.abs(offsets - centre) > width / 2)


def write_cohort(data, work, cores_per_kind):
    """Write `work/slides` and `work/cores`, and return a table of their files."""
    rows = []
    for index, (diagnosis, pixels) in enumerate(iterate_slides(data)):
        rng = np.random.default_rng([1, index])
        for number, kind in enumerate(["whole", *CORE_KINDS] + [*CORE_KINDS] * (cores_per_kind - 1)):
            path = work / ("slides" if kind == "whole" else "cores") / f"s{index:03d}_{number}.tif"
            path.parent.mkdir(exist_ok=True)
            write_slide(path, pixels if kind == "whole" else cut_core(pixels, kind, rng), 1.0)
            rows.append(
                {"slide_id": path.stem, "patient_id": index, "diagnosis": diagnosis, "kind": kind, "path": path}
            )
    return pd.DataFrame(rows)


def bench_diagnosis(data, work):
    """Fit with default settings on three patients in four, and query everyone's cores."""
    files = write_cohort(data, work, cores_per_kind=2)
    files["is_held_out"] = files.patient_id // 2 % 4 == 3
    training = files[(files.kind == "whole") & ~files.is_held_out]
    training[["slide_id", "patient_id", "diagnosis"]].to_csv(work / "sheet.csv", index=False)
    for tiling in ("fitted", "legacy"):
        study = evoslide.fit(work / "slides", work / "sheet.csv", work / tiling, tiling=tiling)
        predictions = {
            answer.slide_id: answer.predicted for answer in evoslide.query(study.model, work / "cores").answers
        }
        is_right = 100 * (files.slide_id.map(predictions) == files.diagnosis)
        is_target = files.kind.isin(TARGET_KINDS)
        name, target = f"{tiling}: {is_target.sum()} cores of 220 um", 95 if tiling == "fitted" else None
        print_result(name, is_right[is_target].mean(), at_least=target, unit="%")
        print_result("  of held-out patients", is_right[is_target & files.is_held_out].mean(), unit="%")
        for kind, (width, *_) in CORE_KINDS.items():
            print_result(f"  {kind}, {width} um", is_right[files.kind == kind].mean(), unit="%")


def encode_variants(path, runtime):
    """Return the features, tissue fractions and weights of a slide's tiles under each way of cutting them."""
    reader, features_by_digest = open_slide(path), {}
    grid_tiles, fitted = (find_tiles(reader, 1.0, 1.0, TILE_PX, "stain", name).tiles for name in ("grid", "fitted"))
    unfilled = replace(fitted, grid=replace(fitted.grid, fill_masks={}))

    def encode_tile(tile):
        digest = hashlib.sha256(tile.tobytes()).digest()
        if digest not in features_by_digest:
            features_by_digest[digest] = runtime(tile[None])[0]
        return features_by_digest[digest]

    return {
        name: (
            np.array([encode_tile(read_tile(reader, tiles.grid, *corner)) for corner in tiles.coordinates.tolist()]),
            tiles.tissue_fractions,
            tiles.tissue_fractions if tiles.weights is None else tiles.weights,
        )
        for name, tiles in (("grid", grid_tiles), ("fitted", unfilled), ("fitted, filled", fitted))
    }


def pool_tiles(features, fractions, weights, steps):
    is_kept = fractions >= (min(0.7, 0.75 * fractions.max()) if "minimum" in steps else 0)
    return np.average(features[is_kept], axis=0, weights=weights[is_kept] if "weights" in steps else None)


def bench_ablation(data, work):
    """Compare the remedies for glass, under logistic regression on random halves of the patients."""
    files = write_cohort(data, work, cores_per_kind=1)
    runtime = Encoder("densenet121").load_runtime("cpu", "auto", 1)
    bags = [encode_variants(path, runtime) for path in files.path]
    is_whole, labels = (files.kind == "whole").to_numpy(), files.diagnosis.to_numpy()
    # Each whole slide's covariance of its tiles' features with their tissue fraction: the direction of glass.
    slopes = np.array([(fractions - fractions.mean()) @ tiles for tiles, fractions, _ in (bag["grid"] for bag in bags)])
    grid_steps = [(), ("minimum",), ("weights",), ("direction",), ("minimum", "weights", "direction")]
    fitted_steps = [(), ("weights",), ("weights", "direction")]
    for tiling, step_lists in (("grid", grid_steps), ("fitted", fitted_steps), ("fitted, filled", fitted_steps)):
        for steps in step_lists:
            means, scores = np.array([pool_tiles(*bag[tiling], steps) for bag in bags]), defaultdict(list)
            for seed in range(TRAINING_SET_COUNT):
                patient_ids = files[is_whole].groupby("diagnosis").sample(frac=0.5, random_state=seed).patient_id
                is_test = ~files.patient_id.isin(patient_ids).to_numpy()
                train_mask = is_whole & ~is_test
                std = means[train_mask].std(axis=0) + 1e-6
                rows = (means - means[train_mask].mean(axis=0)) / std
                if "direction" in steps:
                    direction = slopes[train_mask].sum(axis=0) / std
                    rows -= np.outer(rows @ direction, direction) / (direction @ direction)
                is_right = LogisticRegression().fit(rows[train_mask], labels[train_mask]).predict(rows) == labels
                for name, kinds in (("220 um", TARGET_KINDS), ("110 um", ["thin"])):
                    scores[name].append(100 * is_right[is_test & files.kind.isin(kinds)].mean())
            for name, values in scores.items():
                label = f"{', '.join([tiling, *steps])}: {name} (worst tenth {np.quantile(values, 0.1):.1f})"
                print_result(label, np.mean(values), unit="%")
