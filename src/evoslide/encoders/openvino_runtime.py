"""Encoders on a CPU: converted for OpenVINO once, then run with one stream per core and one tile per request."""

import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

from evoslide import progress
from evoslide.encoders.runtime import NetworkSource, Runtime, compute_checksums
from evoslide.utils.arrays import Floats, Pixels
from evoslide.utils.cache import load_cache, save_cache
from evoslide.utils.files import lock_file

sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it would report usage on import
import openvino  # noqa: E402

ELEMENT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


class OpenVinoRuntime(Runtime):
    device = "cpu"
    batch_size = 8

    def __init__(self, source: NetworkSource, precision: str, jobs: int) -> None:
        core = openvino.Core()
        if precision == "auto":
            has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            precision = "bf16" if has_bf16 and source.spec.supports_bf16 else "fp32"
        config = {
            "INFERENCE_PRECISION_HINT": ELEMENT_TYPES[precision],
            "NUM_STREAMS": jobs,
            "INFERENCE_NUM_THREADS": jobs,
            "ENABLE_CPU_PINNING": False,  # reader processes share the cores
        }
        self.precision = precision
        self._compiled_model = core.compile_model(_load_model(core, source), "CPU", config)
        self._thread_state = threading.local()
        # OpenVINO's bindings deadlock on the GIL if two threads make the first call concurrently.
        self(np.zeros((1, source.tile_px, source.tile_px, 3), np.uint8))

    def __call__(self, tiles: Pixels) -> Floats:
        if not hasattr(self._thread_state, "request"):
            self._thread_state.request = self._compiled_model.create_infer_request()
        return np.concatenate([self._thread_state.request.infer(tile[None])[0] for tile in tiles])


def _load_model(core: Any, source: NetworkSource) -> Any:
    """Read the converted model from the cache. Convert it first if it is missing or corrupt."""
    if source.cache_directory is None:
        return _convert_network(source)
    version = openvino.__version__.partition("-")[0]
    graph_path: Path = source.cache_directory / f"{source.cache_key}-{version}.xml"
    model_paths, record_path = (graph_path, graph_path.with_suffix(".bin")), graph_path.with_suffix(".npz")
    with lock_file(graph_path):
        record = load_cache(record_path)
        if not record or record["sums"].tolist() != compute_checksums(model_paths):
            openvino.save_model(_convert_network(source), graph_path, compress_to_fp16=False)
            save_cache(record_path, {"sums": np.array(compute_checksums(model_paths))})
        return core.read_model(graph_path)


def _convert_network(source: NetworkSource) -> Any:
    import torch

    progress.log_message(f"Converting {source.spec.name} for this CPU. This happens once.")
    shape = [1, source.tile_px, source.tile_px, 3]
    program = torch.export.export(source.network, (torch.zeros(shape, dtype=torch.uint8),))
    return openvino.convert_model(program, input=shape)
