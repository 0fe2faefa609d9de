"""Reading a checkpoint, and requiring that it matches a network tensor for tensor."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import timm
from torch import Tensor

from evoslide.utils.errors import EvoslideError, format_list, pluralize, wrap_read_errors

type StateDict = dict[str, Tensor]

# In order of preference: the hub's standard names come before others of their format.
CHECKPOINT_PATTERNS = ("model.safetensors", "*.safetensors", "pytorch_model.bin", "*.bin", "*.pth", "*.pt")
# Training frameworks store the state dict under one of these keys. DINO's authors evaluate the teacher.
CONTAINER_KEYS = ("model_state_dict", "teacher")
WRAPPER_PREFIXES = ("module.", "model.", "backbone.", "net.", "trunk.")
# Tensors that cannot affect features: classifier and pretraining heads, a text tower, and the masking token.
_HEAD_KEY = re.compile(
    r"(heads?|fc(_?\d)?|classif|last_linear|head_dist|pre_logits|AuxLogits|decoder(_\w+)?|text_model|text_projection"
    r"|(\w+_)?classifier|(dino|ibot|lm|projection)_head|projector)\."
    r"|logit_(scale|bias)$|decoder_pos_embed$|(.+\.)?(mask_token$|pooler\.dense\.)"
)


def find_checkpoint(path: Path) -> Path:
    """Return `path` if it is a file, and otherwise the checkpoint in that directory."""
    if not path.is_dir():
        return path
    for pattern in CHECKPOINT_PATTERNS:
        candidates = sorted(candidate for candidate in path.glob(pattern) if not candidate.name.startswith("."))
        if len(candidates) > 1:
            names = format_list(candidate.name for candidate in candidates)
            raise EvoslideError(f"{path} holds several checkpoints: {names}. Name one file with --weights.")
        if candidates:
            return candidates[0]
    raise EvoslideError(f"{path} holds no .safetensors, .bin, .pth or .pt file. Name the file with --weights.")


def read_state_dict(path: Path) -> StateDict:
    """Read the tensors in the file `path`, without executing pickled code."""
    with wrap_read_errors(path, "Give a .safetensors file, or a state dict saved by torch."):
        contents = timm.models.load_state_dict(str(path), use_ema=False)
        contents = next((contents[key] for key in CONTAINER_KEYS if key in contents), contents)
        return {key: value for key, value in contents.items() if isinstance(value, Tensor)}


def strip_wrapper_prefixes(state: StateDict, prefixes: Collection[str] = WRAPPER_PREFIXES) -> StateDict:
    """Remove each of `prefixes` that all keys have, apart from those of heads."""
    backbone_keys = [key for key in state if not _HEAD_KEY.match(key)]
    for prefix in prefixes:
        if backbone_keys and all(key.startswith(prefix) for key in backbone_keys):
            stripped_state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
            return strip_wrapper_prefixes(stripped_state, prefixes)
    return state


def require_match(
    source: object, encoder_name: str, missing: Collection[str], reshaped: Collection[str], unused: Iterable[str]
) -> None:
    """Refuse the checkpoint `source` unless it fits the network exactly, apart from heads.

    Args:
        source: The checkpoint's path or hub id.
        encoder_name: The encoder that the network belongs to.
        missing: The network's keys that the checkpoint lacks.
        reshaped: The keys whose shapes differ between the two.
        unused: The checkpoint's keys that the network lacks.
    """
    keys_by_problem = {
        "it lacks {}": missing,
        "it has another shape for {}": reshaped,
        "it has {} that the network would not use": [key for key in unused if not _HEAD_KEY.match(key)],
    }
    problems = [
        f"{problem.format(pluralize(len(keys), 'tensor'))} ({format_list(sorted(keys), 2)})"
        for problem, keys in keys_by_problem.items()
        if keys
    ]
    if problems:
        raise EvoslideError(
            f"{source} does not fit {encoder_name}: {'; '.join(problems)}. Give the checkpoint as --weights, with "
            "the --encoder of its own architecture: a name from `evoslide encoders`, or a timm id."
        )
