"""Resolving `--device`. Only `list_devices` imports torch, which takes seconds."""

import platform
import re
import shutil
from pathlib import Path

from evoslide.utils.errors import EvoslideError


def require_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?|mps", name):
        raise EvoslideError(f"--device must be auto, cpu, cuda, cuda:N or mps; got {name!r}.")


def may_use_cuda(name: str) -> bool:
    """Return whether the `--device` value `name` can resolve to an NVIDIA GPU on this machine."""
    if name == "auto":
        return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None
    return name.startswith("cuda")


def may_use_mps(name: str) -> bool:
    """Return whether the `--device` value `name` can resolve to an Apple GPU on this machine."""
    return name == "mps" or (name == "auto" and platform.system() == "Darwin" and platform.machine() == "arm64")


def list_devices(name: str) -> list[str]:
    """Return the torch GPUs that `name` selects. Only "auto" may select none."""
    import torch

    cuda_devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    mps_devices = ["mps"] if torch.backends.mps.is_available() else []
    if name == "auto":
        return cuda_devices or mps_devices
    devices = [device for device in cuda_devices + mps_devices if name in (device, device.partition(":")[0])]
    if not devices:
        raise EvoslideError(f"torch finds no device {name}. Use --device cpu, or install a torch built for that GPU.")
    return devices
