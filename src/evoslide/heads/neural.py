"""The entry points of the neural heads, which read a bag's tile codes. A device is "cpu", "cuda" or "cuda:N"."""

import threading
from collections.abc import Sequence

import torch

from evoslide.heads.bag_model import BagModel
from evoslide.heads.devices import use_device
from evoslide.heads.inputs import HeadTrainingData, TileCodes
from evoslide.heads.networks import get_network_class
from evoslide.heads.training_loop import train_model
from evoslide.utils.arrays import ArrayDict, Floats

_last_loaded = threading.local()


def fit_head(name: str, data: HeadTrainingData) -> ArrayDict:
    """Train the network `name` on `data.device`, and return its arrays, which load on any device."""
    with use_device(data.device) as device, torch.enable_grad():
        return train_model(get_network_class(name), data, device).to_arrays()


def compute_outputs(name: str, arrays: ArrayDict, bags: Sequence[TileCodes], device: str = "cpu") -> Floats:
    """Return the logits (bags, outputs) of the network `name` with the fitted `arrays`."""
    with use_device(device) as torch_device:
        return _load_model(name, arrays, torch_device).compute_logits(bags)


def compute_attribution(
    name: str, arrays: ArrayDict, tiles: TileCodes, contrast: Floats, device: str = "cpu"
) -> Floats:
    """Return each tile's gradient times input (tiles,) for the logits weighted by `contrast` (outputs,)."""
    with use_device(device) as torch_device:
        return _load_model(name, arrays, torch_device).compute_attribution(tiles, contrast)


def _load_model(name: str, arrays: ArrayDict, device: torch.device) -> BagModel:
    """Load a model, or reuse the calling thread's last one if `arrays` is the same object. It must not be mutated.

    Callers predict one bag at a time, and constructing a network takes longer than a small bag's forward pass.
    """
    key = (name, id(arrays), device)
    if getattr(_last_loaded, "key", None) != key:
        _last_loaded.model = BagModel.from_arrays(name, arrays, device)
        _last_loaded.key = key
        _last_loaded.arrays = arrays  # the reference prevents reuse of its id
    return _last_loaded.model
