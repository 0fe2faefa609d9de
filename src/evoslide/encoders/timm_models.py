"""Describing and loading timm models."""

import inspect
from pathlib import Path
from typing import Any

import timm
from torch import nn

from evoslide.encoders import checkpoints
from evoslide.encoders.catalogue import EncoderSpec
from evoslide.encoders.checkpoints import StateDict
from evoslide.encoders.hub import wrap_load_errors
from evoslide.utils.errors import EvoslideError

DEFAULT_POOLING = "its own"
WRAPPER_PREFIXES = (*checkpoints.WRAPPER_PREFIXES, "encoder.", "timm_model.")  # transformers' own keys use `encoder.`
KIMIANET_PREFIX = "model.0."  # after `DataParallel`'s, which `read_state_dict` removes


def describe_model(name: str, source: str, architecture: str, config: dict[str, Any]) -> EncoderSpec:
    """Create the spec of the model `source` from its pretrained `config`."""
    return EncoderSpec(
        name=name,
        source=source,
        architecture=architecture,
        licence=config.get("license") or "unknown",
        pooling=DEFAULT_POOLING,
        statistics=(tuple(config["mean"]), tuple(config["std"])),
        tile_px=config["input_size"][-1],
    )


def create_model(spec: EncoderSpec) -> Any:
    """Build the network of `spec` with random weights. An encoder in the catalogue needs no download."""
    is_configured_by_source = spec.pooling == DEFAULT_POOLING  # its tag or config.json may set the pooling
    return _call_factory(str(spec.source if is_configured_by_source else spec.architecture), spec)


def load_model(spec: EncoderSpec, weights: Path | None) -> Any:
    """Build the network of `spec` with the file or directory `weights`, or else with those of its source."""
    if weights:
        backbone, path = create_model(spec), checkpoints.find_checkpoint(weights)
        _load_state_dict(backbone, _read_weights(path, spec), path, spec)
        return backbone
    if spec.source is None:
        raise EvoslideError(f"The weights of {spec.name} cannot be downloaded. Get them from its authors: --weights.")
    scheme, _, location = spec.source.partition(":")
    if not location:  # timm's registry pairs this architecture with its checkpoint
        return _call_factory(spec.source, spec, pretrained=True)

    # `pretrained=True` would not load strictly, because the classifier is removed.
    backbone = _call_factory(spec.source, spec)
    with wrap_load_errors(spec.source, spec.gated):
        if scheme == "local-dir":
            state = _read_weights(checkpoints.find_checkpoint(Path(location)), spec)
        else:
            filename = backbone.pretrained_cfg.get("hf_hub_filename") or "pytorch_model.bin"  # or its .safetensors
            state = timm.models.load_state_dict_from_hf(location, filename, weights_only=True)
        # The architecture's own conversion of its authors' key names, as `pretrained=True` applies it.
        if convert_state := getattr(inspect.getmodule(type(backbone)), "checkpoint_filter_fn", None):
            state = convert_state(state, backbone)
    _load_state_dict(backbone, state, location, spec)
    return backbone


def _call_factory(model_name: str, spec: EncoderSpec, pretrained: bool = False) -> Any:
    options = {"num_classes": 0, **spec.options}
    if options.pop("swiglu", False):
        options |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    with wrap_load_errors(model_name, spec.gated):
        backbone: Any = timm.create_model(model_name, pretrained=pretrained, **options)
    if spec.pooling == "mean before relu":
        backbone.features.norm5.act = nn.Identity()
    return backbone


def _read_weights(path: Path, spec: EncoderSpec) -> StateDict:
    """Read a checkpoint, and rename the keys of KimiaNet and of training wrappers to timm's."""
    state = checkpoints.read_state_dict(path)
    if f"{KIMIANET_PREFIX}conv0.weight" not in state:
        return checkpoints.strip_wrapper_prefixes(state, WRAPPER_PREFIXES)
    if spec.name != "kimianet":
        raise EvoslideError(f"{path} holds KimiaNet. Add --encoder kimianet.")
    return {key.replace(KIMIANET_PREFIX, "features."): tensor for key, tensor in state.items()}


def _load_state_dict(backbone: nn.Module, state: StateDict, source: object, spec: EncoderSpec) -> None:
    """Load `state` strictly. Integer tensors, and buffers that the network computes itself, are not weights."""
    required = {key: tensor for key, tensor in backbone.state_dict().items() if tensor.is_floating_point()}
    known_keys = {*required, *dict(backbone.named_buffers(remove_duplicate=False))}
    checkpoints.require_match(
        source,
        spec.name,
        missing=required.keys() - state.keys(),
        reshaped=[key for key in required.keys() & state.keys() if state[key].shape != required[key].shape],
        unused=[key for key, tensor in state.items() if key not in known_keys and tensor.is_floating_point()],
    )
    backbone.load_state_dict({key: state[key] for key in required}, strict=False)
