"""The extraction settings that travel with every feature vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evoslide.io.encoder_names import is_same_encoder

PROVENANCE_KEY = "made_with"
FITTED_TILING, GRID_TILING = "fitted", "grid"
LEGACY_TILING = "legacy"  # release 0.1.0's, whose files have no `tiling` key
TILINGS = FITTED_TILING, GRID_TILING, LEGACY_TILING
MAGNIFICATION_MPP = 10  # the product of a magnification and its microns per pixel
MPP_TOLERANCE = 0.01
NOMINAL_TOLERANCE = 0.1  # scanners' "20x" is from about 0.45 to 0.55 um/px


@dataclass(frozen=True)
class FeatureSpec:
    """How feature vectors were extracted. Vectors whose specs differ cannot be compared.

    Files store it under the key `recipe`. None means unknown, as most fields of an imported file are.
    """

    feature_count: int
    encoder: str | None = None
    weights: str | None = None  # digest of the encoder's tensors
    pooling: str | None = None  # of the encoder's tokens or feature map
    normalisation: str | None = None
    resizing: str | None = None
    colour: str | None = None
    mpp: float | None = None
    magnification: float | None = None  # for toolkits that state no mpp
    tile_px: int | None = None
    tile_filter: str | None = None
    tiling: str | None = None  # how evoslide found the tissue and placed the tiles
    provenance: Mapping[str, Any] = field(default_factory=dict, compare=False)  # recorded, never compared

    def to_json(self) -> dict[str, Any]:
        """Serialise the spec. Cache keys depend on the order of these keys."""
        return {
            "width": self.feature_count,
            "encoder": self.encoder,
            "weights": self.weights,
            "pooling": self.pooling,
            "normalisation": self.normalisation,
            "resizing": self.resizing,
            "colour": self.colour,
            "mpp": self.mpp,
            "magnification": self.magnification,
            "tile_px": self.tile_px,
            "tile_filter": self.tile_filter,
            **({} if self.tiling in (None, LEGACY_TILING) else {"tiling": self.tiling}),
            PROVENANCE_KEY: dict(self.provenance),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> FeatureSpec:
        """Invert `to_json`. Only `width` is required."""
        return cls(
            feature_count=stored["width"],
            encoder=stored.get("encoder"),
            weights=stored.get("weights"),
            pooling=stored.get("pooling"),
            normalisation=stored.get("normalisation"),
            resizing=stored.get("resizing"),
            colour=stored.get("colour"),
            mpp=stored.get("mpp"),
            magnification=stored.get("magnification"),
            tile_px=stored.get("tile_px"),
            tile_filter=stored.get("tile_filter"),
            tiling=stored.get("tiling", LEGACY_TILING if stored.get("tile_filter") else None),
            provenance=stored.get(PROVENANCE_KEY, {}),
        )

    def list_differences(self, other: FeatureSpec) -> list[str]:
        """Describe each setting that both specs know and that differs between them."""
        differences = []
        other_settings = other.to_json() | {"tiling": other.tiling}
        for key, value in (self.to_json() | {"tiling": self.tiling}).items():
            other_value = other_settings[key]
            if key == PROVENANCE_KEY or value is None or other_value is None or value == other_value:
                continue
            if not self._is_equivalent(other, key, value, other_value):
                differences.append(f"{key} {value} against {other_value}{self._describe_cause(other, key)}")
        for first, second in ((self, other), (other, self)):
            if not first.mpp or second.mpp or not second.magnification:
                continue
            if not math.isclose(MAGNIFICATION_MPP / first.mpp, second.magnification, rel_tol=NOMINAL_TOLERANCE):
                differences.append(f"scale {self._format_scale()} against {other._format_scale()}")
        return differences

    def _is_equivalent(self, other: FeatureSpec, key: str, value: Any, other_value: Any) -> bool:
        """Return whether the unequal `value` and `other_value` of the setting `key` describe the same features."""
        if key == "encoder":  # one set of weights may have two names
            return bool(self.weights and other.weights) or is_same_encoder(value, other_value)
        if key == "pooling":  # release 0.1.0 recorded the mean of a transformers CNN's feature map as "cls"
            return {value, other_value} == {"cls", "mean"}
        return key == "mpp" and math.isclose(value, other_value, rel_tol=MPP_TOLERANCE)

    def _describe_cause(self, other: FeatureSpec, key: str) -> str:
        """Explain a difference in `key` that can arise although the encoder and its options are the same."""
        if self.encoder != other.encoder:
            return ""
        remedy = "fit again from the slides, into a new directory"
        if key == "weights":
            return f" (another checkpoint, or one that release 0.1.0 did not load exactly: then {remedy})"
        if key == "pooling" and "cls" in (self.pooling, other.pooling):
            return f" (release 0.1.0 did not pool this encoder as its authors do: {remedy})"
        return ""

    def _format_scale(self) -> str:
        return f"{self.mpp:.3g} um/px ({MAGNIFICATION_MPP / self.mpp:.3g}x)" if self.mpp else f"{self.magnification:g}x"

    def fill_missing(self, other: FeatureSpec) -> FeatureSpec:
        """Return a copy whose unknown settings are taken from `other`."""
        known = {key: value for key, value in self.to_json().items() if value not in (None, {})}
        return FeatureSpec.from_json(other.to_json() | known)

    def __str__(self) -> str:
        parts = [self.encoder or "unknown encoder", f"{self.feature_count:,} features"]
        if self.mpp:
            parts.append(f"{self.mpp:g} um/px")
        elif self.magnification:
            parts.append(f"{self.magnification:g}x")
        if self.tile_px:
            parts.append(f"{self.tile_px} px tiles")
        return ", ".join(parts)
