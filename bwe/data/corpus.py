"""Finding the recordings of a corpus: a folder, a manifest, or VCTK as it is distributed."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bwe.audio.finding import SUFFIXES, find_audio, why_not_audio
from bwe.errors import BweError

VCTK_AUDIO = ("wav48_silence_trimmed", "wav48")
VCTK_TEST_SPEAKERS = {"p360", "p361", "p362", "p363", "p364", "p374", "p376", "s5"}
MOST_ROW_LINES = 50  # that a quoted cell may span


@dataclass(frozen=True)
class Recording:
    path: Path
    speaker: str
    words: str | Path | None = None  # What is said, or a file that may hold it.

    def transcript(self) -> str | None:
        return (_text(self.words).strip() if isinstance(self.words, Path) else self.words) or None


def find_recordings(source: Path, *, for_training: bool) -> list[Recording]:
    """List a folder or a manifest, in a fixed order. VCTK is split into its usual training and test speakers."""
    if not source.exists():
        raise BweError(f"{source} does not exist")
    if not why_not_audio(source):
        found = [Recording(source, source.parent.name)]
    elif source.is_file():
        found = _read_manifest(source)
    elif vctk := next((source / name for name in VCTK_AUDIO if (source / name).is_dir()), None):
        found = [item for item in _list_vctk(vctk) if (item.speaker in VCTK_TEST_SPEAKERS) != for_training]
    else:
        found = [Recording(path, str(path.parent), path.with_suffix(".txt")) for path in find_audio(source)]
    if not found:
        raise BweError(f"{source} holds no recordings")
    return found


def _list_vctk(audio: Path) -> list[Recording]:
    def transcript(path: Path) -> Path:
        return audio.parent / "txt" / path.parent.name / f"{path.stem.removesuffix('_mic1')}.txt"

    # The second microphone repeats every utterance.
    return [
        Recording(path, path.parent.name, transcript(path))
        for path in find_audio(audio)
        if not path.stem.endswith("_mic2")
    ]


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig") if path.is_file() else ""
    except UnicodeDecodeError as error:
        raise BweError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _read_manifest(manifest: Path) -> list[Recording]:
    """One path a line, or a table with a `path` column and optional `speaker` and `transcript` columns."""
    # Not `splitlines`, which also breaks at characters that a transcript may hold.
    numbered = enumerate(_text(manifest).split("\n"), 1)
    lines = [(number, line) for number, line in numbered if line.strip(" \t,;") and not line.startswith(("#", "```"))]
    for start, (_, line) in enumerate(lines):
        for delimiter in ",;\t":
            names = [name.strip(' \t"').lower() for name in line.split(delimiter)]
            if "path" in names:
                return list(_table(manifest, lines[start + 1 :], names, delimiter))
    return [_recording(manifest, {"path": line}) for _, line in lines]


def _table(manifest: Path, lines: list[tuple[int, str]], names: list[str], delimiter: str) -> Iterator[Recording]:
    index = 0
    while index < len(lines):
        number, line = lines[index]
        cells, taken = _row([line for _, line in lines[index : index + MOST_ROW_LINES]], delimiter)
        index += taken
        surplus = any(cell.strip() for cell in cells[len(names) :])
        if surplus and names[-1] == "transcript":  # whose commas were typed without quotes
            cells = line.split(delimiter, len(names) - 1)
        elif surplus:
            raise BweError(
                f"{manifest}, line {number}, has {len(cells)} cells under {len(names)} headings;"
                f" put quotes around a cell that holds {delimiter!r}"
            )
        row = dict(zip(names, cells, strict=False))
        if not row.get("path", "").strip():
            raise BweError(f"{manifest}, line {number}, has no path")
        yield _recording(manifest, row)


def _row(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """The cells of the row that starts `lines`, and how many lines it takes.

    Quotes count as a spreadsheet writes them, around a whole cell. Any other, such as one that opens speech, is text.
    """
    reader = csv.reader(
        (f"{line.strip(' ')}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    with suppress(csv.Error):
        cells = next(reader)
        # Speech may also close on a later row, which then looks like a row and not like the rest of a cell.
        swallowed = (cell for line in lines[1 : reader.line_num] for cell in line.split(delimiter))
        if not any(Path(cell.strip(' "')).suffix.lower() in SUFFIXES for cell in swallowed):
            return cells, reader.line_num
    return lines[0].split(delimiter), 1


def _recording(manifest: Path, row: dict[str, str]) -> Recording:
    path = manifest.parent / Path(row["path"].strip().strip('"').replace("\\", "/")).expanduser()
    return Recording(
        path, row.get("speaker", "").strip().strip('"') or str(path.parent), row.get("transcript", "").strip()
    )
