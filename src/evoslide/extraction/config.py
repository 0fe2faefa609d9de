"""The options of feature extraction."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from evoslide.io.feature_spec import FITTED_TILING, TILINGS, FeatureSpec
from evoslide.utils.errors import EvoslideError, require_choice, require_integers
from evoslide.utils.options import define_option

MASKS = ("stain", "sobel")
ANNOTATION_MASK = "outlines"  # what bags record for a GeoJSON mask
TILE_FILTERS = ("tissue", "cellular")

_define = partial(define_option, section="Slides")


@dataclass(frozen=True)
class ExtractionConfig:
    """None takes the encoder's value, or that of the model that the slides are extracted for."""

    encoder: str | None = _define("A name from `evoslide encoders`, a timm id or a directory (densenet121).")
    weights: Path | None = _define("Local weights for the encoder.")
    mpp: float | None = _define("Microns per pixel of the tiles (the encoder's).")
    tile_px: int | None = _define("A tile's side in pixels (the encoder's).")
    slide_mpp: float | None = _define("Microns per pixel of slides that state none.")
    tile_filter: str | None = _define("tissue, or cellular: the most cellular fifth of the tiles.")
    tiling: str | None = _define("fitted to the tissue (default); grid, as in the papers; or legacy, as in 0.1.0.")
    mask: str | None = _define("The tissue mask: stain (default), sobel, or a GeoJSON file or directory.")
    max_tiles: int | None = _define("Embed a seeded sample of at most this many tiles of each slide.")
    views: int = _define("The number of augmented views of 16 tiles of each slide, for training.", 0)
    device: str = _define("auto, cpu, cuda, cuda:N or mps. With cuda, `fit` also trains neural heads there.", "auto")
    precision: str = _define("auto, fp32, bf16 or fp16.", "auto")
    scheduler: str | None = _define("The address of a Dask scheduler.")
    read_timeout: float = _define("Seconds before an unresponsive slide reader is stopped.", 120.0)
    overwrite_bags: bool = False  # a command's --overwrite: bags of other slides or settings may be replaced
    is_inherited: bool = False  # whether a model or existing bags fix the settings, so that others would be refused
    stored_pooling: str | None = None  # of the model or the bags whose settings were inherited

    def check(self) -> None:
        """Raise `EvoslideError` for an invalid value."""
        require_choice("--tile-filter", self.tile_filter or "tissue", TILE_FILTERS)
        require_choice("--tiling", self.tiling or FITTED_TILING, TILINGS)
        require_integers(**{"--max-tiles": self.max_tiles})
        require_integers(0, **{"--views": self.views})
        for flag, value, minimum, maximum in (
            ("--mpp", self.mpp, 0.05, 64),
            ("--tile-px", self.tile_px, 32, 4096),
            ("--slide-mpp", self.slide_mpp, 0.07, 10),
            ("--views", self.views, 0, 256),
            ("--read-timeout", self.read_timeout, 0.1, 86_400),
        ):
            if value is not None and not minimum <= value <= maximum:
                raise EvoslideError(f"{flag} must be from {minimum:g} to {maximum:g}; got {value:g}.")
        if self.mask and self.outlines is not None and not self.outlines.exists():
            raise EvoslideError(f"--mask must be stain, sobel, or a GeoJSON file or directory; got {self.mask}.")

    @property
    def outlines(self) -> Path | None:
        """The GeoJSON file or directory that `mask` names, if it names one."""
        return None if self.mask in (None, *MASKS) else Path(str(self.mask))

    @property
    def mask_name(self) -> str:
        """The mask as bags record it."""
        return ANNOTATION_MASK if self.outlines else self.mask or MASKS[0]

    @property
    def has_bag_settings(self) -> bool:
        """Whether any option that determines a bag's tiles or features is given. `weights` cannot be inherited."""
        tile_settings = self.mpp, self.tile_px, self.tile_filter, self.tiling, self.mask, self.max_tiles
        return any((self.encoder, *tile_settings, self.views))

    def inherit(self, spec: FeatureSpec, view_count: int = 0) -> ExtractionConfig:
        """Fill the options that are left open from the `spec` and `view_count` of existing bags."""
        stored_mask = spec.provenance.get("mask")
        return replace(
            self,
            encoder=self.encoder or spec.encoder,
            mpp=self.mpp or spec.mpp,
            tile_px=self.tile_px or spec.tile_px,
            tile_filter=self.tile_filter or spec.tile_filter,
            tiling=self.tiling or spec.tiling,
            is_inherited=True,
            mask=self.mask or (None if stored_mask == ANNOTATION_MASK else stored_mask),
            max_tiles=self.max_tiles or spec.provenance.get("max_tiles"),
            views=self.views or view_count,
            stored_pooling=spec.pooling,
        )
