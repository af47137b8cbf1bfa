"""Parts of graphs that depend on the position or the length."""

import numpy as np
import onnx

from bwe import BweError
from bwe.export.pipeline import export_stream
from tests.export.graphs import assert_streams
from tests.export.rewrite.test_random_graphs import pick

FLOAT, INT = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
N = {"name": "culprit"}
HOP = 64
WHOLE = "length of the whole input"


def steps(b, x, axis=1):
    return b.Range(0, b.length(x, axis), 1)


def real(b, values):
    return b.Cast(values, to=FLOAT)


def ones(b, x):
    return b.ConstantOfShape(b.length(x, [1]), value=onnx.numpy_helper.from_array(np.ones(1, np.float32)))


def ramp(far):
    return np.linspace(0, 1, far, dtype=np.float32)


def size(b, x):
    return b.length(x, [1])


def random_integers(b, leaves, far, depth):
    """Sums, bounds, quotients and choices of `leaves`, with constants that are small or as large as `far`."""
    if depth == 0:
        return pick(b, *leaves)
    left, right = (random_integers(b, leaves, far, depth) for depth in (depth - 1, int(b.rng.integers(depth))))
    number = int(b.rng.integers(2, pick(b, 9, far)))
    return pick(
        b,
        lambda: pick(b, b.Add, b.Sub, b.Min, b.Max)(left, right),
        lambda: pick(b, b.Sub, b.Min, b.Max, b.Div, b.Mod)(left, number),
        lambda: pick(b, b.Sub, b.Min, b.Max, b.Div, b.Mod)(left, number),
        lambda: b.Abs(b.Sub(left, number)),
        lambda: b.Where(pick(b, b.Less, b.Equal, b.Greater)(left, number), right, pick(b, 0, left)),
    )()


def streams_or_is_refused(offline, hop, hops):
    try:
        step = export_stream(offline, hop)
    except BweError:
        return False
    assert_streams(offline, step, hops)
    return True
