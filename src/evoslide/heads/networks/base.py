"""The base class of the networks: parameter initialisation, storage and the training loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from evoslide.heads.batches import Batch
from evoslide.utils.arrays import ArrayDict
from evoslide.utils.errors import EvoslideError

EMBEDDING_BOUND = 0.02  # a parameter outside any layer is initialised uniformly within this bound
OUTPUT_LAYER = "out"  # the stored name of every network's last layer

type StoredLayers = dict[str, nn.Linear | nn.Conv1d | nn.Conv2d | nn.LayerNorm | nn.Parameter]


class Network(nn.Module, ABC):
    """A network from a batch of bags to logits. A bag's logits must not depend on its padding or on other bags.

    Create one with `from_generator` or `from_arrays`, which use no global random state. Both construct the layers on
    the meta device and then assign the parameters, so a subclass's constructor must not create buffers.
    """

    needs_adjacency: ClassVar[bool] = False

    @abstractmethod
    def __init__(self, code_size: int, output_count: int) -> None:
        super().__init__()

    @abstractmethod
    def get_stored_layers(self) -> StoredLayers:
        """Return every layer by its name in model files. The last layer's name must be `OUTPUT_LAYER`.

        The names are part of the file format, and the order is that of the random draws at initialisation.
        """

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return the logits (bags, outputs)."""

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the training loss, averaged over the bags."""
        assert batch.targets is not None
        return F.cross_entropy(self(batch), batch.targets)

    def can_merge(self, min_length: int, max_length: int) -> bool:
        """Return whether bags in this range of lengths give the same logits and loss however they are batched."""
        return True

    def get_stored_parameters(self) -> dict[str, Tensor]:
        """Return every parameter by its stored name: "<layer>" for a weight and "<layer>.bias" for a bias."""
        parameters: dict[str, Tensor] = {}
        for name, layer in self.get_stored_layers().items():
            if isinstance(layer, nn.Parameter):
                parameters[name] = layer
            else:
                parameters[name] = layer.weight
                if layer.bias is not None:
                    parameters[f"{name}.bias"] = layer.bias
        return parameters

    @classmethod
    def from_generator(
        cls, code_size: int, output_count: int, rng: np.random.Generator, device: torch.device | str = "cpu"
    ) -> Self:
        """Create a network on `device` with initial parameters from `rng`. They are the same on every device."""
        network = cls._create_uninitialised(code_size, output_count)
        layers = network.get_stored_layers()
        arrays: ArrayDict = {}
        for name, parameter in network.get_stored_parameters().items():
            low, high = (0.0, 0.0) if name.endswith(".bias") else _get_initial_range(layers[name])
            # Constant parameters are drawn too: skipping their draws would change the model that a seed gives.
            arrays[name] = rng.uniform(low, high, tuple(parameter.shape))
        network._assign_parameters(arrays, device)
        return network

    @classmethod
    def from_arrays(cls, code_size: int, arrays: ArrayDict, device: torch.device | str = "cpu") -> Self:
        """Create a network on `device` from `arrays`, whose names and shapes must match its parameters exactly."""
        output_count = len(arrays[OUTPUT_LAYER]) if OUTPUT_LAYER in arrays else 1
        network = cls._create_uninitialised(code_size, output_count)
        if mismatches := _find_mismatches(arrays, network.get_stored_parameters()):
            raise EvoslideError(
                f"The stored parameters do not match the {cls.__name__} network: {'; '.join(mismatches)}. "
                "Restore the model from a copy, or fit it again."
            )
        network._assign_parameters(arrays, device)
        return network

    def to_arrays(self) -> ArrayDict:
        """Return a host copy of every parameter, by its stored name."""
        parameters = self.get_stored_parameters()
        return {name: parameter.detach().cpu().numpy().copy() for name, parameter in parameters.items()}

    @classmethod
    def _create_uninitialised(cls, code_size: int, output_count: int) -> Self:
        """Create a network whose parameters have no values. Both contexts apply only to the calling thread."""
        with torch.device("meta"), _SkipInitialisers():
            return cls(code_size, output_count)

    def _assign_parameters(self, arrays: ArrayDict, device: torch.device | str) -> None:
        """Replace each parameter by a float32 copy on `device` of the array that has its stored name."""
        state_keys: dict[Tensor, str] = {parameter: key for key, parameter in self.named_parameters()}
        state = {
            state_keys[parameter]: torch.tensor(arrays[name], dtype=torch.float32, device=device)
            for name, parameter in self.get_stored_parameters().items()
        }
        self.load_state_dict(state, strict=True, assign=True)


class _SkipInitialisers(TorchFunctionMode):
    """Skips the functions of `torch.nn.init`. On meta tensors they do nothing, but import SymPy, which takes 0.3 s."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__:
            return None
        return func(*args, **(kwargs or {}))


def _get_initial_range(layer: nn.Module | nn.Parameter) -> tuple[float, float]:
    """Return the bounds of the uniform distribution of a layer's initial weights (Glorot and Bengio, 2010)."""
    if isinstance(layer, nn.Parameter):
        return -EMBEDDING_BOUND, EMBEDDING_BOUND
    if isinstance(layer, nn.LayerNorm):
        return 1.0, 1.0
    output_size, input_size, *kernel_shape = layer.get_parameter("weight").shape
    bound = math.sqrt(6 / ((input_size + output_size) * math.prod(kernel_shape)))
    return -bound, bound


def _find_mismatches(arrays: ArrayDict, parameters: Mapping[str, Tensor]) -> list[str]:
    """Describe each array that is unexpected, missing or of the wrong shape."""
    mismatches = [f"{name!r} is unexpected" for name in arrays if name not in parameters]
    for name, parameter in parameters.items():
        if name not in arrays:
            mismatches.append(f"{name!r} is missing")
        elif arrays[name].shape != tuple(parameter.shape):
            mismatches.append(f"{name!r} has shape {arrays[name].shape}, expected {tuple(parameter.shape)}")
    return mismatches
