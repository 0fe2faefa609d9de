"""A model's contents, and their layout in a file of the current format version.

The header lists the organs. The arrays of the organ at index i are named `i/predictor/...`, `i/novelty/...`,
`i/archive/...` and `i/removed/...`. An organ has at most one predictor, whose pooling and code are also its search
space's. An organ without one pools by the mean, and has `i/code/...`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from evoslide.data.overlap import CaseIdentities
from evoslide.inference.migrations import migrate_organ
from evoslide.inference.out_of_distribution import OutOfDistributionDetector
from evoslide.io import container
from evoslide.io.feature_spec import FeatureSpec
from evoslide.pooling.mean import MeanPooling
from evoslide.reduction.code import Code
from evoslide.retrieval.archive import Archive
from evoslide.retrieval.case_store import CaseStore
from evoslide.retrieval.search_space import SearchSpace
from evoslide.training.predictor import Predictor
from evoslide.utils.arrays import ArrayDict, flatten_arrays, select_prefix

CONTAINER_KIND = "model"
MODEL_FILENAME = "model.evoslide"


def get_model_path(path: str | Path) -> Path:
    """Return the model file that `path`, a file or a study directory, refers to."""
    return Path(path, MODEL_FILENAME) if Path(path).is_dir() else Path(path)


@dataclass
class ModelMetadata:
    training_options: dict[str, Any] | None = None  # from `TrainingOptions.to_json`
    study_key: str | None = None  # the digests of the study's settings and inputs
    removed_count: int = 0  # cases that `remove` took out
    is_shareable: bool = False

    def to_json(self) -> dict[str, Any]:
        optional = {"study": self.study_key, "removed": self.removed_count, "shareable": self.is_shareable}
        return {"settings": self.training_options} | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> ModelMetadata:
        return cls(
            stored.get("settings"), stored.get("study"), stored.get("removed", 0), stored.get("shareable", False)
        )


@dataclass(repr=False)
class ModelContents:
    spec: FeatureSpec
    predictors: dict[tuple[str, str], Predictor]  # by organ and target
    detectors: dict[str, OutOfDistributionDetector]  # by organ
    archive: Archive  # with a search space for each organ
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    # The columns of a table of vectors, in the model's order. Empty if they had no names; None if not recorded.
    feature_names: tuple[str, ...] | None = ()
    _container: container.Container | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a model. The archive's arrays are read when they are first used.

        Parameters
        ----------
        path : str or Path
            A model file, or the study directory that holds `model.evoslide`.
        """
        stored = container.Container(get_model_path(path), CONTAINER_KIND)

        predictors, detectors, spaces = {}, {}, {}
        for index, entry in enumerate(stored.metadata["organs"]):
            organ = entry["name"]
            predictor, spaces[organ] = _load_organ(stored, index, entry["predictor"])
            if predictor:
                predictors[organ, predictor.task.target] = predictor
            detectors[organ] = OutOfDistributionDetector.from_arrays(select_prefix(stored, f"{index}/novelty"))
        spec = FeatureSpec.from_json(stored.metadata["recipe"])
        metadata = ModelMetadata.from_json(stored.metadata["notes"])
        names = stored.metadata.get("feature_names")
        return cls(
            spec, predictors, detectors, Archive(spaces), metadata, names if names is None else tuple(names), stored
        )

    def close(self) -> None:
        """Release the model's file. Arrays of the archive that have not been read are unavailable afterwards."""
        if self._container is not None:
            self._container.close()

    def save(self, path: str | Path) -> None:
        """Write the model atomically.

        Parameters
        ----------
        path : str or Path
            The file to write or replace.
        """
        predictors = {organ: predictor for (organ, _), predictor in self.predictors.items()}
        assert len(predictors) == len(self.predictors), "the format holds at most one target for each organ"
        entries = []
        arrays: ArrayDict = {}
        for index, (organ, space) in enumerate(self.archive.spaces.items()):
            predictor = predictors.get(organ)
            entries.append({"name": organ, "predictor": predictor.to_json() if predictor else None})
            organ_arrays = flatten_arrays(
                predictor=predictor.to_arrays() if predictor else {},
                code={} if predictor else space.code.to_arrays(),
                novelty=self.detectors[organ].to_arrays(),
                archive=space.cases.to_arrays(),
                removed=space.removed.to_arrays(),
            )
            arrays |= {f"{index}/{name}": array for name, array in organ_arrays.items()}
        header = {
            "recipe": self.spec.to_json(),
            "feature_names": self.feature_names,
            "organs": entries,
            "notes": self.metadata.to_json(),
        }
        if self._container is not None and self._container.path.resolve() == Path(path).resolve():
            self.close()  # every array has been read, and Windows cannot replace a mapped file
        container.write_container(Path(path), CONTAINER_KIND, header, arrays)


def _load_organ(
    stored: container.Container, index: int, entry: Mapping[str, Any] | None
) -> tuple[Predictor | None, SearchSpace]:
    """Load the organ at `index`, whose predictor has the header `entry`."""
    load_array = migrate_organ(lambda name: stored[f"{index}/{name}"], stored.version)
    cases = CaseStore(lambda name: load_array(f"archive/{name}"))
    removed = CaseIdentities(
        *(load_array(f"removed/{name}") for name in ("slide_keys", "patient_keys", "fingerprints"))
    )
    if entry is None:
        code = Code.from_arrays(select_prefix(stored, f"{index}/code"))
        return None, SearchSpace(MeanPooling(), code, cases, removed)
    predictor = Predictor.from_stored(entry, select_prefix(stored, f"{index}/predictor"))
    return predictor, SearchSpace(predictor.pooling, predictor.code, cases, removed)
