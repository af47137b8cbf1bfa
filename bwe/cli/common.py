"""What every command shares: exit statuses, one message in place of a traceback, and the options that load a model."""

from __future__ import annotations

import argparse
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from bwe.contract import PRECISIONS
from bwe.errors import BweError
from bwe.store.files import replacing

FAILED = 1
BUDGET_MISSED = 3
INTERRUPTED = 130


def make_parser(prog: str, description: str, example: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog,
        description=description,
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_model_option(
    parser: argparse._ActionsContainer, default: str | None = None, kinds: str = "checkpoint, step graph or plan"
) -> None:
    """`--model` gives a list, or None. The `default` is for the help alone, and without one the option is required."""
    text = f"a bundled name, {kinds}; given again, they run in that order" + f" (default: {default})" * bool(default)
    parser.add_argument("--model", action="append", required=not default, help=text)


def add_backend_options(parser: argparse.ArgumentParser) -> None:
    from bwe.loading import BACKENDS

    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="default: native, else onnx")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: the fastest that keeps the scores")


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    """An argparse type for a finite number above zero."""

    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < float("inf"):
            raise ValueError(text)
        return value

    positive_number.__name__ = f"positive {kind.__name__}"
    return positive_number


def check_outputs(outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Refuse, before any work, an output that cannot be written or that is an input or another output."""
    taken = {identity(Path(path)) for path in inputs if path}
    for path in (Path(path) for path in outputs if path):
        if path.is_dir():
            raise BweError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise BweError(f"cannot write {path}: there is no folder {path.parent}")
        if identity(path) in taken and not path.is_char_device():
            raise BweError(f"refusing to overwrite {path}, which this command also reads or writes")
        taken.add(identity(path))


def check_picture(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise BweError(f"cannot tell the format of {path} from its name; end it with .png, .svg, .pdf or .jpg")


def identity(path: Path) -> object:
    """Equal for two paths that lead to one file, through links or letter case."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


def write_json(path: Path, content: object) -> None:
    with suppress(BrokenPipeError), replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n")


class _Messages:
    """A standard stream that drops what is written once its reader has left, so that the work is still done."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except BrokenPipeError:
            # Python flushes the stream again as it exits.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def run_command(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], int | None], argv: Sequence[str] | None
) -> int:
    """Parse `argv`, run `action` on it with the package's log on stderr, and return the exit status."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream:
                stack.callback(stack.enter_context(redirect(cast(TextIO, _Messages(stream)))).flush)
        return _run_action(parser, action, argv)


def _run_action(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], int | None], argv: Sequence[str] | None
) -> int:
    args = parser.parse_args(argv)
    log, handler = logging.getLogger("bwe"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{parser.prog}: %(message)s"))
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        """A warning that holds for every model or file of a run is given once."""
        repeated = record.levelno >= logging.WARNING and record.getMessage() in said
        said.add(record.getMessage())
        return not repeated

    handler.addFilter(is_new)
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        stack.callback(log.removeHandler, handler)
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        if threading.current_thread() is threading.main_thread():
            # As an interrupt, so that scratch files are removed on the way out.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        try:
            return action(args) or 0
        except (BweError, OSError) as error:
            text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
            print(f"{parser.prog}: {text}", file=sys.stderr)
            return FAILED
        except KeyboardInterrupt:
            return INTERRUPTED
