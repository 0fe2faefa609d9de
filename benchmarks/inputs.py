"""Synthetic vectors, sheets and bags."""

import h5py
import numpy as np
import pandas as pd

FACTOR_COUNT = 32


def create_vectors(slide_count, feature_count, class_count, seed=0):
    """Return correlated features (slides, features) with a weak class signal, and each slide's class."""
    rng = np.random.default_rng(seed)
    labels = np.arange(slide_count) % class_count
    factors = rng.standard_normal((slide_count, FACTOR_COUNT), np.float32)
    factors += 0.5 * rng.standard_normal((class_count, FACTOR_COUNT), np.float32)[labels]
    rows = rng.standard_normal((slide_count, feature_count), np.float32)
    rows += factors @ (rng.standard_normal((FACTOR_COUNT, feature_count), np.float32) / 6)
    return rows, labels


def write_sheet(path, labels, prefix="s"):
    """Write a sheet with one slide for each patient, and return the slide ids."""
    slide_ids = np.char.add(prefix, np.arange(len(labels)).astype(str))
    pd.DataFrame({"slide_id": slide_ids, "patient_id": slide_ids, "label": labels}).to_csv(path, index=False)
    return slide_ids


def write_vectors(directory, rows, labels, prefix="s"):
    """Write `rows` as a table of vectors, with a sheet. Return both paths."""
    vectors_path, sheet_path = directory / f"{prefix}.npz", directory / f"{prefix}.csv"
    np.savez(vectors_path, slide_id=write_sheet(sheet_path, labels, prefix), features=rows)
    return vectors_path, sheet_path


def write_bags(directory, slide_count, tile_count, feature_count, class_count=2):
    """Write a bag with coordinates for each slide, and a sheet. Return the bag directory and the sheet's path."""
    rows, labels = create_vectors(slide_count, feature_count, class_count)
    bag_directory, sheet_path = directory / "bags", directory / "bags.csv"
    bag_directory.mkdir(parents=True)
    noise = np.random.default_rng(0).standard_normal((tile_count + slide_count, feature_count), np.float32)
    for index, slide_id in enumerate(write_sheet(sheet_path, labels)):
        with h5py.File(bag_directory / f"{slide_id}.h5", "w") as file:
            file["features"] = rows[index] + noise[index : index + tile_count]
            file["coords"] = 256 * np.column_stack(np.divmod(np.arange(tile_count), 300))
    return bag_directory, sheet_path
