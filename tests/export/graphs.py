"""Offline graphs built node by node, and a comparison with them that shares no code with the export's own check."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bwe.runtime.onnx import inference_session
from tests.speech import snr_db
from tests.targets.c.graphs import assert_close, random_hops, run_native, run_reference

END = 2**63 - 1


class Builder:
    """`b.Conv(x, b.weights(4, 4, 3), pads=[2, 0])` adds a node. Lists become int64 constants, floats float32 ones."""

    def __init__(self, seed=0, opset=17):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, name, *shape, kind=onnx.TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(max(np.prod(shape[1:]), 1))).astype(np.float32)

    def _operand(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op):
        def add(*operands, outputs=1, name=None, **attributes):
            name = name or f"{op}{len(self.nodes)}"
            results = [f"{name}:{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, map(self._operand, operands), results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def length(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def lags(self, x, axis):
        """Query position minus key position, for every pair of steps of `x`."""
        steps = self.Range(0, self.length(x, axis), 1)
        return self.Sub(self.Unsqueeze(steps, [1]), steps)

    def attention(self, x, width, back=None, ahead=0):
        """Self-attention on `[batch, time, width]`; `back` and `ahead` are None for no limit."""
        q, k, v = (self.Add(self.MatMul(x, 2 * self.weights(width, width)), self.weights(width)) for _ in range(3))
        scores, lags = self.MatMul(q, self.Transpose(k, perm=[0, 2, 1])), self.lags(x, 1)
        if ahead is not None:
            scores = self.Where(self.Less(lags, -ahead), -np.inf, scores)
        if back is not None:
            scores = self.Add(scores, self.Where(self.Less(lags, back), 0.0, -1e9))
        return self.MatMul(self.Softmax(scores, axis=-1, name=f"attention{len(self.nodes)}"), v)

    def recurrent(self, op, x, inputs, width, **attributes):
        """A layer on `[time, batch, inputs]`, with its directions summed."""
        gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * width
        ways = 2 if attributes.get("direction") == "bidirectional" else 1
        weights = [2 * self.weights(ways, gates, size) for size in (inputs, width)]
        y = getattr(self, op)(x, *weights, self.weights(ways, 2 * gates), hidden_size=width, **attributes)
        return self.ReduceSum(y, [1], keepdims=0)

    def model(self, *outputs):
        graph = helper.make_graph(self.nodes, "offline", self.inputs, [], self.constants)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])


def contract(step, key="bwe.stream"):
    return json.loads(next(entry.value for entry in step.metadata_props if entry.key == key))


def zero_state(step):
    types = {value.name: value.type.tensor_type for value in step.graph.input if value.name.startswith("state_in_")}
    return {
        name: np.zeros([dim.dim_value for dim in kind.shape.dim], helper.tensor_dtype_to_np_dtype(kind.elem_type))
        for name, kind in types.items()
    }


def noise(step, hops, seed=1):
    """`hops` hops of every signal input."""
    rng, signals = np.random.default_rng(seed), {}
    for value in step.graph.input:
        if signal := contract(step)["inputs"].get(value.name):
            kind = value.type.tensor_type
            shape = [dim.dim_value * (hops if axis == signal["axis"] else 1) for axis, dim in enumerate(kind.shape.dim)]
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            values = rng.standard_normal(shape) / 3 if dtype.kind == "f" else rng.integers(-1, 16, shape)
            signals[value.name] = values.astype(dtype)
    return signals


def drive(step, signals, hops, state=None):
    """Every output over `hops` hops, its delay included. `state` is advanced in place."""
    session, described = inference_session(step.SerializeToString()), contract(step)
    state, pieces = zero_state(step) if state is None else state, []
    for hop in range(hops):
        feeds = dict(signals)
        for name, signal in described["inputs"].items():
            if signal["axis"] is not None:
                feeds[name] = signals[name].take(range(hop * signal["hop"], (hop + 1) * signal["hop"]), signal["axis"])
        pieces.append(dict(zip([v.name for v in session.get_outputs()], session.run(None, feeds | state), strict=True)))
        state.update({name: pieces[-1].pop(name.replace("_in_", "_out_")) for name in state})
    return {n: np.concatenate([piece[n] for piece in pieces], s["axis"]) for n, s in described["outputs"].items()}


def run_offline(offline, signals):
    session = inference_session(offline.SerializeToString())
    return dict(zip([value.name for value in session.get_outputs()], session.run(None, signals), strict=True))


def assert_streams(offline, step, hops):
    """Streamed equals offline to 90 dB over `hops` hops of noise and then a tail of zeros, from the first step
    that the export does not say differs."""
    described = contract(step)
    tail = max(-(-signal["delay"] // signal["hop"]) for signal in described["outputs"].values())
    signals = noise(step, hops)
    for name, signal in described["inputs"].items():
        if signal["axis"] is not None:
            pads = [(0, (tail + 16) * signal["hop"] * (a == signal["axis"])) for a in range(signals[name].ndim)]
            signals[name] = np.pad(signals[name], pads)
    # Each stream alone, since the offline graph's batch may be fixed at one.
    count = described["streams"]
    alone = [run_offline(offline, {n: np.split(x, count)[i] for n, x in signals.items()}) for i in range(count)]
    expected = {name: np.concatenate([outputs[name] for outputs in alone]) for name in described["outputs"]}
    found = drive(step, signals, hops + tail)
    for name, signal in described["outputs"].items():
        steps = np.arange(contract(step, "bwe.export").get("differing_steps", {}).get(name, 0), hops * signal["hop"])
        assert len(steps)
        streamed = found[name].take(steps + signal["delay"], signal["axis"])
        assert snr_db(expected[name].take(steps, signal["axis"]), streamed) >= 90, name


def assert_natively(step, hops):
    """Generated C gives what ONNX Runtime does."""
    inputs = random_hops(step, hops)
    with tempfile.TemporaryDirectory() as directory:
        found = run_native(step, inputs, Path(directory))
    for name, expected in run_reference(step, inputs).items():
        assert_close(found[name], expected, 90)
