"""Small step graphs, and the comparison of generated C with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bwe.calibration.bounding import bounded_codes
from bwe.contract import METADATA_KEY, STATE_IN, STATE_OUT, Contract, Signal
from bwe.runtime.native import NativeBackend
from bwe.runtime.onnx import inference_session
from bwe.targets.c import build_library


class Builder:
    """`builder.Add(x, 1.0)` adds a node and returns its output's name. Anything but a name becomes a constant."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.outputs, self.states = [], [], [], [], []

    def input(self, *shape, dtype=np.float32, name=None):
        name = name or f"input{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def output(self, value, name=None):
        name = name or f"output{len(self.outputs)}"
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(name)
        return name

    def state(self, *shape, dtype=np.float32):
        name = self.input(*shape, dtype=dtype, name=f"{STATE_IN}{len(self.states)}")
        self.states.append(name)
        return name

    def update(self, state, value):
        self.output(value, state.replace(STATE_IN, STATE_OUT))

    def history(self, new, shape, axis, dtype=np.float32):
        state = self.state(*shape, dtype=dtype)
        window = self.Concat(state, new, axis=axis)
        self.update(state, self.Slice(window, [-shape[axis]], [2**31], [axis]))
        self.nodes.pop()
        self.nodes[-1].output[0] = self.outputs[-1]
        return window

    def weights(self, *shape):
        """Values that FP16 holds exactly, like those of the bundled models."""
        values = self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return values.astype(np.float16).astype(np.float32)

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand)
        if not isinstance(operand, np.ndarray | np.generic) and array.dtype == np.float64:
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op):
        def add(*operands, outputs=1, **attributes):
            names = [f"{op}{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op, list(map(self._name, operands)), names, names[0], **attributes))
            return names[0] if outputs == 1 else names

        return add

    def model(self, name="model", rate=None):
        graph = helper.make_graph(self.nodes, "test", self.inputs, [], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        inferred = {value.name: value for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
        model.graph.output.extend(inferred[name] for name in self.outputs)

        def signals(values):
            shapes = {value.name: value.type.tensor_type.shape.dim for value in values}
            return {
                name: Signal(len(dims) - 1, dims[-1].dim_value, rate=rate) if dims else Signal(None, 1)
                for name, dims in shapes.items()
                if not name.startswith((STATE_IN, STATE_OUT))
            }

        contract = Contract(signals(model.graph.input), signals(model.graph.output), name)
        helper.set_model_props(model, {METADATA_KEY: contract.to_json()})
        return model


def random_hops(model, hops, seed=1):
    random, inputs = np.random.default_rng(seed), {}
    for value in model.graph.input:
        if not value.name.startswith(STATE_IN):
            inputs[value.name] = (random.standard_normal((hops, *_zeros(value).shape)) * 2).astype(_zeros(value).dtype)
    return inputs


def _zeros(value):
    tensor = value.type.tensor_type
    return np.zeros([dim.dim_value for dim in tensor.shape.dim], helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def run_reference(model, inputs):
    """Outputs `[hops, *shape]` by name, from ONNX Runtime."""
    session = inference_session(model.SerializeToString())
    states = {value.name: _zeros(value) for value in model.graph.input if value.name.startswith(STATE_IN)}
    names, hops = [value.name for value in model.graph.output], []
    for hop in zip(*inputs.values(), strict=True):
        feed = {name: np.asarray(value) for name, value in zip(inputs, hop, strict=True)}
        hops.append(dict(zip(names, session.run(names, feed | states), strict=True)))
        states = {name: hops[-1][name.replace(STATE_IN, STATE_OUT)] for name in states}
    return {name: np.stack([hop[name] for hop in hops]) for name in names if not name.startswith(STATE_OUT)}


def run_session(session, inputs):
    hops = []
    for hop in zip(*inputs.values(), strict=True):
        for name, value in zip(inputs, hop, strict=True):
            session.inputs[name][...] = value
        session.step()
        hops.append({name: value.copy() for name, value in session.outputs.items()})
    return {name: np.stack([hop[name] for hop in hops]) for name in session.outputs}


def run_native(model, inputs, directory):
    build_library(model, directory)
    return run_session(NativeBackend(directory).session(), inputs)


def assert_close(actual, expected, decibels=100):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    actual, expected = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    assert np.linalg.norm(actual - expected) <= np.linalg.norm(expected) * 10 ** (-decibels / 20)


def speech_like(name="model"):
    """A little of everything that the bundled models have: filter banks, gates, norms, a ring, a GRU, a counter."""
    b = Builder()
    audio = b.input(1, 1, 80, name="audio")
    x = b.Conv(b.history(audio, (1, 1, 12), 2), b.weights(24, 1, 16), b.weights(24), strides=[4])
    x = b.Transpose(b.LayerNormalization(b.Transpose(x, perm=[0, 2, 1]), b.weights(24), b.weights(24)), perm=[0, 2, 1])
    x = b.Conv(b.history(x, (1, 24, 180), 2), b.weights(24, 1, 7), group=24, dilations=[30])
    select, value = b.Split(b.Conv(x, b.weights(64, 24, 1), b.weights(64)), axis=1, outputs=2)
    x = b.Transpose(b.Mul(b.Softmax(select, axis=1), b.Tanh(value)), perm=[2, 0, 1])
    hidden, counter = b.state(1, 1, 8), b.state(1, 1, dtype=np.int32)
    x, last = b.GRU(x, b.weights(1, 24, 32) * 16, b.weights(1, 24, 8), None, None, hidden, hidden_size=8, outputs=2)
    b.update(hidden, last)
    b.update(counter, b.Add(b.Min(counter, np.int32(5)), np.int32(1)))
    x = b.Where(b.Greater(counter, np.int32(0)), b.Transpose(b.Reshape(x, [1, 20, 8]), perm=[0, 2, 1]), 0.0)
    b.output(b.ConvTranspose(b.history(x, (1, 8, 1), 2), b.weights(8, 1, 16), strides=[8], pads=[8, 8]), "audio_out")
    return b.model(name, rate=16000)


def quantized(name="model", past=11):
    """8-bit layers with large weights that a hop uses once, around a ring that one of them writes, and a GRU."""
    b = Builder()

    def dense(x, inputs, outputs):
        scale, zero = np.float32(1 / 32), np.int8(0)
        x = b.DequantizeLinear(b.QuantizeLinear(x, scale, zero), scale, zero)
        codes = b.random.integers(-127, 128, (inputs, outputs), np.int8)
        return b.MatMul(x, b.DequantizeLinear(codes, np.float32(1 / 512), zero))

    x = dense(dense(b.input(1, 1, 80, name="audio"), 80, 128), 128, 64)
    window, hidden = b.history(x, (1, past, 64), 1), b.state(1, 1, 64)
    x = b.Add(b.ReduceMean(b.Mul(window, b.weights(past + 1, 1)), axes=[1]), x)
    _, last = b.GRU(
        x, b.weights(1, 192, 64) * 8, b.weights(1, 192, 64) * 8, None, None, hidden, hidden_size=64, outputs=2
    )
    b.update(hidden, last)
    b.output(b.MatMul(last, b.weights(64, 80)), "audio_out")
    return b.model(name, rate=16000)


def attending(name="model", gain=1.0):
    """Eight heads of 20 over 96 hops, after an INT8 layer with bounded weights, or with no `gain` a float one."""
    b = Builder()
    x, weights = b.input(1, 1, 64, name="audio"), b.weights(480, 1, 64)
    if gain:
        (codes, scales), scale, zero = bounded_codes(weights * gain, 1e-12), np.float32(1 / 16), np.int8(0)
        x = b.DequantizeLinear(b.QuantizeLinear(x, scale, zero), scale, zero)
        x = b.MatMul(x, b.DequantizeLinear(codes[:, 0].T.copy(), scales.ravel(), np.zeros(480, np.int8), axis=1))
    else:
        x = b.MatMul(x, weights[:, 0].T.copy())
    query, key, value = b.Split(b.Reshape(x, [1, 24, 1, 20]), axis=1, outputs=3)
    keys, values = (b.history(new, (1, 8, 95, 20), 2) for new in (key, value))
    scores = b.MatMul(b.Mul(query, 0.1 / (gain or 1) ** 2), b.Transpose(keys, perm=[0, 1, 3, 2]))
    b.output(b.Reshape(b.MatMul(b.Softmax(scores, axis=3), values), [1, 1, 160]), "audio_out")
    return b.model(name, rate=16000)
