"""What a bag records about its slide, under the JSON key `slide`. docs/formats.md lists the keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SlideRecord:
    """Sizes and positions are in level-0 pixels."""

    cache_key: str
    mpp: float
    is_mpp_stated: bool  # whether `mpp` came from the file
    width: int
    height: int
    origin: tuple[int, int]  # of the scanned area
    backend: str
    tile_side: float
    tile_count: int
    ink_fraction: float
    warnings: tuple[str, ...]
    path_digest: str | None = None  # of the slide file's path; bags of release 0.1.0 have none

    def to_json(self) -> dict[str, Any]:
        return {
            "mpp": self.mpp,
            "mpp_stated": self.is_mpp_stated,
            "width": self.width,
            "height": self.height,
            "backend": self.backend,
            "origin": list(self.origin),
            "doubts": list(self.warnings),
            "key": self.cache_key,
            "side": self.tile_side,
            "tiles": self.tile_count,
            "ink": self.ink_fraction,
            "source": self.path_digest,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> SlideRecord:
        return cls(
            cache_key=stored["key"],
            mpp=stored["mpp"],
            is_mpp_stated=stored["mpp_stated"],
            width=stored["width"],
            height=stored["height"],
            origin=tuple(stored["origin"]),
            backend=stored["backend"],
            tile_side=stored["side"],
            tile_count=stored["tiles"],
            ink_fraction=stored["ink"],
            warnings=tuple(stored["doubts"]),
            path_digest=stored.get("source"),
        )
