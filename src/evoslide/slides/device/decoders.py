"""Decoding batches of JPEG and JPEG 2000 segments on an NVIDIA GPU, with nvImageCodec from the `gpu` extra."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg
import torch
from torch import Tensor

from evoslide.slides.compressed import JPEG, JPEG_2000
from evoslide.utils.arrays import Ints, Pixels
from evoslide.utils.workers import resolve_worker_count

MAX_MEAN_ERROR = 0.6  # in 8-bit levels: rounding stays below it, another colour space or chroma filter does not
MAX_THREADS = 16
HOST_DECODERS: dict[str, Callable[[Pixels], Pixels]] = {  # as in a reader process
    JPEG: partial(simplejpeg.decode_jpeg, strict=True),
    JPEG_2000: lambda stream: imagecodecs.jpeg2k_decode(stream.tobytes()),
}


class SegmentDecoder:
    """Decodes `codec` segments of one size on `device`. Thread-safe. The tests run it on the library's CPU backend."""

    def __init__(self, codec: str, device: torch.device) -> None:
        from nvidia import nvimgcodec

        self._device = device
        self._decode_on_host = HOST_DECODERS[codec]
        device_id, kinds = nvimgcodec.NVIMGCODEC_DEVICE_CPU_ONLY, [nvimgcodec.CPU_ONLY]
        if device.type == "cuda":
            device_id, kinds = device.index, [nvimgcodec.HW_GPU_ONLY, nvimgcodec.GPU_ONLY, nvimgcodec.HYBRID_CPU_GPU]
        thread_count = max(1, min(MAX_THREADS, resolve_worker_count(None) - 1))  # the library reserves one core
        options = f":num_cuda_streams={thread_count} :fancy_upsampling=1"  # libjpeg's chroma filter
        self._decoder = nvimgcodec.Decoder(device_id, thread_count, list(map(nvimgcodec.Backend, kinds)), options)
        self._lock = threading.Lock()

    def decode(self, buffer: Pixels, extents: Ints) -> tuple[Tensor, Tensor] | None:
        """Decode `buffer[start:end]` for each row of `extents` that is not empty.

        Return RGB pixels (segments, 3, height, width), and whether each segment was decoded. Return None if none
        was, or if the segment with the most bytes differs from the host's decoding of it.
        """
        streams = {index: buffer[start:end] for index, (start, end) in enumerate(extents.tolist()) if end}
        results = zip(streams, self._decode_on_device(list(streams.values())), strict=True)
        images = {index: image for index, image in results if image is not None}
        if not images:
            return None
        probe = max(images, key=lambda index: len(streams[index]))
        if not self._matches_host(images[probe], streams[probe]):
            return None
        blank = torch.zeros_like(images[probe])
        pixels = torch.stack([images.get(index, blank) for index in range(len(extents))]).contiguous()
        # This copy also waits for the stack, so a library's own allocator may then reuse `images`.
        is_decoded = torch.tensor([index in images for index in range(len(extents))]).to(self._device)
        return pixels, is_decoded

    def _matches_host(self, image: Tensor, stream: Pixels) -> bool:
        try:
            expected = torch.from_numpy(self._decode_on_host(stream)).permute(2, 0, 1)
        except ValueError, RuntimeError:
            return False
        return image.shape == expected.shape and bool((image.cpu().float() - expected).abs().mean() <= MAX_MEAN_ERROR)

    def _decode_on_device(self, streams: list[Pixels]) -> list[Tensor | None]:
        """Return the RGB pixels (3, height, width) of each stream, or None if it cannot be decoded."""
        cuda_stream = torch.cuda.current_stream().cuda_stream if self._device.type == "cuda" else 0
        with self._lock:
            images = self._decoder.decode(streams, cuda_stream=cuda_stream)
        return [None if image is None else self._to_tensor(image, cuda_stream).permute(2, 0, 1) for image in images]

    def _to_tensor(self, image: Any, cuda_stream: int) -> Tensor:
        if self._device.type == "cuda":
            return torch.from_dlpack(image.to_dlpack(cuda_stream))
        return torch.tensor(np.asarray(image))  # the library's DLPack export needs a CUDA driver
