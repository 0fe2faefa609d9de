"""The model: extraction settings, a predictor for each organ and target, and an archive."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoslide import progress
from evoslide.data.case_table import DEFAULT_ORGAN, CaseTable
from evoslide.data.ids import suggest_matches
from evoslide.heads.head import Head
from evoslide.heads.inputs import HeadConfig, HeadTrainingData
from evoslide.inference.bag_prediction import BagPrediction, open_bag, predict_bag
from evoslide.inference.model_file import ModelContents, ModelMetadata, get_model_path
from evoslide.inference.out_of_distribution import OutOfDistributionDetector
from evoslide.inference.sharing import create_shareable_organ
from evoslide.io import feature_columns
from evoslide.io.feature_spec import FeatureSpec
from evoslide.io.slide_features import SlideFeatures
from evoslide.pooling.mean import MeanPooling
from evoslide.reduction.code import Code
from evoslide.retrieval.archive import AddResult, Archive
from evoslide.retrieval.case_store import CaseStore, Origin
from evoslide.retrieval.search_space import SearchSpace
from evoslide.tasks.task import LABEL_TARGET
from evoslide.training.predictor import Predictor, get_head_input
from evoslide.utils.arrays import Floats
from evoslide.utils.errors import EvoslideError, format_list, pluralize
from evoslide.utils.files import lock_file
from evoslide.utils.workers import limit_blas_threads

UNLABELLED_CODE_SIZE = 16
# Multiples of the out-of-distribution threshold beyond which `add` refuses a slide.
MAX_ADDED_DISTANCE = 10
MAX_ADDED_DISTANCE_SAME_WEIGHTS = 100  # the encoder is known to be the model's


class Model(ModelContents):
    """What `fit` writes to `model.evoslide`. Load it with `Model.load`.

    In each method, `organ` names one of the model's `organs`, in any letter case. A model with one needs none.
    If it was fitted on a table, `vectors` is a DataFrame with those columns, or an array in the order of
    `feature_names`.
    """

    @classmethod
    def from_predictors(cls, predictors: Mapping[str, Predictor], cases: CaseTable, metadata: ModelMetadata) -> Model:
        """Assemble a model from each organ's final predictor, and archive `cases`.

        An organ without a predictor, which has no labels, is searched by its principal components.
        """
        model = cls(cases.features.spec, {}, {}, Archive({}), metadata, cases.features.feature_names)
        bag_count = len(cases) if cases.features.has_tiles else 0
        with limit_blas_threads(), progress.track_progress("Archiving", bag_count) as on_progress:
            for organ, organ_cases in cases.split_by_organ():
                if predictor := predictors.get(organ):
                    model.predictors[organ, predictor.task.target] = predictor
                    is_labelled = organ_cases.target_values[predictor.task.target] != ""
                    pooling, code, reference = predictor.pooling, predictor.code, organ_cases.filter(is_labelled)
                else:
                    is_labelled = np.zeros(len(organ_cases), bool)
                    pooling, code, reference = MeanPooling(), _fit_unlabelled_code(organ_cases), organ_cases
                origins = np.where(is_labelled, Origin.TRAINING, Origin.UNLABELLED)
                model.detectors[organ] = OutOfDistributionDetector.fit(reference.features.means, reference.groups)
                model.archive.spaces[organ] = SearchSpace.from_cases(pooling, code, organ_cases, origins, on_progress)
        return model

    @classmethod
    @contextmanager
    def edit(cls, path: str | Path) -> Iterator[Model]:
        """Load the model at `path` under a lock, and save it if the block ends without an exception."""
        cls.load(path).close()  # a wrong path must not leave a lock file
        model_path = get_model_path(path).resolve()
        with lock_file(model_path):
            model = cls.load(model_path)
            yield model
            model.save(model_path)

    def __repr__(self) -> str:
        return f"Model({self.spec}; organs: {format_list(self.organs)}; {pluralize(len(self.archive), 'case')})"

    @property
    def organs(self) -> tuple[str, ...]:
        """The organs' names. A model that was fitted without an organ column has one, `all`."""
        return tuple(self.archive.spaces)

    def resolve_organ(self, organ: str | None = None) -> str:
        """Return the model's spelling of `organ`."""
        spellings = {name.casefold(): name for name in self.organs}
        if len(spellings) == 1 and (not organ or DEFAULT_ORGAN in spellings):
            return self.organs[0]
        if not organ or organ.strip().casefold() not in spellings:
            cause = f"has no organ {organ!r}" if organ else "has several organs"
            raise EvoslideError(
                f"The model {cause}. Give --organ one of {format_list(self.organs, 30)}, or a --sheet with organs."
            )
        return spellings[organ.strip().casefold()]

    def get_predictor(self, organ: str | None = None, target: str = LABEL_TARGET) -> Predictor:
        """Return the predictor of `organ`. Raises `EvoslideError` if the organ had no labels."""
        organ = self.resolve_organ(organ)
        if (organ, target) not in self.predictors:
            raise EvoslideError(
                f"The model was fitted with no labelled slide of {organ}, so it can search that organ but not predict "
                "or evaluate it. Choose another --organ, or label some of its slides and fit again."
            )
        return self.predictors[organ, target]

    def require_spec(self, spec: FeatureSpec, source_path: Path) -> None:
        """Refuse the features of `source_path` if their `spec` differs from the model's."""
        if differences := spec.list_differences(self.spec):
            raise EvoslideError(
                f"{source_path} has other extraction settings than the model: {'; '.join(differences)}. "
                f"Extract its features as the model's were ({self.spec}), with the same --weights if any."
            )

    def classes(self, organ: str | None = None) -> tuple[str, ...]:
        """Return the class names, in the order of `predict_proba`'s columns.

        Parameters
        ----------
        organ : str, optional
        """
        return self.get_predictor(organ).task.output_names

    def get_pooling(self, organ: str | None = None) -> str:
        """Return the name of the pooling: "mean", "focal" or "attention".

        Parameters
        ----------
        organ : str, optional
        """
        return self.archive.spaces[self.resolve_organ(organ)].pooling.name

    def transform(self, vectors: ArrayLike, organ: str | None = None) -> Floats:
        """Return the codes of slide or tile vectors, of shape (vectors, code size).

        Under learned pooling, a slide's code is not that of its mean: `predict_bag` gives it.

        Parameters
        ----------
        vectors : array-like of shape (vectors, features) or (features,)
        organ : str, optional
        """
        return self.archive.spaces[self.resolve_organ(organ)].code.transform(self._validate_vectors(vectors))

    def predict_proba(self, vectors: ArrayLike, organ: str | None = None) -> Floats:
        """Return class probabilities, of shape (slides, classes).

        Parameters
        ----------
        vectors : array-like of shape (slides, features) or (features,)
            The mean of each slide's tile features. A model with learned pooling refuses them: use `predict_bag`.
        organ : str, optional
        """
        return self.get_predictor(organ).predict(SlideFeatures.from_vectors(self._validate_vectors(vectors)))

    def predict(self, vectors: ArrayLike, organ: str | None = None) -> NDArray[Any]:
        """Return each slide's predicted class name, of shape (slides,).

        Parameters
        ----------
        vectors : array-like of shape (slides, features) or (features,)
            The mean of each slide's tile features. A model with learned pooling refuses them: use `predict_bag`.
        organ : str, optional
        """
        predictor = self.get_predictor(organ)
        return predictor.task.decode_decisions(predictor.decide(self.predict_proba(vectors, organ)))

    def predict_bag(
        self,
        features: ArrayLike | str | Path,
        organ: str | None = None,
        *,
        coords: ArrayLike | None = None,
        explain: str | None = None,
    ) -> BagPrediction:
        """Return one slide's `predicted` class and `probabilities`, with its `tile_evidence` and `tile_weights`.

        Parameters
        ----------
        features : array-like of shape (tiles, features), or the path of a feature file
        organ : str, optional
        coords : array-like of shape (tiles, 2), optional
            The x and y of an array's tiles. The gcnn head needs them, and the other networks order tiles by them.
        explain : str, optional
            The class that the evidence is for. By default, the positive of two classes, or else the predicted one.
        """
        predictor = self.get_predictor(organ)
        with open_bag(features, coords, self.spec.encoder) as bag:
            self.require_spec(bag.spec, bag.path)
            return predict_bag(predictor, bag, explain)

    def _validate_vectors(self, vectors: ArrayLike) -> Floats:
        if self.feature_names and hasattr(vectors, "columns"):
            vectors = _select_feature_columns(vectors, self.feature_names)
        rows = np.atleast_2d(np.asarray(vectors, np.float32))
        if rows.shape[1:] != (self.spec.feature_count,) or not np.isfinite(rows).all():
            raise EvoslideError(
                f"vectors must be finite, with shape (slides, {self.spec.feature_count}); got shape {rows.shape}."
            )
        return rows

    def add_cases(self, organ: str, cases: CaseTable, result: AddResult) -> None:
        """Archive `cases` of `organ`, except those too far out to be of the same encoder. Record all in `result`."""
        if predictor := self.predictors.get((organ, LABEL_TARGET)):
            cases = cases.normalize_targets(predictor.task)
        detector = self.detectors[organ]
        distances = detector.compute_distances(cases.features.means) / max(1, detector.threshold.item())
        has_same_weights = self.spec.weights and cases.features.spec.weights
        is_outlier = distances > (MAX_ADDED_DISTANCE_SAME_WEIGHTS if has_same_weights else MAX_ADDED_DISTANCE)
        is_outlier[is_outlier.copy()] = ~self.archive.contains(cases.slide_ids[is_outlier].tolist())
        for slide_id, distance in zip(cases.slide_ids[is_outlier].tolist(), distances[is_outlier], strict=True):
            result.failures[slide_id] = (
                f"{slide_id} lies {distance:,.0f} times further out than the model's slides, as if from another "
                f"encoder. Extract its features as the model's were ({self.spec}), and check --organ."
            )
        if not is_outlier.all():
            self.archive.add_cases(organ, cases.filter(~is_outlier), result)

    def remove_cases(self, slide_ids: Sequence[str]) -> None:
        """Remove the cases `slide_ids`. A head that stores training cases is fitted again on those that remain."""
        is_archived = self.archive.contains(slide_ids)
        if unknown := [slide_id for slide_id, found in zip(slide_ids, is_archived, strict=True) if not found]:
            suggestions = suggest_matches(unknown, self.archive.list_slide_ids()).values()
            hint = f"Did you mean {format_list(suggestions)}?" if suggestions else "`evoslide export` lists the ids."
            raise EvoslideError(f"The model has no case {format_list(unknown)}, so nothing was removed. {hint}")
        affected_organs = self.archive.remove_cases(slide_ids)
        for (organ, target), predictor in self.predictors.items():
            if organ in affected_organs and predictor.head.spec.stores_cases:
                self.predictors[organ, target] = _refit_head(predictor, self.archive.spaces[organ].cases)
        self.metadata.removed_count += len(slide_ids)

    def select_organ(self, organ: str) -> Model:
        """Return a model of only `organ`."""
        organ = self.resolve_organ(organ)
        return replace(
            self,
            predictors={key: predictor for key, predictor in self.predictors.items() if key[0] == organ},
            detectors={organ: self.detectors[organ]},
            archive=Archive({organ: self.archive.spaces[organ]}),
        )

    def to_shareable(self) -> Model:
        """Return a model with the same predictions, no case, and nothing that shows who was in its training set."""
        if not self.predictors:
            raise EvoslideError("This organ had no labels, so it has no predictor to share. Choose another --organ.")
        metadata = ModelMetadata(self.metadata.training_options, is_shareable=True)
        shared = type(self)(self.spec, {}, {}, Archive({}), metadata, self.feature_names)
        for (organ, target), predictor in self.predictors.items():
            space, detector = self.archive.spaces[organ], self.detectors[organ]
            if not self.metadata.is_shareable:
                predictor, detector = create_shareable_organ(organ, predictor, detector, space.get_training_patients())
            elif not detector.is_coarse:
                raise EvoslideError(
                    "This model was exported by an earlier release, and may reveal its training patients. "
                    "Export the study's own model again with --shareable."
                )
            no_cases = space.cases.take(np.zeros(len(space.cases), bool)).to_arrays()
            for name in ("code", "tile_code"):
                no_cases[name] = np.empty((0, predictor.code.size), no_cases[name].dtype)
            shared.predictors[organ, target], shared.detectors[organ] = predictor, detector
            shared.archive.spaces[organ] = SearchSpace(
                predictor.pooling, predictor.code, CaseStore.from_arrays(no_cases)
            )
        return shared


