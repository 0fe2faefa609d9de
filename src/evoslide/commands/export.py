"""`export`: the archive's codes, or a model without cases."""

from pathlib import Path

from evoslide import progress
from evoslide.commands.declarations import EXPORT
from evoslide.commands.interface import implements
from evoslide.inference.model import Model
from evoslide.inference.model_file import get_model_path
from evoslide.retrieval.archive import Archive
from evoslide.utils.errors import EvoslideError
from evoslide.utils.files import atomic_write

MAX_HEADER_BYTES = 2**20


@implements(EXPORT)
def export(model: Path, output: Path, shareable: bool, organ: str | None, overwrite: bool) -> Path:
    """An earlier export is replaced. Any other file is replaced only with `overwrite`.

    Returns
    -------
    Path
        The file that was written.
    """
    loaded = Model.load(model)
    if output.is_dir() or (output.exists() and output.samefile(get_model_path(model))):
        raise EvoslideError(f"{output} is a directory, or the model itself. Give -o a new file.")
    if organ:
        loaded = loaded.select_organ(organ)
    if not shareable and output.suffix.lower() not in (".csv", ".parquet"):
        raise EvoslideError(f"Codes are written as .csv or .parquet, not {output.name}. For a model, add --shareable.")
    if output.exists() and not overwrite and not _is_export(output):
        raise EvoslideError(f"{output} exists, and is not an earlier export. Give -o a new file, or pass --overwrite.")
    if shareable:
        try:
            shared = loaded.to_shareable()
        except EvoslideError as error:
            raise EvoslideError(f"{get_model_path(model)} cannot be shared. {error}") from error
        shared.save(output)
    else:
        _write_codes(loaded.archive, output)
    return output


def _write_codes(archive: Archive, path: Path) -> None:
    import pandas as pd

    from evoslide.io.tables import write_csv

    tables = [
        pd.DataFrame(space.cases["code"], index=space.cases.get_strings("id")).add_prefix("code_")
        for space in archive.spaces.values()
    ]
    table = pd.concat(tables).rename_axis("slide_id").reset_index()
    if len(tables) > 1:
        table.insert(1, "organ", pd.Index(list(archive.spaces)).repeat([len(part) for part in tables]))
        progress.log_message("Each organ has its own code: compare codes only within one (--organ).")
    if path.suffix.lower() == ".csv":
        write_csv(path, table)
    else:
        with atomic_write(path) as temporary_path:
            table.to_parquet(temporary_path, index=False)


def _is_export(path: Path) -> bool:
    """Return whether the file at `path` is empty, or has the layout that `export` writes."""
    if path.stat().st_size == 0:
        return True
    try:
        if path.suffix.lower() == ".csv":
            with path.open("rb") as file:
                columns = file.readline(MAX_HEADER_BYTES).strip().decode().split(",")
        elif path.suffix.lower() == ".parquet":
            from pyarrow import parquet

            columns = parquet.read_schema(path).names
        else:
            model = Model.load(path)
            return model.metadata.is_shareable and len(model.archive) == 0
    except ValueError:
        return False
    if columns[1:2] == ["organ"] and len(columns) > 2:
        del columns[1]
    return columns == ["slide_id", *(f"code_{index}" for index in range(len(columns) - 1))]
