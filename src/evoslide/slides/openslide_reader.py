"""Every format that OpenSlide opens."""

from pathlib import Path

import openslide

from evoslide.slides.companions import require_data_directory
from evoslide.slides.description import Scene
from evoslide.slides.reader import DamagedRegionError, SlideReader, composite_on_white
from evoslide.utils.arrays import Pixels


class OpenSlideReader(SlideReader):
    backend = "openslide"

    def __init__(self, path: Path) -> None:
        self._slide = openslide.OpenSlide(path)
        super().__init__(path, self._describe_scene())

    def _describe_scene(self) -> Scene:
        properties = {name.removeprefix("openslide."): value for name, value in self._slide.properties.items()}
        mpp = bounds = None
        if "mpp-x" in properties:
            mpp = float(properties["mpp-x"]), float(properties.get("mpp-y", properties["mpp-x"]))
        if "bounds-width" in properties:
            x, y, width, height = (int(properties[f"bounds-{name}"]) for name in ("x", "y", "width", "height"))
            bounds = x, y, width, height
        power = float(properties.get("objective-power", 0)) or None
        level_sizes = list(self._slide.level_dimensions)
        return Scene(lambda _: self, level_sizes, self._slide.level_downsamples, mpp, power, bounds)

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        downsample = self.get_downsample(level)
        try:
            image = self._slide.read_region((round(x * downsample), round(y * downsample)), level, (width, height))
        except openslide.OpenSlideError as error:
            self._slide = openslide.OpenSlide(self.path)  # after one error, a handle fails every read
            raise DamagedRegionError(str(error)) from error
        return composite_on_white(image)


def open_reader(path: Path) -> SlideReader | None:
    """Open `path` if OpenSlide recognises its format."""
    require_data_directory(path)
    return OpenSlideReader(path) if openslide.OpenSlide.detect_format(path) else None
