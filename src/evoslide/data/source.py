"""A command's INPUT: slides, feature files or a table of vectors, listed by slide id."""

from dataclasses import dataclass, field
from pathlib import Path

from evoslide.data.columns import SheetOptions
from evoslide.data.discovery import DiscoveredFiles, discover_files
from evoslide.data.vector_source import ExpectedFeatures, VectorSource
from evoslide.io.slide2vec_dialect import read_metadata
from evoslide.utils.arrays import Floats

TABLE_SUFFIXES = (".npz", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")


@dataclass(frozen=True)
class Source:
    path: Path
    slide_ids: list[str]
    discovered: DiscoveredFiles = field(default_factory=DiscoveredFiles)  # empty for a table
    table: VectorSource | None = None
    encoder: str | None = None  # the encoder to read from files that hold several
    expected_features: ExpectedFeatures | None = None  # if the features are for a model that exists

    @property
    def vectors(self) -> Floats | None:
        """A table's features (slides, features), in the order of `slide_ids`."""
        return self.table.read(self.slide_ids, self.expected_features).means if self.table else None

    @property
    def has_slides(self) -> bool:
        """Whether the files are images, which need extraction."""
        return self.discovered.are_slides


def open_source(
    path: Path,
    encoder: str | None = None,
    sheet_options: SheetOptions | None = None,
    sheet_path: Path | None = None,
    output_directory: Path | None = None,
) -> Source:
    """List the slides at `path`. A table of vectors is read whole; no bag or image is opened.

    The sheet's columns are never taken for a table's features, and `output_directory` is not searched.
    """
    is_table = path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
    if not is_table or (path.suffix.lower() == ".npz" and read_metadata(path)):  # slide2vec's holds one slide
        discovered = discover_files(path, encoder=encoder, excluded_directory=output_directory)
        return Source(path, sorted([*discovered.files, *discovered.unreadable]), discovered, encoder=encoder)
    table = VectorSource(path, sheet_options or SheetOptions(), sheet_path)
    return Source(path, table.slide_ids, table=table)
