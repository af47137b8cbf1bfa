"""The per-user cache of step graphs, compiled libraries and engines."""

from __future__ import annotations

import atexit
import functools
import hashlib
import io
import json
import logging
import math
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

log = logging.getLogger(__name__)

_MANIFEST = "checksums.json"
_KEEP_SECONDS = 30 * 86400  # since an entry's last use


def directory() -> Path:
    return Path(os.environ.get("BWE_CACHE_DIR") or platformdirs.user_cache_dir("bwe-edge")).absolute()


def entry(key: object, build: Callable[[Path], None]) -> Path:
    """The directory that `build` fills for `key` (any JSON value), built now if it is absent or damaged."""
    name = digest(json.dumps(key).encode())
    try:
        return _entry(directory() / "entries" / name, build)
    except OSError as error:
        return _entry(_scratch(directory(), error.strerror) / name, build)


def _entry(path: Path, build: Callable[[Path], None]) -> Path:
    if _intact(path):
        return path
    from filelock import FileLock  # slow to import, and needed only on a miss

    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not _intact(path):  # unless another process built it while this one waited
            _prune(path.parent)
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            try:
                build(path)
                (path / _MANIFEST).write_text(checksums(path))
            except BaseException:
                shutil.rmtree(path, ignore_errors=True)
                raise
    return path


def _intact(path: Path) -> bool:
    try:
        intact = (path / _MANIFEST).read_bytes() == checksums(path).encode()
    except OSError:
        return False
    with suppress(OSError):
        os.utime(path)
    return intact


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def checksums(folder: Path, most_bytes: float = math.inf) -> str:
    """JSON that changes when any file under `folder` is edited, added, moved or removed. Bytecode does not count.

    A file of more than `most_bytes` is not read, but known by its size and the time of its last change.
    """
    return json.dumps(dict(_marks(folder, "", most_bytes)), sort_keys=True)


def _marks(folder: Path | str, prefix: str, most_bytes: float) -> Iterator[tuple[str, tuple[int, int]]]:
    """Every start walks the whole package, where `Path` objects would take longer than the reading."""
    with os.scandir(folder) as items:
        for item in items:
            if item.is_dir(follow_symlinks=False) and item.name != "__pycache__":
                yield from _marks(item.path, f"{prefix}{item.name}/", most_bytes)
            elif item.is_file() and item.name != _MANIFEST:
                status = item.stat()
                mark = _crc(item.path) if status.st_size <= most_bytes else status.st_mtime_ns
                yield prefix + item.name, (status.st_size, mark)


def _crc(path: str) -> int:
    checksum = 0
    with io.FileIO(path) as file:
        while chunk := file.read(1 << 18):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _prune(entries: Path) -> None:
    for manifest in list(entries.glob(f"*/{_MANIFEST}")):
        with suppress(OSError):
            if time.time() - manifest.parent.stat().st_mtime > _KEEP_SECONDS:
                shutil.rmtree(manifest.parent)
                manifest.parent.with_suffix(".lock").unlink()


@functools.cache
def _scratch(unusable: Path, reason: str | None) -> Path:
    """A cache that lasts as long as this process."""
    log.warning("cannot write to %s (%s), so nothing is kept for the next run; set BWE_CACHE_DIR", unusable, reason)
    path = Path(tempfile.mkdtemp(prefix="bwe-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path
