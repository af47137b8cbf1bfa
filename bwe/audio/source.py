"""The bytes of a file or a pipe, in a form that FFmpeg can read and that lets it reach nothing else."""

from __future__ import annotations

import io
import os
import re
import select
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av
from av.container import InputContainer

from bwe.store.files import is_stream

PIPE = "-"
PIECE_BYTES = 1 << 15  # the most that FFmpeg is handed at once
_PIPE_BYTES = 1 << 20  # the most that a pipe holds
_LIVE = {"analyzeduration": "100000"}  # microseconds that FFmpeg listens before it gives anything; else 5 s

# Tags come in any encoding. PyAV keeps their bytes by itself from version 19, and has no such argument there.
ANY_TEXT: dict[str, Any] = {"metadata_errors": "surrogateescape"} if int(av.__version__.split(".")[0]) < 19 else {}


def is_pipe(path: str | Path) -> bool:
    """Whether `path` is `-`, a named pipe or a device, which can be read or written only once."""
    return path == PIPE or is_stream(Path(path))


def open_container(file: Any, format: str | None = None, **options: str) -> InputContainer:
    """FFmpeg on an open file. No protocol is allowed, so a playlist cannot lead it to other files or addresses."""
    return av.open(
        file, "r", format, container_options=options | {"protocol_whitelist": ""}, buffer_size=PIECE_BYTES, **ANY_TEXT
    )


class ByteSource:
    """Read from front to back, with a look ahead. `interrupted` says that an interrupt is still to be raised."""

    def __init__(self, path: str | Path) -> None:
        self._files = ExitStack()
        self._file = self._files.enter_context(io.FileIO(os.dup(0) if path == PIPE else path))
        # Only the suffix, which is all there is to tell headerless GSM or G.722 by. FFmpeg reads names as addresses.
        self._hint = "recording" + "".join(re.findall(r"\.[\w-]+$", Path(path).name, re.ASCII))
        self._ahead = bytearray()
        self._last = b""
        self.interrupted = False

    def seekable(self) -> bool:
        return self._file.seekable()

    def _more(self) -> bytes:
        data = b"" if self.interrupted else self._file.read(PIECE_BYTES)
        if not data:
            data, self._last = self._last, b""
        return data

    def peek(self, size: int, offset: int = 0) -> bytes:
        """`size` bytes from `offset` on, or all that are left. They stay to be taken."""
        while len(self._ahead) < offset + size and (data := self._more()):
            self._ahead += data
        return bytes(self._ahead[offset : offset + size])

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        del self._ahead[:size]
        return data

    def pieces(self, size: float = float("inf")) -> Iterator[bytes]:
        """The next `size` bytes, each piece as soon as it has arrived."""
        while size and self.peek(1):
            piece = self.take(int(min(size, len(self._ahead))))
            size -= len(piece)
            yield piece

    def stop(self) -> None:
        """End the input after what has already arrived. A signal handler may call this while a read waits."""
        if self.interrupted:
            return
        self.interrupted = True
        if os.name == "posix" and select.select([self._file], [], [], 0)[0]:
            self._last = os.read(self._file.fileno(), _PIPE_BYTES)
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), self._file.fileno(), inheritable=False)

    def spool(self) -> None:
        """Wait for the end of a pipe, and go on from a temporary file."""
        file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.write(self._ahead)
        shutil.copyfileobj(self._file, file)
        file.flush()
        self._ahead.clear()
        self._file = io.FileIO(file.fileno(), closefd=False)

    def container(self, **options: str) -> InputContainer:
        """The whole input, which FFmpeg moves about in if it is a file."""
        if not self.seekable():
            return self.container_of(self.pieces(), **options)
        file = self._file
        file.seek(0)
        named = SimpleNamespace(name=self._hint, read=file.read, seek=file.seek, tell=file.tell)
        return open_container(named, **options)

    def container_of(self, pieces: Iterator[bytes], format: str | None = None, **options: str) -> InputContainer:
        """Some of the input, as a stream."""
        reads = self._reads(pieces)
        next(reads)
        return open_container(SimpleNamespace(name=self._hint, read=reads.send), format, **_LIVE, **options)

    def _reads(self, pieces: Iterator[bytes]) -> Generator[bytes, int, None]:
        """Answers FFmpeg's reads, where PyAV would swallow an interrupt. Unlike a function, it resumes inside `try`."""
        size = yield b""
        try:
            for piece in pieces:
                while piece:
                    piece, size = piece[size:], (yield piece[:size])
        except KeyboardInterrupt:
            self.interrupted = True
            self._ahead.clear()
        while True:
            yield b""

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def tell(self) -> int:
        return self._file.tell() - len(self._ahead)

    def seek(self, position: int) -> None:
        self._file.seek(position)
        self._ahead.clear()

    def close(self) -> None:
        self._files.close()
