"""The encoder that the user chose. Its properties are cached on disk, so that most runs do not import torch."""

import json
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evoslide import progress
from evoslide.encoders.catalogue import EncoderSpec, find_spec
from evoslide.encoders.runtime import PRECISIONS, Runtime
from evoslide.utils.arrays import ArrayDict
from evoslide.utils.cache import get_cache_path, get_or_compute
from evoslide.utils.errors import EvoslideError, require_choice
from evoslide.utils.files import get_cache_directory
from evoslide.utils.seeds import compute_digest

if TYPE_CHECKING:
    from evoslide.encoders.network import Network

CACHE_VERSION = 4  # increment when a change to the networks invalidates converted or compiled ones


@dataclass(frozen=True)
class EncoderIdentity:
    feature_count: int
    weights_digest: str


class Encoder:
    """An encoder with its weights and tile size.

    Args:
        name: A name in the catalogue, a timm id, a Hugging Face id or a directory.
        weights: A local file or directory that replaces the download.
        tile_px: The side of tiles, if it is not the encoder's default.
        stored_pooling: The pooling that a model or existing bags record, if new features must match theirs.
    """

    def __init__(
        self, name: str, weights: Path | None = None, tile_px: int | None = None, stored_pooling: str | None = None
    ) -> None:
        if weights and not weights.exists():
            raise EvoslideError(f"The weights {weights} were not found. Check the path.")
        self.cache_directory = get_cache_directory("encoders")
        default_spec = find_spec(name) or _load_spec(name, self.cache_directory)
        self.spec = spec = default_spec.restore_pooling(stored_pooling)
        if spec != default_spec:
            progress.log_message(
                f"{spec.name} is pooled as release 0.1.0 pooled it for the existing features, not as its authors do. "
                "For better features, fit again from the slides into a new directory."
            )
        self.weights = weights
        self.tile_px = tile_px or spec.tile_px
        config_path = weights.parent / "config.json" if weights and spec.architecture is None else None
        local_files = [_stat_files(path) for path in (weights, config_path, Path(name)) if path and path.exists()]
        self.cache_key = compute_digest(CACHE_VERSION, spec.to_json(), self.tile_px, local_files)[:24]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "network"}

    @cached_property
    def network(self) -> Network:
        """The torch module, loaded on first use."""
        from evoslide.encoders.loading import load_network

        return load_network(self.spec, self.weights)

    def release_network(self) -> None:
        """Drop the reference to `network`, which is loaded again if it is needed."""
        self.__dict__.pop("network", None)

    @cached_property
    def identity(self) -> EncoderIdentity:
        if self.cache_directory is None:
            stored = self._compute_identity()
        else:
            stored = get_or_compute(self.cache_directory / f"{self.cache_key}.npz", self._compute_identity)
        return EncoderIdentity(feature_count=stored["width"].item(), weights_digest=stored["weights"].item())

    def _compute_identity(self) -> ArrayDict:
        import torch

        network = self.network
        try:
            features = network(torch.zeros(1, self.tile_px, self.tile_px, 3, dtype=torch.uint8))
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0]
            is_default_size = self.tile_px == self.spec.tile_px
            remedy = "Choose another --encoder." if is_default_size else f"Give --tile-px {self.spec.tile_px}."
            raise EvoslideError(f"{self.spec.name} fails on {self.tile_px} px tiles ({cause}). {remedy}") from error
        if features.dim() != 2:
            raise EvoslideError(
                f"{self.spec.name} returns {tuple(features.shape[1:])} values for a tile, not a vector, and states no "
                "pooling. Give it as --weights with a name from `evoslide encoders`, or set global_pool in its config."
            )
        return {"width": np.array(features.shape[1]), "weights": np.array(network.compute_weights_digest())}

    def load_runtime(self, device: str, precision: str, jobs: int) -> Runtime:
        """Load the encoder in this process: through OpenVINO on `jobs` cores if `device` is "cpu", else torch."""
        require_choice("--precision", precision, PRECISIONS)
        if device == "cpu":
            from evoslide.encoders.openvino_runtime import OpenVinoRuntime

            return OpenVinoRuntime(self, precision, jobs)
        from evoslide.encoders.torch_runtime import TorchRuntime

        return TorchRuntime(self, device, precision)


def _load_spec(name: str, cache_directory: Path | None) -> EncoderSpec:
    """Describe an encoder outside the catalogue. A timm id's spec is cached, since timm's version determines it."""

    def describe() -> ArrayDict:
        from evoslide.encoders.loading import describe_encoder

        return {"spec": np.array(json.dumps(describe_encoder(name).to_json()))}

    if cache_directory is None or "/" in name or Path(name).exists():
        stored = describe()
    else:
        stored = get_or_compute(get_cache_path(cache_directory, ["spec", name, metadata.version("timm")]), describe)
    return EncoderSpec.from_json(json.loads(stored["spec"].item()))


def _stat_files(path: Path) -> list[tuple[str, int, int]]:
    """Return the path, size and change time of the file `path`, or of each file in the directory `path`."""
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
