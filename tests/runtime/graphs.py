"""Tiny hand-made step graphs whose right output is plain to see."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bwe.contract import METADATA_KEY, Contract, Signal
from bwe.runtime.model import Model
from bwe.runtime.onnx import OnnxBackend

HOP = 80
DELAY = 3
SLACK_HOPS = 8


def repeater(*, guided=False, streams=1, rate=16000, delay=DELAY, hop=HOP):
    """Repeats each sample twice, `delay` input samples late. Guided, it adds a hundredth of each hop's code."""
    constants = {"zero": [0], "hop": [hop], "end": [hop + delay], "time": [2], "last": [3], "flat": [streams, 1, -1]}
    constants = {name: np.array(value, np.int64) for name, value in constants.items()}
    inputs = [helper.make_tensor_value_info("audio", TensorProto.FLOAT, [streams, 1, hop])]
    signals = {"audio": Signal(2, hop, 0, rate)}
    nodes = []
    if guided:
        constants["scale"] = np.array([0.01], np.float32)
        inputs.append(helper.make_tensor_value_info("side_info", TensorProto.INT32, [streams, 1]))
        signals["side_info"] = Signal(1, 1, range=[0, 15], lost=-1, slack=SLACK_HOPS)
        nodes = [
            helper.make_node("Cast", ["side_info"], ["code"], to=TensorProto.FLOAT),
            helper.make_node("Mul", ["code", "scale"], ["scaled"]),
            helper.make_node("Unsqueeze", ["scaled", "time"], ["offset"]),
            helper.make_node("Add", ["audio", "offset"], ["shifted"]),
        ]
    nodes += [
        helper.make_node("Concat", ["state_in_0", "shifted" if guided else "audio"], ["history"], axis=2),
        helper.make_node("Slice", ["history", "hop", "end", "time"], ["state_out_0"]),
        helper.make_node("Slice", ["history", "zero", "hop", "time"], ["late"]),
        helper.make_node("Unsqueeze", ["late", "last"], ["column"]),
        helper.make_node("Concat", ["column", "column"], ["pairs"], axis=3),
        helper.make_node("Reshape", ["pairs", "flat"], ["audio_out"]),
    ]
    graph = helper.make_graph(
        nodes,
        "repeater",
        [*inputs, helper.make_tensor_value_info("state_in_0", TensorProto.FLOAT, [streams, 1, delay])],
        [
            helper.make_tensor_value_info("audio_out", TensorProto.FLOAT, [streams, 1, 2 * hop]),
            helper.make_tensor_value_info("state_out_0", TensorProto.FLOAT, [streams, 1, delay]),
        ],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    outputs = {"audio_out": Signal(2, 2 * hop, 2 * delay, rate and 2 * rate)}
    contract = Contract(signals, outputs, "repeater", streams=streams, weights="ab" * 32 if guided else None)
    helper.set_model_props(model, {METADATA_KEY: contract.to_json()})
    return model


def noise(samples, seed=0):
    return np.random.default_rng(seed).uniform(-0.4, 0.4, samples).astype(np.float32)


def running(**options):
    """`repeater` as a model on ONNX Runtime."""
    return Model(OnnxBackend(repeater(**options).SerializeToString()))
