"""A small step graph with the parts that matter to precision, and data to calibrate it on."""

import numpy as np
import onnx
import soundfile

from bwe import audio
from bwe.contract import METADATA_KEY, STATE_IN, STATE_OUT, Contract, Signal
from bwe.graph.editable import Graph, Node

HOP = 160
STEPS = 20
WIDTH = 32


class Builder(Graph):
    """Builds step graphs on `[streams, channels, 1, time]`, with seeded weights."""

    def __init__(self, streams=1, seed=0):
        super().__init__()
        self.streams, self.random = streams, np.random.default_rng(seed)
        self.inputs, self.outputs = ["audio"], ["audio_out"]
        self.types = {name: (np.dtype("f4"), (streams, 1, HOP)) for name in ("audio", "audio_out")}
        self.audio = self.add("Unsqueeze", "audio", [2])

    def weights(self, *shape, gain=1.0):
        return (gain * self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("f2").astype("f4")

    def state(self, channels, steps):
        key = len(self.inputs) - 1
        for side, prefix in ((self.inputs, STATE_IN), (self.outputs, STATE_OUT)):
            side.append(f"{prefix}{key}")
            self.types[side[-1]] = np.dtype("f4"), (self.streams, channels, 1, steps)
        return self.inputs[-1], self.outputs[-1]

    def conv(self, name, x, weights, stride=1, groups=1, dilation=1):
        self.scope = name
        if past := (weights.shape[-1] - 1) * dilation + 1 - stride:
            old, new = self.state(weights.shape[1] * groups, past)
            x = self.add("Concat", old, x, axis=3)
            self.rename({self.slice(x, 3, -past, 1 << 30): new})
        bias = [] if name == "analysis" else [self.weights(len(weights), gain=0.1)]
        return self.add("Conv", x, weights, *bias, strides=[1, stride], group=groups, dilations=[1, dilation])

    def finish(self, result, rate=16000, weights=None):
        self.nodes.append(Node("Reshape", [result, self.operand([self.streams, 1, HOP])], ["audio_out"]))
        model = onnx.shape_inference.infer_shapes(self.to_proto(), strict_mode=True)
        signal = Signal(2, HOP, 0, rate)
        contract = Contract({"audio": signal}, {"audio_out": signal}, "small", streams=self.streams, weights=weights)
        onnx.helper.set_model_props(model, {METADATA_KEY: contract.to_json()})
        return model


def small_model(streams=1, seed=0, inner_gain=1.0, outlier=1.0, **contract):
    """A filter bank whose bands are scaled by gains, which separable convolutions find from the bands' log powers.

    `inner_gain` scales one hidden tensor up and down again; `outlier` does so to one channel of another.
    """
    g = Builder(streams, seed)
    bands = g.conv("analysis", g.audio, g.weights(8, 1, 1, 32), stride=8)
    x = g.add("Log", g.add("Add", g.add("Mul", bands, bands), np.float32(1e-9)))
    x = g.conv("entry", g.add("Tanh", g.add("Mul", x, np.float32(0.1))), g.weights(WIDTH, 8, 1, 1))
    for block, dilation in enumerate((1, 2)):
        y = g.add("Transpose", x, perm=[0, 2, 3, 1])
        y = g.add("Transpose", g.add("LayerNormalization", y, np.ones(WIDTH, "f4"), axis=-1), perm=[0, 3, 1, 2])
        y = g.conv(f"depthwise{block}", y, g.weights(WIDTH, 1, 1, 7), groups=WIDTH, dilation=dilation)
        scale = np.full((WIDTH, 1, 1), 1 if block else inner_gain, "f4")
        scale[0] *= outlier if block else 1
        y = g.conv(f"pointwise{block}", g.add("Mul", y, scale), g.weights(WIDTH, WIDTH, 1, 1) / scale)
        x = g.add("Add", x, g.add("Tanh", y))
    gains = g.add("Sigmoid", g.conv("exit", x, g.weights(8, WIDTH, 1, 1)))
    return g.finish(g.add("Transpose", g.add("Mul", bands, gains), perm=[0, 2, 3, 1]), **contract)


def write_recordings(folder):
    speech, rate = audio.read(audio.SAMPLE)
    for index, part in enumerate(np.array_split(speech, 3)):
        soundfile.write(folder / f"{index}.flac", part, rate)
    return folder
