"""Cohorts of bags for the pooling benchmarks, built from TCGA regions, lung tiles or random numbers."""

from functools import cache

import h5py
import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.slide_writer import GLASS_COLOUR
from evoslide.slides.synthetic import write_slide

MIN_HOST_REGIONS = 40
SLIDE_SIDE, CELL_SIDE, FOCUS_RADIUS = 2112, 192, 150  # microns


@cache
def load_regions(data_directory):
    """Return each TCGA slide's regions (regions, features), by slide id."""
    with np.load(data_directory / "tcga/packed_bags.npz") as packed:
        features = (packed["quantized"] * packed["scale"] + packed["offset"]).astype(np.float32)
        return dict(zip(packed["slide_id"], np.split(features, np.cumsum(packed["tile_counts"])[:-1]), strict=True))


def write_bags(directory, bags):
    """Write each (slide id, features) of `bags` to `directory`, and return it."""
    directory.mkdir(parents=True)
    for slide_id, features in bags:
        with h5py.File(directory / f"{slide_id}.h5", "w") as file:
            file["features"] = features.astype(np.float32)
    return directory


def write_cohort(directory, slides):
    """Write `slides`, each a pair of tiles and their lesion mask. Return the bags, the sheet and the masks by id."""
    masks = {}

    def name_slides():
        for index, (features, is_lesion) in enumerate(slides):
            masks[f"s{index:04d}"] = is_lesion
            yield f"s{index:04d}", features

    bag_directory = write_bags(directory / "bags", name_slides())
    labels = ["positive" if mask.any() else "negative" for mask in masks.values()]
    pd.DataFrame({"slide_id": list(masks), "patient_id": list(masks), "label": labels}).to_csv(
        directory / "sheet.csv", index=False
    )
    return bag_directory, directory / "sheet.csv", masks


def list_bags(data_directory, diagnoses, rng):
    """Return the regions of one slide of each patient with one of the comma-separated `diagnoses`, shuffled."""
    cohort = pd.read_csv(data_directory / "tcga/cohort.csv").drop_duplicates("patient_id")
    slide_ids = rng.permutation(cohort["slide_id"][cohort["diagnosis"].isin(diagnoses.split(","))].to_numpy())
    return [load_regions(data_directory)[slide_id] for slide_id in slide_ids]


def interpolate_regions(regions, tile_count, rng):
    """Return `tile_count` distinct tiles, each a blend of two of `regions` with noise of a fifth of their spread."""
    first, second = regions[rng.integers(len(regions), size=(2, tile_count))]
    fractions = rng.uniform(0, 0.3, (tile_count, 1))
    return first + fractions * (second - first) + 0.2 * regions.std(axis=0) * rng.standard_normal(first.shape)


def generate_focal_slides(
    data_directory,
    hosts,
    lesions,
    slide_count=400,
    positive_stride=2,
    distractors=None,
    tile_counts=None,
    lesion_fraction=0.0,
    seed=0,
):
    """Yield slides of `hosts`, of which every `positive_stride`-th has regions of another patient with `lesions`.

    Each slide also gets up to five regions of `distractors`. With `tile_counts`, the range of a log-uniform size,
    slides are enlarged by interpolation. A lesion is `lesion_fraction` of the tiles, and at least one.
    """
    rng = np.random.default_rng(seed)
    host_bags = [bag for bag in list_bags(data_directory, hosts, rng) if len(bag) >= MIN_HOST_REGIONS]
    donor_bags = list_bags(data_directory, lesions, rng)
    distractor_regions = np.concatenate(list_bags(data_directory, distractors, rng)) if distractors else None
    for index, host in enumerate(host_bags[: min(slide_count, positive_stride * len(donor_bags))]):
        features = host.copy()
        if tile_counts:
            features = interpolate_regions(host, round(np.exp(rng.uniform(*np.log(tile_counts)))), rng)
        if distractors:
            features = np.concatenate([features, rng.choice(distractor_regions, rng.integers(6))])
        is_lesion = np.zeros(len(features), bool)
        if index % positive_stride == 1:
            is_lesion[rng.permutation(len(features))[: max(1, round(lesion_fraction * len(features)))]] = True
            donor = donor_bags.pop()
            count = is_lesion.sum()
            features[is_lesion] = interpolate_regions(donor, count, rng) if tile_counts else rng.choice(donor, count)
        yield features, is_lesion


def write_pasted_slides(data_directory, directory, slide_count):
    """Write slides of normal lung, of which every second has a round focus of adenocarcinoma 300 um across.

    Each positive slide has its own cancer image. Normal images are shared, whatever the label. Return the slide
    directory, the sheet's path, and each focus's centre in microns by slide id.
    """
    normal_paths = sorted((data_directory / "lung_tiles/lung_n").glob("*.jpg"))
    cancer_paths = sorted({path.name[:3]: path for path in (data_directory / "lung_tiles/lung_aca").iterdir()}.values())
    (directory / "slides").mkdir(parents=True)
    centres, rows = {}, []
    for index in range(slide_count):
        rng, slide_id = np.random.default_rng(index), f"s{index:04d}"
        sources = np.stack([Image.open(path).resize((CELL_SIDE,) * 2) for path in rng.choice(normal_paths, 12)])
        pixels = np.hstack(np.hstack(rng.choice(sources, (SLIDE_SIDE // CELL_SIDE,) * 2)))
        y, x = np.ogrid[:SLIDE_SIDE, :SLIDE_SIDE]
        if index % 2:
            centres[slide_id] = centre = SLIDE_SIDE * rng.uniform(0.28, 0.72, 2)
            cancer = np.asarray(Image.open(cancer_paths[index // 2]).resize((CELL_SIDE,) * 2))
            is_focus = np.hypot(x - centre[0], y - centre[1]) < FOCUS_RADIUS
            pixels[is_focus] = np.tile(cancer, (SLIDE_SIDE // CELL_SIDE,) * 2 + (1,))[is_focus]
        pixels[np.hypot(x - SLIDE_SIDE / 2, y - SLIDE_SIDE / 2) > 0.45 * SLIDE_SIDE] = GLASS_COLOUR
        write_slide(directory / "slides" / f"{slide_id}.tif", pixels, 1.0)
        rows.append((slide_id, slide_id, "positive" if index % 2 else "negative"))
    pd.DataFrame(rows, columns=["slide_id", "patient_id", "label"]).to_csv(directory / "sheet.csv", index=False)
    return directory / "slides", directory / "sheet.csv", centres


def generate_random_slides(slide_count, tile_count, feature_count, lesion_fraction=0.01, shift=5.0, seed=0):
    """Yield slides of unit noise around a slide effect and eight tissue types. Every second one has shifted tiles."""
    rng = np.random.default_rng(seed)
    tissue_means = 0.5 * rng.standard_normal((8, feature_count), np.float32)
    direction = rng.standard_normal(feature_count, np.float32)
    for index in range(slide_count):
        features = rng.standard_normal((tile_count, feature_count), np.float32)
        features += tissue_means[rng.choice(8, tile_count, p=rng.dirichlet(np.ones(8)))]
        features += 0.3 * rng.standard_normal(feature_count, np.float32)
        is_lesion = np.zeros(tile_count, bool)
        is_lesion[rng.permutation(tile_count)[: index % 2 * max(1, round(lesion_fraction * tile_count))]] = True
        features[is_lesion] += shift / np.linalg.norm(direction) * direction
        yield features, is_lesion
