"""Describing an encoder outside the catalogue, and building any encoder's network with timm or transformers."""

import json
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download

from evoslide.encoders import timm_models, transformers_models
from evoslide.encoders.catalogue import CATALOGUE, EncoderSpec
from evoslide.encoders.graph_rewrites import apply_rewrites
from evoslide.encoders.hub import wrap_load_errors
from evoslide.encoders.network import Network
from evoslide.utils.errors import EvoslideError, format_list


def describe_encoder(name: str) -> EncoderSpec:
    """Create a spec for a timm id, a hub id or a directory, from the model's published configuration."""
    name = name.removeprefix("hf-hub:")
    path = Path(name)
    if timm.is_model(name) and not (path / "config.json").is_file():
        with wrap_load_errors(name):
            timm_config = timm.models.get_pretrained_cfg(name, allow_unregistered=False).to_dict()
        return timm_models.describe_model(name, name, name.partition(".")[0], timm_config)
    if path.is_file() or (path.is_dir() and not (path / "config.json").is_file()):
        raise EvoslideError(
            f"{name} is not a directory with a config.json. Give it as --weights, and its architecture as --encoder."
        )
    if "/" not in name and not path.is_dir():
        names = format_list(CATALOGUE, 30)
        raise EvoslideError(f"There is no encoder {name!r}. Give a timm id, a directory, or one of {names}.")

    display_name, source = (path.name, f"local-dir:{name}") if path.is_dir() else (name, f"hf-hub:{name}")
    with wrap_load_errors(name):
        config = _read_config(name)
        if "architecture" not in config:
            return transformers_models.describe_model(display_name, name)
        timm_config = config.get("pretrained_cfg", config)
        return timm_models.describe_model(display_name, source, config["architecture"], timm_config)


def _read_config(source: str) -> dict[str, Any]:
    """Read config.json from a model's directory or hub repository."""
    path = Path(source, "config.json") if Path(source).is_dir() else Path(hf_hub_download(source, "config.json"))
    return dict(json.loads(path.read_bytes()))


def load_network(spec: EncoderSpec, weights: Path | None, pretrained: bool = True) -> Network:
    """Build `spec`'s network with local `weights`, else downloaded ones, or random ones if not `pretrained`."""
    if spec.architecture is None:
        return Network(transformers_models.load_model(spec, weights), spec)
    backbone = timm_models.load_model(spec, weights) if pretrained or weights else timm_models.create_model(spec)
    apply_rewrites(backbone, spec.pooling)
    return Network(backbone, spec)
