"""Typed tables of settings."""

from __future__ import annotations

from typing import Any

import msgspec

from bwe.errors import BweError


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a recipe. A misspelt key is refused, never ignored."""


def parse_settings[T](kind: type[T], table: dict[str, Any], where: str) -> T:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise BweError(f"{where}: {error}") from error
