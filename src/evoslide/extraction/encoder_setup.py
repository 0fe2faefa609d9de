"""One encoder of a run, with the settings of the bags that it writes."""

from collections.abc import Hashable
from functools import cached_property
from pathlib import Path

from evoslide.encoders.encoder import Encoder
from evoslide.extraction.config import ExtractionConfig
from evoslide.io.feature_spec import FITTED_TILING, FeatureSpec

DEFAULT_ENCODER = "densenet121"


class EncoderSetup:
    """Resolves the options that `config` leaves to its encoder."""

    def __init__(self, config: ExtractionConfig) -> None:
        config.check()
        self.config = config
        weights = Path(config.weights) if config.weights else None
        self.encoder = Encoder(config.encoder or DEFAULT_ENCODER, weights, config.tile_px, config.stored_pooling)

    @cached_property
    def spec(self) -> FeatureSpec:
        """The settings that bags record. Their strings are part of every bag's cache key."""
        encoder = self.encoder
        return FeatureSpec(
            feature_count=encoder.identity.feature_count,
            weights=encoder.identity.weights_digest,
            encoder=encoder.spec.name,
            pooling=encoder.spec.pooling,
            normalisation="mean {}, std {}".format(*encoder.spec.statistics),
            resizing="whole tile, bicubic",
            colour="as stored, ICC profile not applied",
            mpp=float(self.config.mpp or encoder.spec.mpp),
            tile_px=encoder.tile_px,
            tile_filter=self.config.tile_filter or "tissue",
            tiling=self.config.tiling or FITTED_TILING,
        )

    @property
    def tile_settings(self) -> Hashable:
        """The settings that determine the network's input. Encoders for which they are equal can share one read."""
        spec, config = self.spec, self.config
        return (
            spec.mpp,
            spec.tile_px,
            spec.tile_filter,
            spec.tiling,
            config.outlines or config.mask_name,
            config.max_tiles,
            config.views,
        )
