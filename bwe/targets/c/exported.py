"""Writing an export's files, so that it never replaces a user's own, or those of another model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from bwe.errors import BweError
from bwe.export.origin import Origin
from bwe.store.files import replacing

_MARK = "Written by bwe-export, which replaces this file on every export."
_ORIGIN = "Exported from: "
_COMMENTS = {".c": "/* {} */", ".h": "/* {} */", ".js": "// {}", ".html": "<!-- {} -->"}


def _comment(path: Path, text: str) -> str:
    return _COMMENTS.get(path.suffix, "# {}").format(text) + "\n"


def check_owner(record: Path, origin: Origin) -> None:
    """Refuse to write a model if `record`, the file that `write_files` notes the origin in, is another model's."""
    if record.is_file() and (recorded := record.read_text(errors="replace").partition(_ORIGIN)[2]):
        origin.check_replaces(Origin.from_json(recorded), record)


def write_files(files: Mapping[Path, str | bytes], record: Path, origin: Origin) -> None:
    """Write all the files or none. Text gets a mark, and a binary file is known by holding its own stem."""
    check_owner(record, origin)
    contents = {}
    for path, content in files.items():
        sign = (_MARK if isinstance(content, str) else path.stem).encode()
        if isinstance(content, str):
            ending = "\n" + _comment(path, _ORIGIN + origin.to_json()) if path == record else ""
            content = (_comment(path, _MARK) + content + ending).encode()
        if path.exists() and (old := path.read_bytes()) != content and sign not in old:
            raise BweError(
                f"{path} was not written by bwe-export, and would be replaced; choose another folder with -o"
            )
        contents[path] = content
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(content)
