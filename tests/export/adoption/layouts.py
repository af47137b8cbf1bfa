"""Graphs with caches, in the layouts that people write, and a comparison that shares no code with the export's."""

import io
import warnings

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper

from bwe.runtime.onnx import inference_session
from tests.export.graphs import END, Builder, contract, drive, noise
from tests.speech import snr_db


def named(b, **outputs):
    """The model of a `Builder`, with these names for its outputs."""
    b.nodes += [helper.make_node("Identity", [source], [name]) for name, source in outputs.items()]
    return b.model(*outputs)


def traced(function, inputs, outputs, opset=17, dynamo=False):
    """`function` of the `inputs`, which are given by name, through PyTorch's exporter."""

    class Module(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    file, example = io.BytesIO(), tuple(x if torch.is_tensor(x) else torch.zeros(x) for x in inputs.values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": list(inputs), "output_names": outputs}
        if dynamo:
            return torch.onnx.export(Module().eval(), example, verbose=False, **names).model_proto
        torch.onnx.export(Module(), example, file, dynamo=False, opset_version=opset, **names)
    return onnx.load_from_string(file.getvalue())


def weights(*shape):
    return torch.from_numpy(Builder(sum(shape)).weights(*shape))


def convolution(x_shape=(1, 4, 3), stride=1, names=("cache", "cache_out")):
    b = Builder()
    window = b.Concat(b.input(names[0], x_shape[0], x_shape[1], 6), b.input("x", *x_shape), axis=2)
    y = b.Conv(window, b.weights(x_shape[1], x_shape[1], 6 + stride), b.weights(x_shape[1]), strides=[stride])
    return named(b, y=b.Tanh(y), **{names[1]: b.Slice(window, [-6], [END], [2])})


def packed_in_place():
    """As GTCRN: the layers' caches are stretches of one tensor, which is assigned to."""
    kernels = [weights(4, 4, 3, 1) + k / 9 for k in range(3)]

    def step(x, cache):
        cache = cache.clone()
        for kernel, (start, end) in zip(kernels, ((0, 2), (2, 6), (6, 16)), strict=True):
            window = torch.cat([cache[:, :, start:end], x], 2)
            cache[:, :, start:end] = window[:, :, 1:]
            dilation = (end - start) // 2
            x = torch.tanh(F.conv_transpose2d(window, kernel, padding=(2 * dilation, 0), dilation=(dilation, 1)))
        return x, cache

    return traced(step, {"mix": (1, 4, 1, 5), "conv_cache": (1, 4, 16, 5)}, ["enh", "conv_cache_out"], opset=11)


def flat():
    """Every cache in one vector, a running mean among them."""
    first, second = weights(4, 4, 3), weights(2, 4, 5)

    def step(x, state):
        a, mean, c = state.split([8, 4, 16])
        one = torch.cat([a.view(1, 4, 2), x], 2)
        mean = 0.9 * mean + 0.1 * x.mean(2)[0]
        two = torch.cat([c.view(1, 4, 4), torch.tanh(F.conv1d(one, first)) - mean[:, None]], 2)
        return F.conv1d(two, second), torch.cat([one[..., -2:].flatten(), mean, two[..., -4:].flatten()])

    return traced(step, {"x": (1, 4, 3), "state_in": (28,)}, ["y", "state_out"])


def rolled():
    kernel = weights(3, 4, 9)

    def step(x, buffer):
        buffer = torch.roll(buffer, -1, 2)
        buffer[:, :, -1] = x[:, :, 0]
        return F.conv1d(buffer, kernel), buffer

    return traced(step, {"x": (1, 4, 1), "buffer": (1, 4, 9)}, ["y", "new_buffer"])


def queue():
    """A dilated layer that reads only the oldest step."""
    old, new = weights(4, 4, 1), weights(4, 4, 1).flip(0)

    def step(x, queue):
        return F.conv1d(queue[..., :1], old) + F.conv1d(x, new), torch.cat([queue[..., 1:], x], 2)

    return traced(step, {"x": (1, 4, 1), "queue_in": (1, 4, 80)}, ["y", "queue_out"])


def newest_first():
    kernel = weights(3, 4, 5)

    def step(x, past):
        window = torch.cat([x, past], 2)
        return F.conv1d(window, kernel), window[..., :-1]

    return traced(step, {"x": (1, 4, 1), "past": (1, 4, 4)}, ["y", "present"])


def keys_and_values():
    """Two layers' keys and values stacked, with time before the heads, and a count that masks the empty steps."""
    projections = weights(2, 8, 24) * 4

    def step(x, cache, count):
        kept = []
        for layer, projection in zip(cache, projections, strict=True):
            q, k, v = (x @ projection).view(1, 1, 3, 2, 4).unbind(2)
            k, v = torch.cat([layer[0], k], 1), torch.cat([layer[1], v], 1)
            kept.append(torch.stack([k[:, 1:], v[:, 1:]]))
            scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).masked_fill(torch.arange(13) < 12 - count, -1e9)
            x = x + (scores.softmax(-1) @ v.transpose(1, 2)).reshape(1, 1, 8)
        return x, torch.stack(kept), count + 1

    inputs = {"x": (1, 1, 8), "cached_kv": (2, 2, 1, 12, 2, 4), "offset": torch.zeros(1, dtype=torch.int64)}
    return traced(step, inputs, ["y", "new_cached_kv", "new_offset"])


def ring():
    b = Builder()
    x, ring, at = b.input("x", 1, 1, 4), b.input("ring", 70, 4), b.input("position", 1, kind=TensorProto.INT64)
    written = b.ScatterND(ring, b.Unsqueeze(at, [0]), b.Reshape(x, [1, 4]))
    after = b.Mod(b.Add(at, [1]), [70])
    oldest = b.Slice(written, after, b.Add(after, [1]), [0])
    return named(b, y=b.Add(x, oldest), ring_out=written, position_out=after)


def overlap_add():
    kernel = weights(4, 1, 8)

    def step(x, tail):
        y = F.conv_transpose1d(x, kernel, stride=4) + F.pad(tail, (0, 8))
        return y[..., :8], y[..., 8:]

    return traced(step, {"x": (1, 4, 2), "tail": (1, 1, 4)}, ["y", "tail_out"], opset=11)


def dtln(batch=1):
    """Two LSTMs' states in one tensor, with TensorFlow's names."""
    b = Builder(opset=11)
    x, state, finals = (
        b.Transpose(b.input("input_2", batch, 1, 6), perm=[1, 0, 2]),
        b.input("input_3", batch, 2, 6, 2),
        [],
    )
    for layer in range(2):
        parts = (b.Slice(state, [layer, part], [layer + 1, part + 1], [1, 3]) for part in range(2))
        initial = [b.Unsqueeze(b.Squeeze(part, axes=[1, 3]), axes=[0]) for part in parts]
        matrices = [4 * b.weights(1, 24, 6) for _ in range(2)]
        x, *final = b.LSTM(x, *matrices, b.weights(1, 48), "", *initial, hidden_size=6, outputs=3)
        x = b.Squeeze(x, axes=[1])
        finals.append(b.Concat(*(b.Unsqueeze(b.Squeeze(s, axes=[0]), axes=[1, 3]) for s in final), axis=3))
    return named(b, activation_2=b.Sigmoid(b.Transpose(x, perm=[1, 0, 2])), stack_2=b.Concat(*finals, axis=1))


def lstm(names=("h0", "c0", "hn", "cn")):
    """With a free batch and a free length, and the states as PyTorch returns them."""
    b = Builder()
    x, states = (
        b.Transpose(b.input("x", "batch", "time", 3), perm=[1, 0, 2]),
        [b.input(n, 1, "batch", 5) for n in names[:2]],
    )
    y, h, c = b.LSTM(x, 4 * b.weights(1, 20, 3), 4 * b.weights(1, 20, 5), "", "", *states, hidden_size=5, outputs=3)
    return named(b, y=b.Transpose(b.Squeeze(y, [1]), perm=[1, 0, 2]), **{names[3]: c, names[2]: h})


def cells():
    """Two states of one shape, which neither names nor nodes tell apart."""
    b = Builder()
    x, first, second = b.input("x", 1, 1, 3), b.input("a", 1, 5), b.input("b", 1, 5)
    first = b.Tanh(b.Add(b.MatMul(b.Reshape(x, [1, 3]), b.weights(3, 5)), b.MatMul(first, b.weights(5, 5))))
    second = b.Tanh(b.Add(first, b.MatMul(second, b.weights(5, 5))))
    return named(b, y=b.Reshape(b.MatMul(second, b.weights(5, 2)), [1, 1, 2]), p=second, q=first)


def _body(b, build, inputs=()):
    outer, b.nodes = b.nodes, []
    outputs = [onnx.ValueInfoProto(name=name) for name in build()]
    graph = helper.make_graph(b.nodes, "body", inputs, outputs)
    b.nodes = outer
    return graph


def detector():
    """As Silero VAD: a branch for each rate, and one number for a block of any length from 9."""
    b = Builder(opset=16)
    x, state = b.input("input", None, None), b.input("state", 2, None, 4)
    rate = b.input("sr", kind=TensorProto.INT64)

    def branch(name, size):
        frames = b.Conv(b.Unsqueeze(x, [1], name=f"{name}0"), b.weights(4, 1, size), name=f"{name}1")
        return [b.ReduceMax(frames, axes=[2], keepdims=0, name=f"{name}2")]

    wide, narrow = _body(b, lambda: branch("wide", 9)), _body(b, lambda: branch("narrow", 5))
    level = b.If(b.Equal(rate, 16000), then_branch=wide, else_branch=narrow)
    after = b.Tanh(b.Add(b.MatMul(state, b.weights(4, 4)), level))
    return named(b, output=b.ReduceMean(b.Gather(after, 1), axes=[1]), stateN=after)


def first_frame():
    """An If that a cache decides: a running mean starts at the first frame."""
    b = Builder()
    x, mean, seen = b.input("x", 1, 1, 4), b.input("mean_in", 1, 1, 4), b.input("seen_in", 1)
    start = _body(b, lambda: [b.Identity(x, name="start")])
    later = _body(b, lambda: [b.Add(b.Mul(mean, 0.9, name="old"), b.Mul(x, 0.1, name="new"), name="later")])
    mean = b.If(b.Less(seen, 0.5), then_branch=start, else_branch=later)
    return named(b, y=b.Sub(b.Mul(x, 2.0), mean), mean_out=mean, seen_out=b.Add(b.Mul(seen, 0.0), 1.0))


def loop(steps=4):
    """A recurrence written as a Loop over the call's steps, as TensorFlow's converter does."""
    b = Builder()
    x, state = b.input("x", 1, steps, 3), b.input("state", 1, 3)
    kinds = {"i": (TensorProto.INT64, []), "go": (TensorProto.BOOL, []), "h": (TensorProto.FLOAT, [1, 3])}

    def turn():
        h = b.Tanh(
            b.Add(b.Gather(x, "i", axis=1, name="t0"), b.MatMul("h", b.weights(3, 3), name="t1"), name="t2"), name="t3"
        )
        return [b.Identity("go", name="t4"), h, b.Identity(h, name="t5")]

    body = _body(b, turn, [helper.make_tensor_value_info(name, *kind) for name, kind in kinds.items()])
    last, steps = b.Loop(b.length(x, 1), np.array(True), state, body=body, outputs=2)
    return named(b, y=b.Transpose(steps, perm=[1, 0, 2]), state_out=last)


def run_original(model, step, signals, hops, caches, steps=None, fixed=None, context=0):
    """The outputs of one stream of `model`, in calls of `steps` steps, joined as the step graph's contract says."""
    session, described = inference_session(model.SerializeToString()), contract(step)
    dims = {x.name: [size if isinstance(size, int) else 1 for size in x.shape] for x in session.get_inputs()}
    kinds = {x.name: np.int64 if "int64" in x.type else np.float32 for x in session.get_inputs()}
    state, pieces = {name: np.zeros(dims[name], kinds[name]) for name in caches}, []
    calls = hops * (next(iter(described["inputs"].values()))["hop"] // steps if steps else 1)
    for call in range(calls):
        feeds = dict(signals)
        for name, signal in described["inputs"].items():
            if (axis := signal["axis"]) is not None:
                size = signals[name].shape[axis] // calls
                padded = np.insert(signals[name], [0] * context, 0, axis)
                feeds[name] = padded.take(range(call * size, (call + 1) * size + context), axis)
        results = session.run(None, feeds | state | (fixed or {}))
        pieces.append(dict(zip([x.name for x in session.get_outputs()], results, strict=True)))
        state = {old: pieces[-1][new] for old, new in caches.items()}
    return {n: np.concatenate([piece[n] for piece in pieces], s["axis"]) for n, s in described["outputs"].items()}


def assert_same(model, step, hops=100, **options):
    """Each stream of `step` gives what `model` does alone."""
    signals, streams = noise(step, hops), contract(step)["streams"]
    found, caches = drive(step, signals, hops), contract(step, "bwe.export")["caches"]
    for stream in range(streams):
        own = {name: np.split(x, streams)[stream] for name, x in signals.items()}
        for name, expected in run_original(model, step, own, hops, caches, **options).items():
            assert np.split(found[name], streams)[stream].shape == expected.shape
            assert snr_db(expected, np.split(found[name], streams)[stream]) >= 90, name
