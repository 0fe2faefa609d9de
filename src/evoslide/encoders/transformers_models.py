"""Describing and loading transformers models, each with the pooling that its authors use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evoslide.encoders import checkpoints
from evoslide.encoders.catalogue import FIRST_TOKEN_OPTION, EncoderSpec, Statistics
from evoslide.encoders.hub import wrap_load_errors
from evoslide.utils import extras
from evoslide.utils.errors import EvoslideError

# `Network` implements each pooling. Bags record these names, so a changed computation needs a new name.
MODEL_TYPES_BY_POOLING = {
    "cls": "vit deit vit_msn dinov2 dinov2_with_registers dinov3_vit dinov3_convnext",
    "unmasked cls": "vit_mae",
    "token mean": "ijepa levit",
    "mean": "resnet regnet bit mobilenet_v1 mobilenet_v2 pvt_v2",
    "pooler": "beit data2vec-vision swin swinv2 focalnet hiera convnext convnextv2 siglip siglip_vision_model "
    "clip_vision_model",
    "projection": "clip",
}
POOLINGS = {name: pooling for pooling, names in MODEL_TYPES_BY_POOLING.items() for name in names.split()}
# These accept any tile size, so `image_size` in their configuration need not be the size that they were trained at.
VARIABLE_SIZE_PREFIXES = ("dinov", "convnext", "mobilenet")


def describe_model(name: str, source: str) -> EncoderSpec:
    """Create the spec of the hub id or directory `source`, from its model and image processor configurations."""
    transformers = extras.import_optional("transformers")
    config, pooling = _load_config(source)
    with wrap_load_errors(source):
        processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
        if "image_mean" not in processor:  # the processor's class has the defaults
            processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False).to_dict()
        statistics, tile_px = _get_statistics(processor), _get_tile_side(config, processor)
    return EncoderSpec(name, source, None, "unknown", pooling, statistics, tile_px=tile_px)


def _get_statistics(processor: dict[str, Any]) -> Statistics:
    """Return the normalisation of the image `processor`, for pixel values from 0 to 1."""
    mean, std = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize", True) else (0, 1)
    scale = round(255 * processor.get("rescale_factor", 1 / 255), 6) if processor.get("do_rescale", True) else 255
    channel_mean, channel_std = (tuple((np.broadcast_to(values, 3) / scale).tolist()) for values in (mean, std))
    return channel_mean, channel_std


def _get_tile_side(config: Any, processor: dict[str, Any]) -> int:
    size = None if config.model_type.startswith(VARIABLE_SIZE_PREFIXES) else getattr(config, "image_size", None)
    size = size or (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    return int(np.min(size or EncoderSpec.tile_px))


def _load_config(source: str, is_gated: bool = False) -> tuple[Any, str]:
    """Return the configuration of the image encoder in `source`, and its pooling. Other models are refused."""
    transformers = extras.import_optional("transformers")
    with wrap_load_errors(source, is_gated):
        fields, _ = transformers.PreTrainedConfig.get_config_dict(source)
    remedy = "Use a timm version of it, or extract its features with its authors' code and give those."
    model_type = fields.get("model_type")
    if "AutoModel" in fields.get("auto_map", {}):
        raise EvoslideError(f"The encoder {source} needs its authors' remote code, which is never run. {remedy}")
    if model_type not in POOLINGS:
        raise EvoslideError(
            f"The encoder {source} has the model type {model_type}, for which no pooling into one vector per tile "
            f"is known (docs/encoders.md lists the types). {remedy}"
        )
    with wrap_load_errors(source, is_gated):
        config = transformers.CONFIG_MAPPING[model_type].from_dict(fields)
    pooling = POOLINGS[model_type]
    if model_type == "clip":
        config.vision_config.projection_dim = config.projection_dim
    elif "CLIPVisionModelWithProjection" in (config.architectures or ()):
        pooling = "projection"
    elif not getattr(config, "use_mean_pooling", True):  # BEiT
        pooling = "cls"
    elif pooling == "unmasked cls":
        config.mask_ratio = 0.0
    return getattr(config, "vision_config", config), pooling


def load_model(spec: EncoderSpec, weights: Path | None) -> Any:
    """Build the network of `spec` with the file or directory `weights`, or else with those of its source.

    The config.json in or beside `weights` describes the network, if there is one.
    """
    transformers = extras.import_optional("transformers")
    config_directory = weights and (weights if weights.is_dir() else weights.parent)
    has_config = config_directory and (config_directory / "config.json").is_file()
    config, pooling = _load_config(str(config_directory if has_config else spec.source), spec.gated)
    if pooling != spec.pooling.removesuffix("+mean") and FIRST_TOKEN_OPTION not in spec.options:
        raise EvoslideError(
            f"{weights or spec.source} holds a {config.model_type} model, which is not pooled as {spec.name} is. "
            "Give its directory as --encoder."
        )

    source, state = str(weights or spec.source), None
    if Path(source).exists() and not any(Path(source).glob("*.index.json")):  # transformers reads sharded ones
        source = str(checkpoints.find_checkpoint(Path(source)))
        state = checkpoints.strip_wrapper_prefixes(checkpoints.read_state_dict(Path(source)))
    model_class = transformers.MODEL_MAPPING[type(config)]
    if pooling == "projection":
        model_class = transformers.CLIPVisionModelWithProjection
    model_options = {"add_pooling_layer": True} if config.model_type == "data2vec-vision" else {}
    with wrap_load_errors(source, spec.gated), _silence_load_report(transformers):
        model, report = model_class.from_pretrained(
            source if state is None else None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **model_options,
        )
    missing = {key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")}
    if pooling != "pooler" and "pooler.dense.weight" in missing:
        model.pooler = None  # unused; its random weights would change the digest on each load
        missing = {key for key in missing if not key.startswith("pooler.")}
    reshaped = [key for key, *_ in report["mismatched_keys"]]
    checkpoints.require_match(source, spec.name, missing, reshaped, report["unexpected_keys"])
    return model


@contextmanager
def _silence_load_report(transformers: Any) -> Iterator[None]:
    """Hide the progress bar and the table of skipped tensors, which `require_match` judges."""
    logging = transformers.utils.logging
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