def _fit_unlabelled_code(cases: CaseTable) -> Code:
    from evoslide.reduction.baselines import fit_pca
    from evoslide.tasks.sample import Sample

    return fit_pca(Sample(cases.features.means, np.zeros(len(cases), int), cases.groups), UNLABELLED_CODE_SIZE, 0)


def _select_feature_columns(frame: Any, feature_names: Sequence[str]) -> Any:
    """Return the columns of the DataFrame `frame` that spell `feature_names`, in that order."""
    frame = frame.rename(columns=str)
    matches = feature_columns.match_names(feature_names, list(frame.columns))
    missing = [name for name, match in zip(feature_names, matches, strict=True) if match is None]
    if not missing:
        return frame[matches]
    if feature_columns.is_positional(feature_names):
        return frame
    raise EvoslideError(f"vectors lacks the model's feature columns {format_list(missing, 30)}. Rename its columns.")


def _refit_head(predictor: Predictor, cases: CaseStore) -> Predictor:
    """Fit the head of `predictor` again, on the stored codes of the training slides in `cases`."""
    is_training, head_name = cases.get_origin_mask(Origin.TRAINING), predictor.head.name
    if not is_training.any():
        raise EvoslideError(f"The {head_name} head needs a training slide. Delete the model instead.")
    targets = predictor.task.encode_targets(np.array(cases.get_strings("label", is_training)))
    inputs = get_head_input(predictor.code, head_name, cases["code"][is_training])
    head = Head.fit(HeadTrainingData(inputs, targets, predictor.task, config=HeadConfig(head_name)))
    return replace(predictor, head=head)
