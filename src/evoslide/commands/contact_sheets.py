"""The contact sheet that accompanies every directory of bags that a command keeps."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evoslide.extraction.engine import ExtractionEngine
    from evoslide.extraction.slide_extraction import SlideResult


def save_contact_sheet(
    engine: ExtractionEngine, bag_directory: Path, results: list[SlideResult], shard: str | None = None
) -> None:
    """Write the contact sheet of `results`, unless no slide has an image. This is an `ExtractionCallback`."""
    from evoslide.report.contact_sheet import write_contact_sheet

    if any(result.tile_count or result.thumbnail for result in results):
        name = f"contact_sheet_{shard.replace('/', '_of_')}.html" if shard else "contact_sheet.html"
        spec = engine.setups[results[0].job.encoder_index].spec
        write_contact_sheet(bag_directory / name, results, spec, engine.jobs)
