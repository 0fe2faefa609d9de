"""A bag: the feature vectors of one slide's tiles, read lazily."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from evoslide.io.feature_spec import FeatureSpec
from evoslide.utils import limits
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.errors import EvoslideError

_BLOCK_VALUES = 2**20  # feature values per read
_DEFAULT_TILE_SIDE = 256.0


@dataclass(frozen=True)
class TileLayout:
    """The positions and size of a bag's tiles.

    Attributes:
        coords: Shape (tiles, 2). The x and y of each tile's top-left corner.
        side: A tile's side length, in the unit of `coords`.
        in_pixels: Whether the unit is a level-0 pixel. Other units cannot be converted without the slide.
        mpp: Microns per unit, if known.
        origin: The top-left corner of the scanned region, which is the origin of QuPath's coordinates.
    """

    coords: Floats
    side: float
    in_pixels: bool = True
    mpp: float | None = None
    origin: tuple[float, ...] = (0, 0)

    @classmethod
    def from_grid(cls, coords: Floats, in_pixels: bool = True) -> TileLayout:
        """Build a layout for a file that states no tile size. `in_pixels` describes the unit of `coords` (tiles, 2).

        The side length is the most frequent step between consecutive tiles of a grid row or column.
        """
        strides = []
        for axis, other_axis in ((0, 1), (1, 0)):
            order = np.lexsort((coords[:, axis], coords[:, other_axis]))
            steps = np.diff(coords[order], axis=0)
            is_along_axis = (steps[:, other_axis] == 0) & (steps[:, axis] > 0)
            strides.append(steps[is_along_axis, axis])
        sizes, counts = np.unique(np.concatenate(strides), return_counts=True)
        side = float(sizes[counts.argmax()]) if len(sizes) else _DEFAULT_TILE_SIDE
        return cls(coords, side, in_pixels)


@dataclass(frozen=True)
class BagImages:
    """JPEG images stored in a bag, so that a page can show the slide without the slide file.

    Attributes:
        thumbnail: An overview of the slide.
        extent: The thumbnail's x, y, width and height in level-0 pixels.
        tiles: Representative tiles.
        rows: Shape (len(tiles),). Those tiles' row indices in the bag.
    """

    thumbnail: bytes
    extent: tuple[float, float, float, float]
    tiles: list[bytes]
    rows: Ints


@dataclass(frozen=True)
class AugmentedViews:
    """The features of augmented copies of a sample of tiles.

    Attributes:
        features: Shape (sampled tiles, views, features).
        rows: Shape (sampled tiles,). Those tiles' row indices in the bag.
    """

    features: Floats
    rows: Ints


def _return_none() -> None:
    return None


@dataclass
class Bag:
    """An open feature file. It is valid only inside the `BagFile.open` block that created it.

    Attributes:
        path: The file's path.
        features: An array or on-disk dataset of shape (tiles, features), (1, tiles, features) or, for a slide-level
            vector, (features,).
        spec_fields: The extraction settings that the file states, under the keys of `FeatureSpec.to_json`.
        layout: Reads the tile layout without validating it; see `get_tile_layout`.
        read_views: Reads the augmented views, if any.
        read_images: Reads the stored images, if any.
        has_ink: Whether tiles were excluded because of pen ink.
        chunk_row_count: The number of rows per compressed chunk. Block reads are aligned to it.
        tile_weights: An array or on-disk dataset of shape (tiles,), if any; see `read_tile_weights`.
    """

    path: Path
    features: Any
    spec_fields: dict[str, Any] = field(default_factory=dict)
    layout: Callable[[], TileLayout | None] = _return_none
    read_views: Callable[[], AugmentedViews | None] = _return_none
    read_images: Callable[[], BagImages | None] = _return_none
    has_ink: bool = False
    chunk_row_count: int = 1
    tile_weights: Any = None

    def __post_init__(self) -> None:
        shape: tuple[int, ...] = self.features.shape
        has_batch_axis = len(shape) == 3 and shape[0] == 1
        if self.features.dtype.kind not in "fiu" or not (len(shape) in (1, 2) or has_batch_axis):
            raise EvoslideError(
                f"{self.path} holds {self.features.dtype} of shape {shape}. "
                f"Features must be numbers, with shape (tiles, features)."
            )
        self._is_slide_level = len(shape) == 1
        self._batch_index = (0,) if has_batch_axis else ()
        self.tile_count = 1 if self._is_slide_level else shape[-2]
        self.feature_count = shape[-1]
        if not self.tile_count or not self.feature_count:
            raise EvoslideError(f"{self.path} has no tiles: no tissue was found. Check the slide, or leave it out.")
        limits.require_within(
            self.path, self.feature_count, limits.MAX_FEATURES, "features", "Store an array of shape (tiles, features)."
        )
        limits.require_within(self.path, self.tile_count, limits.MAX_TILES, "tiles", "Use larger tiles.")

    @property
    def spec(self) -> FeatureSpec:
        """The extraction settings, as far as the file states them."""
        return FeatureSpec.from_json(self.spec_fields | {"width": self.feature_count})

    def read_rows(self, rows: slice | Ints) -> Floats:
        """Read `rows`, a slice or ascending row indices, as float32 of shape (rows, features)."""
        if self._is_slide_level:
            return np.asarray(self.features[:], np.float32)[None]
        if not isinstance(rows, slice) and self.tile_count <= 8 * len(rows):
            return self.read_rows(slice(None))[rows]  # one contiguous read is faster than many scattered ones
        return np.asarray(self.features[(*self._batch_index, rows)], np.float32)

    def iterate_blocks(self) -> Iterator[Floats]:
        """Yield all rows in order, as float32 blocks of shape (block rows, features)."""
        chunks_per_block = max(1, _BLOCK_VALUES // self.feature_count // self.chunk_row_count)
        block_size = chunks_per_block * self.chunk_row_count
        for start in range(0, self.tile_count, block_size):
            yield self.read_rows(slice(start, start + block_size))

    def read_tile_weights(self) -> Floats | None:
        """Return the tissue area that each row stands for (tiles,), or None if all rows count equally.

        The values are positive, in tile areas, and not normalised.
        """
        return None if self.tile_weights is None else np.asarray(self.tile_weights[:], np.float64)

    def compute_mean(self) -> tuple[Floats, int]:
        """Return the weighted float32 mean (features,) of the tiles whose values are all finite, and their count."""
        weights = self.read_tile_weights()
        total = np.zeros(self.feature_count)
        finite_count, total_weight, start = 0, 0.0, 0
        with np.errstate(invalid="ignore", over="ignore"):
            for block in self.iterate_blocks():
                block_weights = np.ones(len(block)) if weights is None else weights[start : start + len(block)]
                start += len(block)
                block_sum = block.sum(axis=0) if weights is None else np.einsum("i,ij->j", block_weights, block)
                if not np.isfinite(block_sum).all():  # a non-finite tile, or float32 overflow
                    is_finite = np.isfinite(block).all(axis=1)
                    block_weights = block_weights[is_finite]
                    block_sum = np.einsum("i,ij->j", block_weights, block[is_finite])
                total += block_sum
                total_weight += float(block_weights.sum())
                finite_count += len(block_weights)
        if not finite_count:
            raise EvoslideError(f"{self.path} has NaN or infinite values in every tile. Extract its features again.")
        return (total / total_weight).astype(np.float32), finite_count

    def map_tiles(self, function: Callable[[Floats], Floats]) -> tuple[Floats, Ints]:
        """Apply `function`, block by block, to the tiles whose values are all finite.

        Args:
            function: Maps an array (rows, features) to an array (rows, ...).

        Returns:
            The concatenated results (finite tiles, ...), and those tiles' row indices (finite tiles,).
        """
        results, finite_masks = [], []
        for block in self.iterate_blocks():
            is_finite = np.isfinite(block).all(axis=1)
            finite_masks.append(is_finite)
            results.append(function(block if is_finite.all() else block[is_finite]))
        return np.concatenate(results), np.flatnonzero(np.concatenate(finite_masks))

    def get_tile_layout(self) -> TileLayout | None:
        """Return the layout, or None unless it has exactly one coordinate pair per row.

        The counts differ when a slide-level file still contains its tiles' coordinates.
        """
        layout = self.layout()
        if layout is None or layout.coords.shape != (self.tile_count, 2):
            return None
        return layout
