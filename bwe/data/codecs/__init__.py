"""The codecs that make training and evaluation inputs. A codec is named as `NAME[:SETTING]`, such as `opus:9`."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from bwe.data.codecs.base import Codec
from bwe.errors import BweError

CLEAN = "clean"
_MAKERS = {
    "opus": ("opus", "opus"),
    "amr-wb": ("amr", "amr_wb"),
    "amr-nb": ("amr", "amr_nb"),
    "g711": ("itu", "g711"),
    "g722": ("itu", "g722"),
    "lyra": ("lyra", "lyra"),
    "command": ("command", "wideband_command"),
    "command-nb": ("command", "narrowband_command"),
}


@cache
def find_codec(spec: str) -> Codec | None:
    """The codec that `spec` names, or None for `clean`. Only its own library is loaded."""
    name, _, setting = spec.partition(":")
    if spec == CLEAN:
        return None
    if name not in _MAKERS:
        raise BweError(f"unknown codec {spec!r}; the codecs are {CLEAN}, {', '.join(_MAKERS)}")
    module, maker = _MAKERS[name]
    try:
        return getattr(import_module(f"{__name__}.{module}"), maker)(setting)
    except ValueError as error:
        raise BweError(f"codec {spec!r}: {error}") from error
