"""A command's output directory.

Matching results are resumed, and others are replaced only with --overwrite. The manifest lists the files that
evoslide wrote, and no other file is ever replaced or deleted.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import evoslide
from evoslide import progress
from evoslide.commands.manifest import Manifest
from evoslide.data.discovery import STUDY_MANIFEST
from evoslide.inference.model import Model
from evoslide.inference.model_file import MODEL_FILENAME
from evoslide.io.feature_spec import FeatureSpec
from evoslide.retrieval.case_store import Origin
from evoslide.utils.errors import EvoslideError, format_list, pluralize

# Release 0.1.0 listed no files. It wrote each figure and each experiment's table as one of these pairs.
LEGACY_SUFFIX_PAIRS = ({".svg", ".csv"}, {".tex", ".csv"})


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    command: str
    filenames: Sequence[str]  # that the command always writes; the last one marks finished results
    overwrite: bool
    optional_filenames: Sequence[str] = ()  # that it may write, apart from figures and experiments' tables

    @property
    def manifest_path(self) -> Path:
        return self.path / STUDY_MANIFEST

    @property
    def model_path(self) -> Path:
        return self.path / MODEL_FILENAME

    @property
    def bag_directory(self) -> Path:
        return self.path / "features"

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / ".evoslide-checkpoints"

    def _list_existing(self) -> list[str]:
        names = (*self.filenames, *self.optional_filenames)
        return [name for name in names if (self.path / name).exists(follow_symlinks=False)]

    def _list_owned(self, manifest: Manifest | None) -> frozenset[str]:
        """Return the files that evoslide wrote, according to `manifest`."""
        if manifest is None:
            return frozenset()
        if manifest.files is None:
            return frozenset([*self.filenames, *self.optional_filenames])
        return manifest.files

    def require_writable(
        self,
        settings_key: str | None,
        inputs_key: str | None = None,
        input_paths: Sequence[Path] = (),
        slides_key: str | None = None,
    ) -> None:
        """Refuse a directory whose files would be lost, or that holds one of `input_paths`. A None key matches any."""
        if self.path.exists() and not self.path.is_dir():
            raise EvoslideError(f"{self.path} is a file. Give -o a directory.")
        manifest, existing = Manifest.read(self.manifest_path), self._list_existing()
        for path in (self.path / name for name in existing):
            if path.exists() and any(source.exists() and source.samefile(path) for source in input_paths):
                raise EvoslideError(f"{path} is an input, and would be overwritten. Give -o another directory.")
        if manifest and manifest.command != self.command and any(self.path.glob("*.html")):
            raise EvoslideError(
                f"{self.path} holds the results of `evoslide {manifest.command}`. Give -o another directory."
            )
        if foreign := [name for name in existing if name not in self._list_owned(manifest)]:
            raise EvoslideError(
                f"{self.path} already has {format_list(foreign)}, which {STUDY_MANIFEST} does not list as evoslide's. "
                "Give -o another directory, or move those files."
            )
        if self.overwrite or not existing or manifest is None:
            return
        if settings_key not in (None, manifest.settings_key):
            raise self._create_conflict_error("other settings")
        has_other_slides = manifest.slides_key is not None and slides_key not in (None, manifest.slides_key)
        if inputs_key not in (None, manifest.inputs_key) or has_other_slides:
            raise self._create_conflict_error("other inputs")
        if manifest.version != evoslide.__version__ and not self._is_finished() and self.model_path.exists():
            raise self._create_conflict_error("a model from another release of evoslide")

    def _is_finished(self) -> bool:
        return all((self.path / name).exists() for name in self.filenames)

    def require_same_spec(self, spec: FeatureSpec) -> None:
        """Refuse other extraction settings than the existing model's, before any slide is read."""
        if not self.overwrite and self.model_path.exists() and spec.list_differences(Model.load(self.path).spec):
            raise self._create_conflict_error("other inputs")

    def _create_conflict_error(self, difference: str) -> EvoslideError:
        return EvoslideError(
            f"{self.path} holds a study with {difference}. Give -o another directory, or pass --overwrite to "
            f"replace it.{self.describe_archive_edits()}"
        )

    def describe_archive_edits(self) -> str:
        """Return a sentence, after a space, on what `add` and `remove` changed in the existing model; or nothing."""
        try:
            model = Model.load(self.model_path)
            added_ids = model.archive.list_slide_ids(Origin.ADDED)
        except EvoslideError:
            return ""
        edits = []
        if added_ids:
            edits.append(f"{pluralize(len(added_ids), 'added slide')} ({format_list(added_ids)})")
        if model.metadata.removed_count:
            edits.append(pluralize(model.metadata.removed_count, "removal"))
        return f" That loses these archive edits: {' and '.join(edits)}." if edits else ""

    def claim(self, settings_key: str, inputs_key: str, slides_key: str | None = None) -> bool:
        """Write the manifest and delete outdated results. Returns True if the directory already holds all results.

        The caller holds the lock of `manifest_path`.
        """
        self.require_writable(settings_key, inputs_key)
        previous = Manifest.read(self.manifest_path)
        keys = self.command, settings_key, inputs_key
        if previous is None or (previous.command, previous.settings_key, previous.inputs_key) != keys:
            self.delete_checkpoints()
        elif not self.overwrite and previous.version == evoslide.__version__:
            return self._is_finished()
        elif not self.overwrite and self._is_finished() and self.model_path.exists():
            progress.log_message("Another release of evoslide made these results. --overwrite computes them again.")
            return True
        for name in self.filenames:
            if name != MODEL_FILENAME:  # the old model stays until the new one replaces it
                (self.path / name).unlink(missing_ok=True)
        files = self._list_owned(previous) | self._list_legacy_pairs(previous) | set(self.filenames)
        Manifest(*keys, slides_key, files=files).write(self.manifest_path)
        return False

    def _list_legacy_pairs(self, manifest: Manifest | None) -> set[str]:
        """Return the figures and tables of a directory that release 0.1.0 wrote."""
        if manifest is None or manifest.files is not None:
            return set()
        from evoslide.experiments.document import list_file_stems
        from evoslide.report.study import CHART_NAMES

        stems = [f"figures/{name}" for name in (*CHART_NAMES, *list_file_stems())] + list_file_stems()
        pairs = [{stem + suffix for suffix in suffixes} for stem in stems for suffixes in LEGACY_SUFFIX_PAIRS]
        return {name for pair in pairs if all((self.path / name).is_file() for name in pair) for name in pair}

    @contextmanager
    def write_results(self) -> Iterator[Path]:
        """Yield an empty directory for the results, and move them here if the block ends without an exception.

        Earlier results are deleted. A figure or table whose name is taken by another's file is left out. Requires
        `claim`.
        """
        staging_directory = self.path / ".evoslide-staging"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            yield staging_directory
            self._publish(staging_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _publish(self, staging_directory: Path) -> None:
        manifest = Manifest.read(self.manifest_path)
        assert manifest is not None
        owned = self._list_owned(manifest)
        staged = {path.relative_to(staging_directory).as_posix() for path in staging_directory.rglob("*.*")}
        foreign = {name for name in staged - owned if self._is_occupied(name)}
        if foreign:
            progress.log_message(f"Kept, since evoslide did not write them: {format_list(sorted(foreign))}.")
        published = (staged - foreign) | set(self.filenames)
        # A file is listed before it is moved in and until it is deleted, so that a kill leaves none unlisted.
        replace(manifest, files=owned | published).write(self.manifest_path)
        for name in owned - published:
            (self.path / name).unlink(missing_ok=True)
        replace(manifest, files=frozenset(published)).write(self.manifest_path)
        for name in sorted(staged - foreign, key=lambda name: name == self.filenames[-1]):
            source, destination = staging_directory / name, self.path / name
            destination.parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.copymode(destination, source)
            source.replace(destination)

    def _is_occupied(self, name: str) -> bool:
        path = self.path / name
        return path.exists(follow_symlinks=False) or path.parent.is_file()

    def delete_checkpoints(self) -> None:
        shutil.rmtree(self.checkpoint_directory, ignore_errors=True)
