"""A network prepared for one torch device and precision, without compilation."""

import copy

import torch
from torch import Tensor, nn

from evoslide.encoders.network import Network

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class DeviceNetwork(nn.Module):
    """A copy of `network` on `device` that computes in `precision` and returns float32 features."""

    def __init__(self, network: Network, device: torch.device, precision: str) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dtype = DTYPES[precision]
        # A transformer's residual sums can overflow half precision, so autocast keeps them in float32.
        is_timm_cnn = network.spec.architecture is not None and network.spec.pooling.startswith("mean")
        self.uses_autocast = not is_timm_cnn and self.dtype != torch.float32
        if self.uses_autocast:
            for module in self.network.modules():
                if type(module) in (nn.Linear, nn.Conv2d):  # autocast would convert their weights in every call
                    module.to(self.dtype)
        else:
            self.network.to(self.dtype)

    def forward(self, tiles: Tensor) -> Tensor:
        if not self.uses_autocast:
            return torch.as_tensor(self.network(tiles)).float()
        with torch.autocast(tiles.device.type, self.dtype, cache_enabled=False):
            return torch.as_tensor(self.network(tiles)).float()


class CudaGraphNetwork:
    """`network` recorded as a CUDA graph that reads the tensor `tiles`. A replay replaces hundreds of launches."""

    def __init__(self, network: DeviceNetwork, tiles: Tensor) -> None:
        self._network = network  # the graph reads its weights
        self._tiles = tiles
        network(tiles)  # libraries initialise on the first call, which cannot be recorded
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            self._features: Tensor = network(tiles)

    def __call__(self, tiles: Tensor) -> Tensor:
        if tiles is not self._tiles:
            self._tiles.copy_(tiles)
        self._graph.replay()
        return self._features.clone()
