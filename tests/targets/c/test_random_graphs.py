"""Seeded random graphs against ONNX Runtime. They mix layouts, fusion, sharing and sizes that no vector divides."""

import math

import pytest

from tests.targets.c.graphs import Builder, assert_close, random_hops, run_native, run_reference

SIZES = [1, 1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 40]


class Grower:
    """Each `step_` method takes a value and its three-axis shape, and returns the next."""

    def __init__(self, builder):
        self.b, self.random, self.seen = builder, builder.random, []

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def grow(self, length):
        shape = [self.pick(SIZES[:5]), self.pick(SIZES), self.pick(SIZES)]
        x, steps = self.b.input(*shape), [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(length):
            self.seen.append((x, shape))
            step = self.pick(steps) if math.prod(shape) < 6000 else self.step_slice
            x, shape = step(x, list(shape), int(self.random.integers(3)))
        return x

    def step_transpose(self, x, shape, _):
        order = self.random.permutation(3).tolist()
        return self.b.Transpose(x, perm=order), [shape[axis] for axis in order]

    def step_reshape(self, x, shape, axis):
        factor = self.pick([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
        shape[axis] //= factor
        shape[axis - 1] *= factor
        return self.b.Reshape(x, shape), shape

    def step_slice(self, x, shape, axis):
        start, step = int(self.random.integers(shape[axis])), self.pick([1, 1, 2, -1])
        shape[axis] = len(range(start, shape[axis] if step > 0 else -1, step))
        return self.b.Slice(x, [start], [9999 * step], [axis], [step]), shape

    def step_gather(self, x, shape, axis):
        positions = self.random.integers(shape[axis], size=self.pick(SIZES))
        shape[axis] = len(positions)
        return self.b.Gather(x, positions, axis=axis), shape

    def step_activation(self, x, shape, _):
        return getattr(self.b, self.pick(["Tanh", "Neg", "LeakyRelu", "Sigmoid", "Erf"]))(x), shape

    def step_constant(self, x, shape, _):
        operand = self.b.weights(*(self.pick([1, size]) for size in shape))
        return getattr(self.b, self.pick(["Add", "Mul"]))(x, operand), shape

    def step_join(self, x, shape, _):
        other = self.pick([name for name, known in self.seen if known == shape])
        return getattr(self.b, self.pick(["Add", "Mul", "Max"]))(other, x), shape

    def step_concat(self, x, shape, axis):
        fitting = [(n, known) for n, known in self.seen if all(known[i] == shape[i] for i in range(3) if i != axis)]
        other, known = self.pick(fitting)
        shape[axis] += known[axis]
        return self.b.Concat(x, other, axis=axis), shape

    def step_reduce(self, x, shape, axis):
        result = getattr(self.b, self.pick(["ReduceMean", "ReduceMax", "ReduceL2"]))(x, axes=[axis])
        if self.pick([False, True]):
            return self.b.Add(x, result), shape
        shape[axis] = 1
        return result, shape

    def step_softmax(self, x, shape, axis):
        return self.b.Softmax(x, axis=axis), shape

    def step_matmul(self, x, shape, _):
        width = self.pick(SIZES)
        weights = self.b.weights(width, shape[2]).T if self.pick([False, True]) else self.b.input(shape[2], width)
        return self.b.Tanh(self.b.Mul(self.b.MatMul(x, weights), 0.1)), [*shape[:2], width]

    def step_history(self, x, shape, axis):
        past = list(shape)
        past[axis] = self.pick([1, 3, 9 * shape[axis] if shape[axis] < 4 else 6])
        shape[axis] += past[axis]
        return self.b.history(x, past, axis), shape

    def step_conv(self, x, shape, _):
        groups = self.pick([n for n in (1, 1, 2, shape[1]) if shape[1] % n == 0])
        outputs = groups * self.pick(SIZES if groups < 3 else [1, 1, 2])
        taps, stride, dilation = self.pick([1, 2, 3, 7, 12]), self.pick([1, 1, 2, 3]), self.pick([1, 1, 2])
        weights, bias = self.b.weights(outputs, shape[1] // groups, taps), self.b.weights(outputs)
        pads = [(taps - 1) * dilation, 0]
        x = self.b.Conv(x, weights, bias, group=groups, strides=[stride], dilations=[dilation], pads=pads)
        return x, [shape[0], outputs, (shape[2] - 1) // stride + 1]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 8))])
def test_random_graphs_equal_onnx_runtime(seed, tmp_path, monkeypatch):
    if seed % 2:
        monkeypatch.setenv("BWE_CFLAGS", "")
    builder = Builder(seed)
    for _ in range(30):
        builder.output(Grower(builder).grow(10))
    model = builder.model()
    inputs = random_hops(model, 24)
    expected, actual = run_reference(model, inputs), run_native(model, inputs, tmp_path)
    assert len(expected) == 30
    for name in expected:
        assert_close(actual[name], expected[name], 80)
