"""Deterministic digests and seeds, which do not depend on execution order, thread or host."""

import hashlib

import numpy as np


def compute_digest(*parts: object) -> str:
    """Return the hexadecimal SHA-256 of `parts`.

    An array contributes its dtype, shape and bytes, and any other value its `repr`. A dataclass's `repr` contains
    its class and field names, so serialise it explicitly first.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            hasher.update(repr(part).encode() + b"\0")
    return hasher.hexdigest()


def derive_seed(seed: int, *keys: str | int) -> int:
    """Derive a 32-bit seed from the user's `seed` and `keys` that identify a computation."""
    return int(compute_digest(int(seed), *map(str, keys))[:8], 16)


def create_rng(seed: int, *keys: str | int) -> np.random.Generator:
    """Create a random generator seeded with `derive_seed(seed, *keys)`."""
    return np.random.default_rng(derive_seed(seed, *keys))
