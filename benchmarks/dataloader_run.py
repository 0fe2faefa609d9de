"""The baseline as a process: OpenSlide in a tuned DataLoader, and a timm model under autocast.

Usage: dataloader_run.py SLIDE BAG SLIDE_COUNT ARCHITECTURE WEIGHTS DEVICE MAX_SECONDS

It is given the coordinates of BAG's tiles, checks no tile and writes nothing. It prints the number of tiles that it
did not reach in MAX_SECONDS, its steady rate, and the least cosine between its first features and BAG's.
"""

import json
import os
import sys
import time

import h5py
import numpy as np
import openslide
import timm
import torch
from safetensors.torch import load_file

BATCH_SIZE = 64


class SlideTiles(torch.utils.data.Dataset):
    def __init__(self, path, coordinates, level0_side, tile_px):
        self.path, self.coordinates, self.level0_side, self.tile_px = path, coordinates, level0_side, tile_px
        self.slide = None

    def __len__(self):
        return len(self.coordinates)

    def __getitem__(self, index):
        self.slide = self.slide or openslide.OpenSlide(self.path)
        level = int(self.level0_side >= 4 * self.tile_px)
        side = self.level0_side // 4**level
        tile = self.slide.read_region(tuple(self.coordinates[index]), level, (side, side))
        return torch.from_numpy(np.array(tile.convert("RGB").resize((self.tile_px, self.tile_px))))


def create_encoder(architecture, weights_path, device):
    """Return a function from uint8 tiles (tiles, side, side, 3) on the host to features on `device`."""
    model = timm.create_model(architecture, num_classes=0)
    model.load_state_dict(load_file(weights_path))
    model = model.eval().to(device, memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(model.pretrained_cfg[key], device=device)[:, None, None] for key in ("mean", "std"))

    @torch.inference_mode()
    def encode_tiles(tiles):
        with torch.autocast("cuda", torch.float16, enabled=device != "cpu"):
            return model((tiles.to(device, non_blocking=True).permute(0, 3, 1, 2) - mean) / std)

    return encode_tiles


def main(slide_path, bag_path, slide_count, architecture, weights_path, device, max_seconds):
    with h5py.File(bag_path) as bag:
        coordinates, attributes = np.tile(bag["coords"][:], (int(slide_count), 1)), bag["coords"].attrs
        tiles = SlideTiles(slide_path, coordinates, int(attributes["patch_size_level0"]), int(attributes["patch_size"]))
        expected = torch.tensor(bag["features"][:BATCH_SIZE])
    worker_count = len(os.sched_getaffinity(0))
    options = {"num_workers": worker_count, "pin_memory": device != "cpu", "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(tiles, BATCH_SIZE, **options))  # reads while the model loads
    if device == "cpu":
        torch.set_num_threads(1)  # the workers occupy every core
    encode_tiles = create_encoder(architecture, weights_path, device)

    features, times = [], []
    warm_up_count = 4 * worker_count  # until the prefetched batches are used up
    for batch in batches:
        features.append(encode_tiles(batch))
        times.append(time.perf_counter())
        is_round_complete = len(times) > warm_up_count and len(times) % worker_count == 0
        if is_round_complete and times[-1] - times[warm_up_count - 1] > float(max_seconds):
            break
    timed = times[warm_up_count - 1 :] if len(times) > warm_up_count else times
    result = {
        "remaining_count": len(tiles) - sum(map(len, features)),
        "rate": BATCH_SIZE * (len(timed) - 1) / (timed[-1] - timed[0]),
        "cosine": torch.cosine_similarity(features[0][: len(expected)].float().cpu(), expected).min().item(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
