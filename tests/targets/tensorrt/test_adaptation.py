from collections import Counter

import numpy as np
import onnx
import pytest

from bwe.calibration.conversion import convert
from bwe.calibration.feeds import Feeder
from bwe.calibration.graphs import as_float32
from bwe.calibration.layers import find_layers, quantize
from bwe.calibration.streaming import Reference, Streamer
from bwe.graph.editable import Graph
from bwe.targets.tensorrt.adaptation import adapt
from bwe.targets.tensorrt.lint import lint
from tests.calibration.graphs import HOP, Builder, small_model

NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
PHASES = np.eye(3, dtype="f4")[:, None, None]


def operators_left(g, result):
    """Checks that adapting keeps `result`'s values, and returns the operators that it leaves."""
    model = g.finish(g.add("Resize", g.add("Reshape", result, [g.streams, 1, -1]), "", "", [g.streams, 1, HOP]))
    adapted = adapt(model, optimize=True)
    onnx.checker.check_model(adapted, full_check=True)
    feed, seen = {"audio": g.random.standard_normal((1, g.streams, 1, HOP)).astype("f4")}, []
    for graph in (model, adapted):
        Streamer(graph, [result]).run(feed, seen.extend)
    assert (seen[1].shape, seen[1].dtype) == (seen[0].shape, seen[0].dtype)
    np.testing.assert_allclose(seen[1], seen[0], atol=1e-5)
    return Counter(node.op_type for node in adapted.graph.node[:-2])


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions_and_pools_keep_their_values(seed):
    g = Builder(streams=1 + seed % 2, seed=seed)
    space = [[40], [5, 8]][seed // 2 % 2]
    kernel, strides, dilations = (g.random.integers(1, top, len(space)).tolist() for top in (4, 3, 3))
    x = g.add("Reshape", g.audio, [g.streams, 4, *space])
    if seed % 3 == 0:
        result = g.add("AveragePool", x, kernel_shape=kernel, strides=strides)
    else:
        shape, group, kernel = ((4 + 8 * (seed > 11), 1), 4, kernel) if seed % 3 == 1 else ((3, 4), 1, [1] * len(space))
        bias = [g.weights(shape[0])] * (seed % 5 > 0)
        result = g.add("Conv", x, g.weights(*shape, *kernel), *bias, strides=strides, dilations=dilations, group=group)
    assert not operators_left(g, result).keys() & {"Conv", "AveragePool"}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "kept"),
    [
        ("Resize", ["", np.array([1, 1, 1, 3], "f4")], NEAREST, False),
        ("Resize", ["", np.array([1, 1, 1, 2.003], "f4")], NEAREST, True),
        ("Resize", ["", np.array([1, 1, 1, 2], "f4")], NEAREST | {"mode": "linear"}, True),
        ("Conv", [np.ones((1, 1, 1, 3), "f4")], {"pads": [0, 1, 0, 1]}, True),
        ("Conv", [np.ones((1, 1, 1, 3), "f4")], {"auto_pad": "SAME_UPPER"}, True),
        ("Conv", [np.ones((2, 1, 1, 3), "f4")], {}, True),
        ("Conv", [np.ones((1, 1, 1, 33), "f4")], {}, True),
        ("Conv", [np.ones((1, 1, 1, 32), "f4")], {}, False),
        ("Conv", [PHASES], {"strides": [1, 3]}, False),
        ("Conv", [PHASES], {"strides": [1, 2]}, True),
        ("Conv", [PHASES], {"strides": [1, 3], "dilations": [1, 2]}, True),
        ("Conv", [PHASES], {"strides": [1, 3], "pads": [0, 1, 0, 0]}, True),
        ("Conv", [PHASES, np.ones(3, "f4")], {"strides": [1, 3]}, True),
        ("Conv", [PHASES[::-1]], {"strides": [1, 3]}, True),
        ("AveragePool", [], {"kernel_shape": [1, 20], "strides": [1, 20]}, False),
        ("AveragePool", [], {"kernel_shape": [1, 3], "strides": [1, 3], "ceil_mode": 1}, True),
    ],
)
def test_only_exact_cases_are_rewritten(op, inputs, attributes, kept):
    g = Builder()
    assert (op in operators_left(g, g.add(op, g.audio, *inputs, **attributes))) == kept


def test_convolutions_that_read_a_tensor_alike_become_one():
    g = Builder(streams=2)
    x = g.add("Reshape", g.audio, [2, 4, 40])
    parts = [
        g.add("Conv", x, g.weights(3, 4, 3)),
        g.add("Conv", x, g.weights(2, 4, 3), pads=[2, 0]),
        g.add("Conv", x, g.weights(5, 4, 3), g.weights(5)),
        g.add("Conv", x, g.weights(2, 4, 2)),
        g.add("Conv", g.add("Tanh", x), g.weights(3, 4, 3)),
        *(g.add("Conv", x, g.weights(4, 2, 3), group=2) for _ in range(2)),
        g.add("Conv", x, g.weights(1, 4, 3), g.weights(1)),
    ]
    result = g.add("Concat", *(g.add("Reshape", part, [2, -1]) for part in parts), axis=1)
    assert operators_left(g, result)["Conv"] == len(parts) - 2


@pytest.mark.parametrize(
    ("forth", "back", "axis", "bias", "kept"),
    [
        ([0, 2, 3, 1], [0, 3, 1, 2], -1, True, 0),
        ([0, 2, 3, 1], [0, 3, 1, 2], 3, False, 0),
        ([0, 3, 2, 1], [0, 3, 2, 1], 2, True, 0),
        ([0, 2, 3, 1], [0, 2, 3, 1], -1, True, 2),
    ],
)
def test_a_norm_between_transposes_that_cancel_needs_neither(forth, back, axis, bias, kept):
    g, shape = Builder(streams=2), np.array([2, 4, 5, 8])
    turned = g.add("Transpose", g.add("Reshape", g.audio, shape), perm=forth)
    affine = [g.weights(*shape[forth][axis:].tolist()) for _ in range(1 + bias)]
    result = g.add("Transpose", g.add("LayerNormalization", turned, *affine, axis=axis, epsilon=0.1), perm=back)
    assert operators_left(g, result)["Transpose"] == kept


def test_narrow_graphs_keep_their_arithmetic():
    model = small_model()
    probes = Feeder(model).probes()
    half = convert(model, "fp16")
    expected = Reference.of(model, probes)
    adapted = adapt(half, optimize=True)
    assert abs(expected.error_of_graph(adapted).band_snr_db - expected.error_of_graph(half).band_snr_db) < 1
    int8 = quantize(model, dict.fromkeys(find_layers(Graph.from_proto(model))[1:], 4.0))
    unpacked = adapt(int8, optimize=False)
    assert Reference.of(as_float32(int8, rounding=True), probes).error_of_graph(unpacked).snr_db > 100
    assert lint(adapted) == lint(unpacked) == []
