"""Real-time speech bandwidth extension."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from bwe.errors import BweError

if TYPE_CHECKING:
    from bwe.export.pipeline import export_stream
    from bwe.loading import load
    from bwe.runtime.batch import Batch
    from bwe.runtime.model import Model
    from bwe.runtime.side_info import SideInfo
    from bwe.runtime.stream import Stream
    from bwe.widening.chain import Chain, widen

# ONNX Runtime reports its use to Microsoft unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["Batch", "BweError", "Chain", "Model", "SideInfo", "Stream", "export_stream", "load", "widen"]

# Imported on first use, so that running a model does not pay for the exporter or for audio libraries.
_HOMES = {
    "Batch": "runtime.batch",
    "Chain": "widening.chain",
    "Model": "runtime.model",
    "SideInfo": "runtime.side_info",
    "Stream": "runtime.stream",
    "export_stream": "export.pipeline",
    "load": "loading",
    "widen": "widening.chain",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bwe' has no attribute {name!r}")
    return getattr(import_module(f"bwe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
