"""study.json: which command, settings and inputs made an output directory, and which files it wrote there."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import evoslide
from evoslide.utils.errors import wrap_read_errors
from evoslide.utils.files import write_text


@dataclass(frozen=True)
class Manifest:
    command: str
    settings_key: str
    inputs_key: str
    slides_key: str | None = None  # of the image files, if the input was slides
    version: str | None = evoslide.__version__  # None for release 0.1.0
    files: frozenset[str] | None = None  # relative POSIX paths; None for release 0.1.0, which recorded none

    @classmethod
    def read(cls, path: Path) -> Manifest | None:
        """Return the manifest at `path`, or None if there is no such file."""
        if not path.exists():
            return None
        with wrap_read_errors(path, "If it is not evoslide's, give -o another directory."):
            stored = json.loads(path.read_bytes())
            files = frozenset(filter(_is_inside_directory, stored["files"])) if "files" in stored else None
            return cls(
                stored["kind"], stored["settings"], stored["inputs"], stored.get("slides"), stored.get("version"), files
            )

    def write(self, path: Path) -> None:
        stored: dict[str, Any] = {
            "kind": self.command,
            "settings": self.settings_key,
            "inputs": self.inputs_key,
            "slides": self.slides_key,
            "version": self.version,
            "files": sorted(self.files or ()),
        }
        write_text(path, json.dumps(stored, indent=2))


def _is_inside_directory(name: str) -> bool:
    """A study may come from someone else, and the files that its manifest lists can be deleted."""
    return not (Path(name).anchor or PurePosixPath(name).is_absolute() or ".." in Path(name).parts)
