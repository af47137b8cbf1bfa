"""The errors that users can cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class BweError(Exception):
    """A refusal or failure whose message names the cause and, where there is one, the way out."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a missing optional package into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BweError(f"this needs {error.name}; in the bwe-edge folder, run: pip install '.[{extra}]'") from error


def check_version(name: object, found: int, newest: int) -> None:
    """Refuse stored data that a later release wrote."""
    if found > newest:
        raise BweError(f"{name} has format version {found}; upgrade bwe-edge, which reads {newest}")
