"""Reading the features of a source's slides, extracting them first where the source holds images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from evoslide.data.source import Source
from evoslide.encoders.catalogue import find_spec
from evoslide.extraction.extractor import BagExtractor
from evoslide.io.bag_file import BagFile
from evoslide.io.bag_store import BagStore
from evoslide.io.bag_summaries import BagSummary, summarize_bags
from evoslide.io.encoder_names import is_same_encoder
from evoslide.io.feature_spec import FeatureSpec
from evoslide.io.slide_features import SlideFeatures
from evoslide.utils import limits
from evoslide.utils.errors import EvoslideError, format_list, pluralize

type SpecCheck = Callable[[FeatureSpec], None]

MAX_LISTED_FAILURES = 20


def format_failures(failures: Mapping[str, str]) -> str:
    """List the first reasons of `failures`, each on a new line."""
    return "".join(f"\n{reason}" for reason in list(failures.values())[:MAX_LISTED_FAILURES])


@dataclass
class FeatureReader:
    """Reads one source. A slide that cannot be used is entered in `failures`, and the others are still read."""

    source: Source
    slide_mpps: Mapping[str, float] = field(default_factory=dict)  # from the sheet, by slide id
    failures: dict[str, str] = field(default_factory=dict)  # the reason, by slide id
    warnings: list[str] = field(default_factory=list)
    inked_slide_ids: list[str] = field(default_factory=list)  # slides that lost tiles to pen ink

    def read(
        self, slide_ids: list[str], extractor: BagExtractor, bag_directory: Path, check_spec: SpecCheck | None = None
    ) -> SlideFeatures:
        """Return the features of those of `slide_ids` that do not fail, in the same order.

        Images are extracted into `bag_directory`. `check_spec` may refuse the extraction settings by raising; for
        images it is called before any is read.
        """
        expected = self.source.expected_features
        if self.source.table is not None:
            features = self.source.table.read(slide_ids, expected)
        else:
            if expected:
                expected.require_positional(self.source.path)
            files = self._get_files(slide_ids)
            if self.source.has_slides and files:
                if check_spec:
                    check_spec(extractor.engine.spec)
                files = self._extract_bags(files, extractor, bag_directory)
            features = self._read_bags(files)
        features = self._drop_invalid(features, [slide_id for slide_id in slide_ids if slide_id not in self.failures])
        if check_spec:
            check_spec(features.spec)
        return features

    def _get_files(self, slide_ids: list[str]) -> dict[str, Path]:
        discovered, files = self.source.discovered, {}
        for slide_id in slide_ids:
            if slide_id in discovered.unreadable:
                _, self.failures[slide_id] = discovered.unreadable[slide_id]
            else:
                files[slide_id] = discovered.files[slide_id]
        return files

    def _extract_bags(self, slides: dict[str, Path], extractor: BagExtractor, bag_directory: Path) -> dict[str, Path]:
        bag_paths, slide_warnings = {}, []
        for result in extractor.extract(slides, bag_directory, self.slide_mpps):
            if result.status == "failed":
                self.failures[result.job.slide_id] = result.warnings[0]
                continue
            bag_paths[result.job.slide_id] = result.job.bag_path
            if result.warnings:
                slide_warnings.append(f"{result.job.slide_id} ({result.warnings[0]})")
        if slide_warnings:
            slide_count = pluralize(len(slide_warnings), "slide")
            self.warnings.append(f"Extraction warnings for {slide_count}: {format_list(slide_warnings, 3)}.")
        return {slide_id: bag_paths[slide_id] for slide_id in slides if slide_id in bag_paths}

    def _read_bags(self, paths: dict[str, Path]) -> SlideFeatures:
        files = {slide_id: BagFile(path, self.source.encoder) for slide_id, path in paths.items()}
        summaries: dict[str, BagSummary] = {}
        for slide_id, result in zip(files, summarize_bags(list(files.values())), strict=True):
            if isinstance(result, BagSummary):
                summaries[slide_id] = result
            else:
                self.failures[slide_id] = str(result)
        if not summaries:
            raise self._create_empty_error()
        spec = self._merge_specs(summaries, paths)
        if not self.source.has_slides and any(path.suffix != ".zarr" for path in paths.values()):
            self._require_requested_encoder(spec)  # a Zarr store's reader has selected its table by that name
        self.inked_slide_ids = [slide_id for slide_id, summary in summaries.items() if summary.has_ink]
        if incomplete := [slide_id for slide_id, summary in summaries.items() if summary.dropped_tile_count]:
            self.warnings.append(f"Tiles with NaN or infinite values were left out of {format_list(incomplete)}.")
        means = np.stack([summary.mean for summary in summaries.values()])
        tile_counts = np.array([summary.tile_count for summary in summaries.values()])
        features = SlideFeatures(means, spec, tile_counts)
        if tile_counts.max() == 1 and not spec.weights:  # imported files of one vector each
            return features
        store = BagStore(list(summaries), [files[slide_id] for slide_id in summaries], means, tile_counts)
        return replace(features, store=store, store_indices=np.arange(len(summaries)))

    def _require_requested_encoder(self, spec: FeatureSpec) -> None:
        """Refuse feature files that name another encoder than `--encoder` does."""
        requested = self.source.encoder
        if not requested or not spec.encoder:
            return
        catalogue_spec = find_spec(requested)
        spellings = {requested.removeprefix("hf-hub:").removeprefix("slide_"), Path(requested).name}
        spellings.add(catalogue_spec.name if catalogue_spec else requested)
        if not any(is_same_encoder(spelling, spec.encoder) for spelling in spellings):
            raise EvoslideError(
                f"--encoder is {requested}, but {self.source.path} holds features of {spec.encoder}. "
                f"Give the features of {requested}, or leave out --encoder."
            )

    def _merge_specs(self, summaries: dict[str, BagSummary], paths: Mapping[str, Path]) -> FeatureSpec:
        """Combine what the files state about their extraction settings. Files that disagree are refused."""
        example_paths = {summary.spec: paths[slide_id] for slide_id, summary in reversed(summaries.items())}
        merged = next(iter(summaries.values())).spec
        for spec, path in example_paths.items():
            for other_spec, other_path in example_paths.items():
                if differences := other_spec.list_differences(spec):
                    raise EvoslideError(
                        f"{self.source.path} mixes extraction settings: {other_path.name} and {path.name} have "
                        f"{'; '.join(differences)}. Give a directory of features that were extracted alike."
                    )
            merged = merged.fill_missing(spec)
        return merged

    def _drop_invalid(self, features: SlideFeatures, slide_ids: list[str]) -> SlideFeatures:
        magnitudes = np.maximum(features.means.max(axis=1), -features.means.min(axis=1))
        is_valid = magnitudes < limits.MAX_FEATURE_VALUE  # False for NaN
        if is_valid.all():
            return features
        for index in np.flatnonzero(~is_valid):
            self.failures[slide_ids[index]] = (
                f"{self.source.path}: {slide_ids[index]} has values that are blank, NaN or beyond "
                f"{limits.MAX_FEATURE_VALUE:g}. Correct them, or remove the slide."
            )
        if not is_valid.any():
            raise self._create_empty_error()
        return features.take(is_valid)

    def _create_empty_error(self) -> EvoslideError:
        return EvoslideError(f"Nothing in {self.source.path} could be used.{format_failures(self.failures)}")
