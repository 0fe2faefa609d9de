"""Opening a feature file in any supported format as a `Bag`."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from evoslide.io import hdf5_dialects, lazyslide_dialect, slide2vec_dialect, slideflow_dialect
from evoslide.io.bag import Bag
from evoslide.io.coordinate_files import read_separate_layout
from evoslide.io.toolkit_directories import infer_spec_fields, read_sidecar
from evoslide.utils.errors import EvoslideError, wrap_read_errors


@dataclass(frozen=True)
class BagFile:
    """A reference to a feature file, which holds no open handle.

    Attributes:
        path: The file, or the directory of a Zarr store.
        encoder: The encoder whose features to read, if the file contains those of several.
    """

    path: Path
    encoder: str | None = None

    @contextmanager
    def open(self) -> Iterator[Bag]:
        """Yield the file as a `Bag`.

        A bag is read lazily, so an exception in the block becomes an `EvoslideError` that names the file. Running out
        of memory and cancellation are the caller's, and propagate.
        """
        remedy = "It is damaged or incomplete: copy it again, or delete it and extract it again."
        with wrap_read_errors(self.path, remedy, passthrough=(MemoryError, CancelledError)), ExitStack() as stack:
            bag = self._read_bag(stack)
            if not bag.spec_fields.get("weights"):  # evoslide's own bags state every setting
                stated_fields = {key: value for key, value in bag.spec_fields.items() if value}
                bag.spec_fields = infer_spec_fields(self.path.absolute().parent) | stated_fields
            yield bag

    def _read_bag(self, stack: ExitStack) -> Bag:
        """Read the file in the dialect of its suffix. `stack` closes it."""
        path, suffix = self.path, self.path.suffix.lower()
        if suffix == ".zarr":
            return lazyslide_dialect.read_zarr_bag(path, self.encoder)
        if suffix in (".npy", ".npz", ".pt", ".pth"):
            features = _load_array(path)
            if metadata := slide2vec_dialect.read_metadata(path):
                return slide2vec_dialect.read_bag(path, features, metadata)
            if config := read_sidecar(path.with_name(slideflow_dialect.CONFIG_FILENAME)):
                return slideflow_dialect.read_bag(path, features, config)
            return Bag(path, features, layout=partial(read_separate_layout, path))
        file = stack.enter_context(_open_hdf5(path))
        if suffix == ".h5ad":
            return lazyslide_dialect.read_anndata_bag(file, path)
        return hdf5_dialects.read_hdf5_bag(file, path, self.encoder)


def _open_hdf5(path: Path) -> h5py.File:
    """Open `path` without locking, which network file systems often lack, unless this process has it open with."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "file locking flag" not in str(error):
            raise
        return h5py.File(path, "r")


def _load_array(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        with np.load(path) as arrays:
            return arrays["features"]
    return np.load(path, mmap_mode="r") if suffix == ".npy" else _load_torch_features(path)


def _load_torch_features(path: Path) -> NDArray[Any]:
    """Load a tensor, a NumPy array or a dictionary that contains one, without executing pickled code."""
    import torch

    # TRIDENT pickles a NumPy array. These globals can reconstruct a floating-point array and nothing else.
    reconstruct = np.empty(0).__reduce__()[0]
    numpy1_reconstruct = (reconstruct, "numpy.core.multiarray._reconstruct")
    dtype_classes = [type(np.dtype(scalar_type)) for scalar_type in (np.float16, np.float32, np.float64)]
    allowed_globals: list[Any] = [reconstruct, numpy1_reconstruct, np.ndarray, np.dtype, *dtype_classes]
    try:
        with torch.serialization.safe_globals(allowed_globals):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise EvoslideError(
            f"{path} is damaged, or holds Python objects that are not safe to load. Save the features as one tensor."
        ) from error
    if isinstance(contents, dict):
        contents = contents.get("features", contents.get("feats"))
    if isinstance(contents, torch.Tensor):
        return contents.detach().float().numpy()
    if not isinstance(contents, np.ndarray):
        raise EvoslideError(f"{path} holds no tensor of features. Save one tensor of shape (tiles, features).")
    return contents
