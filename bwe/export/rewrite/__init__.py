"""The streaming rewrite: an offline ONNX graph in, a graph that advances by one hop out.

Each operator family has a module, and importing it registers its rules.
"""

from bwe.export.rewrite import control, convolution, crop, frames, indexing, layout, loop, recurrent, resize  # noqa: F401
from bwe.export.rewrite.context import Options
from bwe.export.rewrite.driver import LONGEST_HOP, Rewritten, rewrite
from bwe.export.rewrite.errors import NotStreamableError

__all__ = ["LONGEST_HOP", "NotStreamableError", "Options", "Rewritten", "rewrite"]
