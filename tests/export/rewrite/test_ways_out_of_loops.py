"""The same for branches, loops and sequences: the true reason, and advice that works."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.export.graphs import END
from tests.export.rewrite.test_ways_out import TIME_FIRST, assert_the_advice_works, rnn

ZEROS = np.zeros((1, 4), np.float32)


def scan(b, x, axis=2):
    body = onnx.parser.parse_graph(
        """cell (float[1, n] old, float[1, n] item) => (float[1, n] new, float[1, n] row) {
            total = Add(old, item)
            new = Tanh(total)
            row = Identity(new)
        }"""
    )
    start = b.Mul(b.Gather(x, 0, axis=axis), 0.0) if axis == 1 else ZEROS
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    return b.Scan(start, x, body=body, num_scan_inputs=1, outputs=2, **axes)[1]


def loop(b, x, turns=None, item="Gather(rows, step)", again="Identity(more)", output=1):
    rows = b.Transpose(x, **TIME_FIRST)
    body = onnx.parser.parse_graph(
        f"""cell (int64 step, bool more, float[1, 4] old) => (bool again, float[1, 4] new, float[1, 4] row)
                 <int64 two = {{2}}, int64 last = {{5000}}> {{
            half = Div(step, two)
            again = {again}
            item = {item.replace("rows", f'"{rows}"')}
            total = Add(old, item)
            new = Tanh(total)
            row = Identity(new)
        }}"""
    )
    return b.Loop(turns or b.length(x, 2), np.array(True), ZEROS, body=body, outputs=2)[output]


def listed(b, x):
    """`outputs.append(...)` in a scripted loop, and then `torch.stack`."""
    rows = b.Transpose(x, **TIME_FIRST)
    body = onnx.parser.parse_graph(
        f"""cell (int64 step, bool more, float[1, 4] old, seq(float[1, 4]) some) =>
                 (bool again, float[1, 4] new, seq(float[1, 4]) all) {{
            again = Identity(more)
            item = Gather("{rows}", step)
            new = Add(old, item)
            all = SequenceInsert(some, new)
        }}"""
    )
    _, outputs = b.Loop(b.length(x, 2), np.array(True), ZEROS, b.SequenceEmpty(), body=body, outputs=2)
    return b.ConcatFromSequence(outputs, axis=0, new_axis=1)


def branch(b, x, condition=None):
    def side(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [op])], op, [], [result])

    return b.If(condition or b.Greater(b.input("gain", 1), 0.0), then_branch=side("Sin"), else_branch=side("Cos"))


def loud(b, x):
    return b.Greater(b.ReduceSum(x, [0, 1], keepdims=0), 0.0)


def gated(b, x):
    return b.Where(loud(b, x), x, 0.0)


def halves(b, x):
    return b.Concat(*reversed(b.Split(x, [2, 2], axis=1, outputs=2)), axis=1)


CASES = {
    "a Scan over time": (scan, "no rule for a Scan.*RNN", rnn),
    "a Scan over time, as a Loop": (scan, "or a Loop", loop),
    "a Scan within a frame": (lambda b, x: scan(b, x, 1), "no rule.*write its turns out", halves),
    "a branch": (
        branch,
        "input's values choose its branch.*Where",
        lambda b, x: b.Where(b.Greater(b.input("gain", 1), 0.0), b.Sin(x), b.Cos(x)),
    ),
    "a branch by the length": (
        lambda b, x: branch(b, x, b.Greater(b.length(x, 2), 100000)),
        "depends on the length of the whole input.*Make it a constant",
        lambda b, x: branch(b, x, b.Greater(1, 0)),
    ),
    "Compress": (lambda b, x: b.Compress(x, loud(b, x), axis=2), "values decide the size.*Where", gated),
    "NonZero": (
        lambda b, x: b.Gather(x, b.Squeeze(b.NonZero(loud(b, x)), [0]), axis=2),
        "values decide the size.*Where",
        gated,
    ),
    "Unique": (lambda b, x: b.Unique(x, axis=2), "values decide the size.*Where", gated),
    "ReverseSequence": (
        lambda b, x: rnn(
            b, b.Transpose(b.ReverseSequence(b.Transpose(x, **TIME_FIRST), b.length(x, [2])), perm=[1, 2, 0])
        ),
        "reverses.*forward",
        rnn,
    ),
    "ReverseSequence within a frame": (
        lambda b, x: b.ReverseSequence(x, [4], batch_axis=0, time_axis=1),
        "no rule.*Slice with a step of -1",
        lambda b, x: b.Slice(x, [-1], [-END], [1], [-1]),
    ),
    "a list of steps": (
        lambda b, x: b.ConcatFromSequence(b.SplitToSequence(x, axis=2), axis=2),
        "list.*one tensor",
        lambda b, x: x,
    ),
    "a list that is split and joined": (
        lambda b, x: b.ConcatFromSequence(b.SplitToSequence(x, 2, axis=1), axis=1),
        "list.*Split.*Concat",
        halves,
    ),
    "a list that is built": (
        lambda b, x: b.ConcatFromSequence(b.SequenceConstruct(x, b.Sin(x)), axis=1),
        "list.*Concat",
        lambda b, x: b.Concat(x, b.Sin(x), axis=1),
    ),
    "a list that grows": (
        lambda b, x: b.SequenceAt(b.SequenceInsert(b.SequenceEmpty(), x), 0),
        "list.*Concat",
        lambda b, x: b.Concat(x, axis=1),
    ),
    "a loop that fills a list": (listed, "list.*scan output", loop),
    "a loop at half speed": (lambda b, x: loop(b, x, item="Gather(rows, half)"), "reads one time step.*RNN", rnn),
    "a loop that stops": (lambda b, x: loop(b, x, again="Less(step, last)"), "may stop.*every time step", loop),
    "a loop's last state": (lambda b, x: b.Add(x, b.Unsqueeze(loop(b, x, output=0), [2])), "final state", loop),
    "a loop over the layers": (
        lambda b, x: b.Loop(
            3,
            np.array(True),
            x,
            body=onnx.parser.parse_graph(
                """layer (int64 n, bool more, float[1, 4, t] old) => (bool again, float[1, 4, t] new) {
                    again = Identity(more)
                    new = Sin(old)
                }"""
            ),
        ),
        "reads one time step.*unroll",
        lambda b, x: b.Sin(b.Sin(b.Sin(x))),
    ),
    "sequence lengths": (
        lambda b, x: b.RNN(
            b.Transpose(x, **TIME_FIRST),
            b.weights(1, 3, 4),
            b.weights(1, 3, 3),
            "",
            b.input("lengths", 1, kind=TensorProto.INT32),
            hidden_size=3,
        ),
        "sequence lengths.*without packed",
        rnn,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_advice_works(case):
    assert_the_advice_works(*CASES[case])
