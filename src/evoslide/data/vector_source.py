"""A table of vectors as a command's input: its features are chosen for a new study, or matched to a model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evoslide import progress
from evoslide.data.columns import SheetOptions
from evoslide.data.label_copies import find_label_copies
from evoslide.io import feature_columns, vector_table
from evoslide.io.slide_features import SlideFeatures
from evoslide.io.vector_table import ColumnTable
from evoslide.utils import limits
from evoslide.utils.arrays import Floats
from evoslide.utils.errors import EvoslideError, format_list, pluralize

MAX_LISTED_COLUMNS = 30


@dataclass(frozen=True)
class ExpectedFeatures:
    """What a model was fitted on."""

    names: tuple[str, ...] | None  # empty if the features had no names; None if the model's format has none

    def require_positional(self, path: Path) -> None:
        """Refuse the unnamed features of `path` unless positions identify the model's."""
        if self.names and not feature_columns.is_positional(self.names):
            raise EvoslideError(
                f"{path} has no feature names, and the model was fitted on named columns: "
                f"{format_list(self.names, MAX_LISTED_COLUMNS)}. Give a table with those columns."
            )


class VectorSource:
    """The table at `path`. The columns of the sheet at `sheet_path` are not its features, unless it is the sheet."""

    def __init__(self, path: Path, options: SheetOptions, sheet_path: Path | None) -> None:
        self.path, self._options, self._sheet_path = path, options, sheet_path
        self._is_sheet = sheet_path is not None and sheet_path.exists() and sheet_path.samefile(path)
        self._contents: ColumnTable | SlideFeatures
        if path.suffix.lower() == ".npz":
            self._row_ids, vectors = vector_table.read_npz(path)
            self._contents = SlideFeatures.from_vectors(vectors)
        else:
            self._contents = ColumnTable(path, options.names("id"), self._list_reserved_names())
            self._row_ids = self._contents.slide_ids
        longest = max(map(len, self._row_ids))
        limits.require_within(f"An id in {path}", longest, limits.MAX_ID_LENGTH, "characters", "Shorten it.")
        self._row_by_id = {slide_id: row for row, slide_id in enumerate(self._row_ids)}
        if "" in self._row_by_id:
            number = self._row_by_id[""] + 1
            raise EvoslideError(f"{path} has a vector with no id (number {number}). Name it, or remove it.")
        self.slide_ids = list(self._row_by_id)

    def _list_reserved_names(self) -> list[str]:
        names = self._options.names("label", "patient", "hospital", "organ", "mpp")
        if self._sheet_path and not self._is_sheet:
            from evoslide.io.tables import read_table

            header_names = self._options.names("id", "label", "patient")
            sheet_columns = read_table(self._sheet_path, header_names, self._options.worksheet).columns
            names += [name for name in sheet_columns if not feature_columns.NUMBERED_COLUMN.fullmatch(name)]
        return names

    def read(self, slide_ids: list[str], expected: ExpectedFeatures | None) -> SlideFeatures:
        """Return the features of `slide_ids`. With `expected`, they are a model's, in its order."""
        if isinstance(self._contents, ColumnTable):
            self._contents = self._read_columns(self._contents, expected)  # releases the other columns
        features = self._contents
        if expected and not features.feature_names:
            expected.require_positional(self.path)
        self._require_consistent_rows(features.means)
        if slide_ids == self._row_ids:
            return features
        return features.take(np.array([self._row_by_id[slide_id] for slide_id in slide_ids], int))

    def _require_consistent_rows(self, vectors: Floats) -> None:
        """Refuse rows that share an id and have different vectors."""
        if len(self._row_by_id) == len(self._row_ids):
            return
        conflicts = {
            slide_id
            for row, slide_id in enumerate(self._row_ids)
            if not np.array_equal(vectors[row], vectors[self._row_by_id[slide_id]], equal_nan=True)
        }
        if conflicts:
            raise EvoslideError(
                f"{self.path} has different vectors for {format_list(sorted(conflicts))}. Keep one row for each slide."
            )

    def _read_columns(self, table: ColumnTable, expected: ExpectedFeatures | None) -> SlideFeatures:
        columns = self._choose_columns(table) if expected is None else self._match_columns(table, expected)
        if not columns:
            raise EvoslideError(
                f"{self.path} has no feature columns. Name them f0, f1, f2 and so on, or list them in --features."
            )
        vectors = table.stack_features(columns)
        names = () if table.contains_lists(columns[0]) else tuple(columns)
        if expected is None and names and self._sheet_path and not self._options.features:
            copies = find_label_copies(vectors, self._row_ids, self._sheet_path, self._options)
            if copies:
                copy_names = format_list(names[index] for index in copies)
                raise self._create_doubt_error(f"{copy_names} copies or recodes the label of {self._sheet_path.name}")
        listed = format_list(columns, MAX_LISTED_COLUMNS)
        if len(columns) > 2 and feature_columns.is_positional(columns):
            listed = f"{columns[0]} to {columns[-1]}"
        message = f"{self.path.name}: {pluralize(vectors.shape[1], 'feature')}. Feature columns: {listed}."
        if other_columns := table.list_other_columns(columns):
            message += f" Not features: {format_list(other_columns, MAX_LISTED_COLUMNS)}."
        progress.log_message(message)
        return SlideFeatures.from_vectors(vectors, names)

    def _create_doubt_error(self, doubt: str) -> EvoslideError:
        return EvoslideError(
            f"The features of {self.path} are ambiguous: {doubt}. List the feature columns in --features, as names "
            "or patterns such as 'f*', or remove the other columns."
        )

    def _choose_columns(self, table: ColumnTable) -> list[str]:
        if self._options.features:
            return feature_columns.sort_columns(self._get_requested_columns(table))
        columns, doubt = table.choose_columns(self._is_sheet)
        if doubt:
            raise self._create_doubt_error(doubt)
        return columns

    def _get_requested_columns(self, table: ColumnTable) -> list[str]:
        """Return the columns of `--features`, in its order."""
        option = self._options.features or ""
        patterns = [option] if option in table.names else [part.strip() for part in option.split(",") if part.strip()]
        matches = feature_columns.expand_patterns(patterns, table.names, table.candidates)
        if unmatched := [pattern for pattern, columns in zip(patterns, matches, strict=True) if not columns]:
            raise EvoslideError(
                f"{self.path} has no column {format_list(unmatched)}. "
                f"Give --features some of {format_list(table.candidates, MAX_LISTED_COLUMNS)}."
            )
        return list(dict.fromkeys(name for columns in matches for name in columns))

    def _match_columns(self, table: ColumnTable, expected: ExpectedFeatures) -> list[str]:
        if self._options.features:
            columns = self._get_requested_columns(table)
            matches = list(filter(None, feature_columns.match_names(expected.names or (), columns)))
            if matches and len(matches) == len(expected.names or ()):
                return matches
            has_stated_order = len(columns) == len(self._options.features.split(","))
            if has_stated_order and len(columns) == len(expected.names or columns):
                return self._match_renamed_column(expected.names or (), columns)
        elif expected.names is None:
            columns = table.choose_columns_as_version_1(self._is_sheet)
            if len(columns) > 1 and not feature_columns.is_positional(columns):
                progress.log_message(
                    "This model stores no feature names, so columns are taken in sorted order and must be spelt as in "
                    "training. Fit it again to match them by name."
                )
            return columns
        else:
            columns, doubt = table.choose_columns(self._is_sheet)
            columns = [] if doubt else columns
        is_unnamed = bool(columns) and (table.contains_lists(columns[0]) or feature_columns.is_positional(columns))
        if is_unnamed and (not expected.names or feature_columns.is_positional(expected.names)):
            return columns  # their count is compared with the model's later
        if not expected.names:
            if columns and feature_columns.select_numbered_columns(columns) == columns:
                return columns
            raise EvoslideError(
                f"The model has no feature names, so the order of the columns of {self.path} is unknown. "
                "Name them f0, f1, f2 and so on, or list them in --features in the model's order."
            )
        return self._match_by_name(table, expected.names)

    def _match_by_name(self, table: ColumnTable, names: Sequence[str]) -> list[str]:
        matches = feature_columns.match_names(names, table.names)
        if missing := [name for name, match in zip(names, matches, strict=True) if match is None]:
            raise EvoslideError(
                f"{self.path} lacks the model's feature columns {format_list(missing, MAX_LISTED_COLUMNS)}. "
                "Rename the table's columns. If only one has another name, list all of them in --features instead."
            )
        return list(filter(None, matches))

    def _match_renamed_column(self, names: Sequence[str], columns: list[str]) -> list[str]:
        """Order `columns` as the model's `names`. Several renamed columns could be swapped, so they are refused."""
        if not names or feature_columns.is_positional(names):
            return columns
        matches = feature_columns.match_names(names, columns)
        renamed = [column for column in columns if column not in matches]
        missing = [name for name, match in zip(names, matches, strict=True) if match is None]
        if len(renamed) > 1:
            raise EvoslideError(
                f"{self.path} has the columns {format_list(renamed, MAX_LISTED_COLUMNS)} where the model has "
                f"{format_list(missing, MAX_LISTED_COLUMNS)}, and which is which is unknown. Rename the columns."
            )
        progress.log_message(f"Column {renamed[0]} is read as the model's feature {missing[0]}.")
        return [match or renamed[0] for match in matches]
