"""The feature sets that OKEN's experiments compare: other backbones and scales, Vim, and an external cohort."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from evoslide.data.case_table import CaseTable, LabelledCaseTable
from evoslide.data.columns import SheetOptions
from evoslide.data.feature_loading import FeatureReader
from evoslide.data.ids import match_ids
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.data.overlap import find_overlap
from evoslide.data.source import Source, open_source
from evoslide.data.vector_source import ExpectedFeatures
from evoslide.experiments.oken_variants import EXTERNAL_SET, MAIN_SET, MPP_BY_MAGNIFICATION, VIM_SET
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.extractor import BagExtractor, ExtractionCallback
from evoslide.io.feature_spec import FeatureSpec
from evoslide.utils.errors import EvoslideError, format_list
from evoslide.utils.termination import create_temporary_directory


@dataclass
class FeatureSets:
    """The main cohort's cases under each set of features. Sets other than the main one are added on demand."""

    loader: CaseLoader  # of the main cohort
    cases: CaseTable  # all of the main cohort
    config: ExtractionConfig  # of the main set
    bag_directory: Path  # has a subdirectory for each set
    jobs: int
    on_extracted: ExtractionCallback
    cases_by_set: dict[str, dict[str, LabelledCaseTable]]  # by set, then organ
    extraction_errors: dict[str, str] = field(default_factory=dict)  # by set
    _configs: dict[str, ExtractionConfig] = field(default_factory=dict)  # of the sets that `extract_set` added

    def extract_set(self, name: str) -> None:
        """Extract the set `name`, "<encoder> <magnification>", if the input has slides and it was not yet tried.

        A failure is recorded in `extraction_errors`.
        """
        if not self.is_from_slides(name) or name in self.cases_by_set or name in self.extraction_errors:
            return
        encoder, magnification = name.split()
        mpp = MPP_BY_MAGNIFICATION[magnification]
        config = replace(self.config, encoder=encoder, mpp=mpp, tile_px=None, weights=None)
        try:
            self._add_set(name, self.loader.source, self._get_slide_ids(), config)
            self._configs[name] = config
        except EvoslideError as error:
            reason = str(error).splitlines()[0].rstrip(".")
            self.extraction_errors[name] = f"{name} ({reason})"

    def is_from_slides(self, name: str) -> bool:
        """Return whether the set `name` is extracted from the input's slides."""
        return self.loader.source.has_slides and name != VIM_SET

    def measure_extraction_seconds(self, name: str) -> float:
        """Return the time to extract the set `name` from the first slide, including loading the encoder."""
        config = replace(self._configs.get(name, self.config), views=0, scheduler=None)
        reader = FeatureReader(self.loader.source, self.loader.slide_mpps)
        with create_temporary_directory() as bag_directory:
            start = time.perf_counter()
            with BagExtractor(config, self.jobs) as extractor:
                reader.read(self._get_slide_ids()[:1], extractor, bag_directory)
            return time.perf_counter() - start

    def add_vim_set(self, path: Path) -> None:
        """Read the Vim features at `path`, which must cover every slide of the main set."""
        source, slide_ids = open_source(path), self._get_slide_ids()
        matches = match_ids(slide_ids, source.slide_ids)
        if missing_ids := [slide_id for slide_id, index in zip(slide_ids, matches, strict=True) if index < 0]:
            raise EvoslideError(
                f"{path} has no features for {format_list(missing_ids)}. Extract them, or leave those slides out."
            )
        self._add_set(VIM_SET, source, [source.slide_ids[index] for index in matches], ExtractionConfig())

    def add_external_set(self, source: Path, sheet: Path, sheet_options: SheetOptions, allow_overlap: bool) -> None:
        """Load the external cohort of `source` and `sheet`, which must have the main set's settings and labels."""

        def require_same_spec(spec: FeatureSpec) -> None:
            if differences := spec.list_differences(self.cases.features.spec):
                raise EvoslideError(
                    f"{source} has other extraction settings: {'; '.join(differences)}. Extract it with the same ones."
                )

        loader = CaseLoader(source, sheet, sheet_options, SlideScope.COHORT, self.config.encoder, self.bag_directory)
        loader.source = replace(loader.source, expected_features=ExpectedFeatures(self.cases.features.feature_names))
        with BagExtractor(self.config, self.jobs, self.on_extracted) as extractor:
            external_cases = loader.load(extractor, self.bag_directory / EXTERNAL_SET, require_same_spec)
        self._check_overlap(external_cases, allow_overlap)
        self.loader.warnings += [f"External cohort. {sentence}" for sentence in loader.roster.describe_exclusions()]
        self.cases_by_set[EXTERNAL_SET] = {
            organ: self._bind_main_task(organ, cases, sheet)
            for organ, cases in loader.create_tasks(external_cases).items()
        }

    def _get_slide_ids(self) -> list[str]:
        return [slide_id for cases in self.cases_by_set[MAIN_SET].values() for slide_id in cases.slide_ids.tolist()]

    def _add_set(self, name: str, source: Source, source_ids: list[str], config: ExtractionConfig) -> None:
        """Add the features of `source_ids`, the ids in `source` of all the main set's slides, so that scores pair."""
        reader = FeatureReader(source, self.loader.slide_mpps)
        with BagExtractor(config, self.jobs, self.on_extracted) as extractor:
            features = reader.read(source_ids, extractor, self.bag_directory / name.replace(" ", "-"))
        if reader.failures:
            raise EvoslideError(f"The set {name} needs every slide, but {format_list(reader.failures, 3)} failed.")
        if features.store is not None:  # tile samples are seeded by the main cohort's ids
            features.store.slide_ids = self._get_slide_ids()
        cases_by_organ, start = {}, 0
        for organ, cases in self.cases_by_set[MAIN_SET].items():
            cases_by_organ[organ] = replace(cases, features=features.take(np.arange(start, start + len(cases))))
            start += len(cases)
        self.cases_by_set[name] = cases_by_organ

    def _check_overlap(self, external_cases: CaseTable, allow_overlap: bool) -> None:
        is_shared = find_overlap(external_cases.identities, self.cases.identities)
        if is_shared.any():
            overlap = f"The external cohort overlaps this one: {format_list(external_cases.slide_ids[is_shared])}."
            if not allow_overlap:
                raise EvoslideError(f"{overlap} Leave those out, or pass --allow-overlap.")
            self.loader.warnings.append(overlap)

    def _bind_main_task(self, organ: str, cases: LabelledCaseTable, sheet: Path) -> LabelledCaseTable:
        """Return the external `cases` of `organ`, with their labels encoded by the main cohort's task."""
        main_cases = self.cases_by_set[MAIN_SET].get(organ)
        known_labels = main_cases.task.stratum_names if main_cases else ()
        if main_cases:
            cases = cases.normalize_targets(main_cases.task)
        unknown_labels = sorted(set(cases.labels.tolist()) - set(known_labels))
        if unknown_labels or main_cases is None:
            raise EvoslideError(
                f"{sheet} has labels that the cohort lacks: {format_list(unknown_labels)}. Use `evoslide evaluate`."
            )
        return cases.bind_task(main_cases.task)
