"""onnxsim, kept from the fusions that would cost the other targets more than they save."""

from __future__ import annotations

import sys
from types import ModuleType

import onnx

from bwe.errors import BweError

# These leave opset 17, or the forms of cache and mask that the C generator and TensorRT are given.
_NEVER = ["fuse_attention", "fuse_gqa", "fuse_rope", "fuse_gelu", "fuse_rms_norm", "fuse_qkv", "rewrite_where"]
# A scale folded into FP16 weights would double the bytes that the C generator must store them in.
_WIDEN_WEIGHTS = ["fuse_mul_into_conv", "fuse_preceding_mul_into_conv"]


def _onnxsim() -> ModuleType:
    """Import onnxsim without the second that it spends on loading PyTorch, where installed, for a quantiser."""
    hidden = "torch" not in sys.modules and "onnxsim" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import onnxsim
    finally:
        if hidden:
            del sys.modules["torch"]
    return onnxsim


def simplify(model: onnx.ModelProto, plain: bool) -> onnx.ModelProto:
    """Fold constants, and merge nodes that repeat or follow each other.

    Before:  Add(Conv(x, Transpose(weights)), bias)
    After:   Conv(x, transposed weights, bias)
    """
    skipped = _NEVER if plain else _NEVER + _WIDEN_WEIGHTS
    try:
        simplified, _ = _onnxsim().simplify(model, skipped_optimizers=skipped)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise BweError(f"onnxsim cannot simplify the step graph: {str(error).strip()}") from error
    return simplified
