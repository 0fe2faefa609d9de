"""A loaded model with its encoder and slide readers, kept across queries."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from evoslide import progress
from evoslide.data.case_table import CaseTable
from evoslide.data.loader import CaseLoader
from evoslide.data.vector_source import ExpectedFeatures
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.extractor import BagExtractor, ExtractionCallback
from evoslide.inference.model import Model
from evoslide.utils.arrays import Floats
from evoslide.utils.errors import EvoslideError
from evoslide.utils.termination import create_temporary_directory

if TYPE_CHECKING:
    from evoslide.extraction.reader_process import ReaderProcess


class InferenceSession:
    """Loads new cases as `model` needs them. The encoder and the readers start on first use, and last until `close`.

    `config` holds the user's extraction options, and `on_extracted` is passed to the `BagExtractor`.
    """

    def __init__(
        self, model: Model, config: ExtractionConfig, jobs: int | None, on_extracted: ExtractionCallback | None = None
    ) -> None:
        self.model = model
        self._config = config
        self._extractor = BagExtractor(config.inherit(model.spec), jobs, on_extracted)
        self._reader: ReaderProcess | None = None

    def assign_organs(self, loader: CaseLoader, organ: str | None) -> None:
        """Give each slide of `loader` one of the model's organs: `organ`, or else the sheet's."""

        def resolve_organ(sheet_organ: str) -> str:
            sheet_organ = sheet_organ if loader.has_organ_column else ""
            resolved = self.model.resolve_organ(organ or sheet_organ)
            if organ and sheet_organ and sheet_organ.casefold() != organ.strip().casefold():
                raise EvoslideError(
                    f"--organ is {organ}, and {loader.sheet.path} says {sheet_organ}. Give only one of them."
                )
            return resolved

        loader.rename_organs(resolve_organ)

    def load_cases(self, loader: CaseLoader, bag_directory: Path) -> CaseTable:
        """Read the features of `loader`, extracting images into `bag_directory`. Other settings are refused."""
        source, spec = loader.source, self.model.spec
        if source.has_slides and spec.weights is None and self._config.encoder is None:
            raise EvoslideError(
                f"The model was fitted on imported features ({spec}), and {source.path} holds slides. "
                "Extract their features in the same way, and give those."
            )
        loader.source = replace(source, expected_features=ExpectedFeatures(self.model.feature_names))
        return loader.load(self._extractor, bag_directory, partial(self.model.require_spec, source_path=source.path))

    @contextmanager
    def open_cases(self, loader: CaseLoader, organ: str | None) -> Iterator[CaseTable]:
        """Assign organs and load the cases of `loader`. The bags of images are deleted when the block ends."""
        self.assign_organs(loader, organ)
        with create_temporary_directory() as bag_directory:
            cases = self.load_cases(loader, bag_directory)
            for warning in loader.warnings:
                progress.log_message(warning)
            yield cases

    def read_tile_images(self, slide_path: Path, coords: Floats, side: float) -> list[bytes]:
        """Return small JPEGs of the squares at `coords` (tiles, 2) with `side`, all in level-0 pixels."""
        from evoslide.extraction.reader_process import ReaderProcess
        from evoslide.extraction.reading import read_tile_jpegs

        self._reader = self._reader or ReaderProcess()
        return self._reader.call(read_tile_jpegs, slide_path, (coords, side), self._config.read_timeout)

    def close(self) -> None:
        self._extractor.close()
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
