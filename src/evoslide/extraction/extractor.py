"""The entry point of extraction for other packages. It imports and starts the engine only when a slide needs it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from evoslide import progress
from evoslide.extraction.config import ExtractionConfig
from evoslide.utils.errors import pluralize

if TYPE_CHECKING:
    from evoslide.extraction.engine import ExtractionEngine
    from evoslide.extraction.slide_extraction import SlideResult

type ExtractionCallback = Callable[[ExtractionEngine, Path, list[SlideResult]], None]


def extract_bags(
    engine: ExtractionEngine,
    slides: Mapping[str, Path],
    output_directories: Sequence[Path],
    slide_mpps: Mapping[str, float],
    dry_run: bool,
) -> list[list[SlideResult]]:
    """Do `BagExtractor.extract` for each of the engine's encoders, into its entry of `output_directories`."""
    from evoslide.extraction.batch import embed_slides
    from evoslide.extraction.existing_bags import require_replaceable
    from evoslide.extraction.slide_extraction import SlideJob
    from evoslide.slides.annotations import require_file_per_slide
    from evoslide.slides.scale import ScaleOverride

    all_jobs = []
    for index, (setup, directory) in enumerate(zip(engine.setups, output_directories, strict=True)):
        if setup.config.outlines:
            require_file_per_slide(setup.config.outlines, len(slides))
        slide_jobs = []
        for slide_id, path in sorted(slides.items()):
            scale = ScaleOverride(setup.config.slide_mpp, slide_mpps.get(slide_id))
            slide_jobs.append(SlideJob(slide_id, path, directory / f"{slide_id}.h5", scale, index))
        require_replaceable(slide_jobs, setup.spec, setup.config)
        progress.log_message(f"{pluralize(len(slide_jobs), 'slide')}: {setup.spec}.")
        all_jobs += slide_jobs
    results = embed_slides(engine, all_jobs, dry_run)
    return [[result for result in results if result.job.encoder_index == index] for index in range(len(engine.setups))]


class BagExtractor:
    """Writes slides' bags. The encoder and the reader processes are kept across calls, until `close`.

    `on_extracted(engine, output_directory, results)` is called after each batch of slides.
    """

    def __init__(
        self, config: ExtractionConfig, jobs: int | None, on_extracted: ExtractionCallback | None = None
    ) -> None:
        self.config = config
        self._jobs = jobs
        self._on_extracted = on_extracted
        self._engine: ExtractionEngine | None = None

    @property
    def engine(self) -> ExtractionEngine:
        if self._engine is None:
            from evoslide.extraction.engine import ExtractionEngine

            self._engine = ExtractionEngine(self.config, self._jobs)
        return self._engine

    def extract(
        self, slides: Mapping[str, Path], output_directory: Path, slide_mpps: Mapping[str, float], dry_run: bool = False
    ) -> list[SlideResult]:
        """Write `output_directory/<slide id>.h5` for each of `slides`. Returns the results, sorted by slide id.

        `slide_mpps` holds the sheet's microns per pixel, by slide id. With `dry_run`, tiles are only counted.
        """
        [results] = extract_bags(self.engine, slides, [output_directory], slide_mpps, dry_run)
        if self._on_extracted and not dry_run:
            self._on_extracted(self.engine, output_directory, results)
        return results

    def close(self) -> None:
        """Stop the reader processes and release the encoder."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
