"""How each ONNX operator becomes tensor operations, one family a file. Importing a family registers its rules."""

from bwe.targets.c.ops import arithmetic, convolution, movement, products, recurrent, reductions, resize, scatter  # noqa: F401
from bwe.targets.c.ops.operation import RULES, Operation

__all__ = ["RULES", "Operation"]
