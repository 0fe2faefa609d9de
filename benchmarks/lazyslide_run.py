"""LazySlide on one slide, in its own environment: lazyslide_run.py SLIDE MODEL MPP defaults|tuned."""

import sys

import lazyslide
import timm
import torch
from wsidata import open_wsi

slide, name, mpp, mode = sys.argv[1:]
wsi = open_wsi(slide, store=None)
lazyslide.pp.find_tissues(wsi)
lazyslide.pp.tile_tissues(wsi, 224, mpp=float(mpp))
if mode == "defaults":
    lazyslide.tl.feature_extraction(wsi, name, pbar=False)
else:
    model = timm.create_model(name, pretrained=True, num_classes=0).eval().to(memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    def encode_tiles(tiles):
        has_bf16 = torch.cpu._is_avx512_bf16_supported()  # emulated bfloat16 is slower than float32
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
            return model((tiles.permute(0, 3, 1, 2) - mean) / std).float()

    lazyslide.tl.feature_extraction(wsi, encode_tiles, transform=torch.tensor, batch_size=8, pbar=False)
print(len(wsi.shapes["tiles"]))
