"""What only a long input would change is refused."""

import numpy as np
import onnx
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from tests.export.graphs import END, Builder
from tests.export.rewrite.positions import (
    FLOAT,
    HOP,
    WHOLE,
    N,
    ones,
    ramp,
    random_integers,
    real,
    size,
    steps,
    streams_or_is_refused,
)


def padded_back(b, part, x):
    return b.Pad(part, b.Concat([0, 0, 0], b.Sub(size(b, x), size(b, part)), axis=0))


def branch(b, op, x):
    output = onnx.helper.make_tensor_value_info(op, FLOAT, None)
    return onnx.helper.make_graph([onnx.helper.make_node(op, [x], [op])], op, [], [output])


def table(far, change):
    values = np.sin(0.01 * np.arange(far + 10, dtype=np.float32))
    return np.where(np.arange(len(values)) < far, values if change == "wave" else 1, 0).astype(np.float32)


def stopping_loop(b, x, far):
    rows = b.Transpose(x)
    body = onnx.parser.parse_graph(
        f"""cell (int64 step, bool more, float[1] old) => (bool again, float[1] new, float[1] row)
                 <int64 last = {{{far}}}> {{
            again = Less(step, last)
            item = Gather("{rows}", step)
            new = Add(item, old)
            row = Identity(new)
        }}"""
    )
    return b.Loop(b.length(x, 1), np.array(True), np.zeros(1, np.float32), body=body, outputs=2, **N)[1]


REFUSED = {
    "a gain for long inputs": (lambda b, x, far: b.Mul(x, b.Where(b.Greater(size(b, x), far), 2.0, 1.0), **N), WHOLE),
    "a gain for some lengths": (
        lambda b, x, far: b.Mul(x, b.Where(b.Less(b.Abs(b.Sub(size(b, x), far)), 200), 2.0, 1.0), **N),
        WHOLE,
    ),
    "a gain by whole blocks": (lambda b, x, far: b.Add(x, real(b, b.Div(size(b, x), far)), **N), WHOLE),
    "a gain by a remainder": (
        lambda b, x, far: b.Add(x, real(b, b.Greater(b.Mod(size(b, x), far), far * 3 // 4)), **N),
        WHOLE,
    ),
    "a gain by a logarithm": (
        lambda b, x, far: b.Mul(x, b.Max(b.Log(real(b, size(b, x))), float(np.log(far))), **N),
        WHOLE,
    ),
    "a ramp that long inputs stretch": (
        lambda b, x, far: b.Mul(x, b.Div(real(b, steps(b, x)), real(b, b.Max(size(b, x), far)), **N)),
        WHOLE,
    ),
    "an envelope for long inputs": (
        lambda b, x, far: b.Mul(x, b.Add(ones(b, x), real(b, b.Greater(size(b, x), far)), **N)),
        WHOLE,
    ),
    "a remainder of the length that shows late": (
        lambda b, x, far: b.Mul(x, b.Where(b.Less(steps(b, x), far), 1.0, real(b, b.Mod(size(b, x), 7)), **N)),
        WHOLE,
    ),
    "a fade-out in the last tenth": (
        lambda b, x, far: b.Mul(x, real(b, b.Less(b.Mul(steps(b, x), 10), b.Mul(size(b, x), 9), **N))),
        WHOLE,
    ),
    "a branch for long inputs": (
        lambda b, x, far: b.If(
            b.Greater(size(b, x), far), then_branch=branch(b, "Sin", x), else_branch=branch(b, "Cos", x), **N
        ),
        WHOLE,
    ),
    "the head": (lambda b, x, far: padded_back(b, b.Slice(x, [0], b.Min(size(b, x), far), [1], **N), x), WHOLE),
    "the tail": (lambda b, x, far: b.Slice(x, b.Max(b.Sub(size(b, x), far), 0), [END], [1], **N), WHOLE),
    "a bound that the input outgrows": (
        lambda b, x, far: b.Slice(x, b.Neg(b.Add(b.Div(size(b, x), 2), far)), [END], [1], **N),
        "only a long input",
    ),
    "a level that is held for a while": (
        lambda b, x, far: b.Add(x, padded_back(b, b.Expand(b.input("level", 1, 1), b.Min(size(b, x), far), **N), x)),
        WHOLE,
    ),
    "a crop by padding": (
        lambda b, x, far: b.Pad(x, b.Concat([0, 0, 0], b.Min(b.Sub(far, size(b, x)), 0), axis=0), **N),
        WHOLE,
    ),
    "a delay for long inputs": (
        lambda b, x, far: b.Pad(x, b.Concat([0], b.Div(size(b, x), far), [0, 0], axis=0), **N),
        WHOLE,
    ),
    "as much as a table has": (
        lambda b, x, far: padded_back(b, b.Slice(x, [0], b.Shape(b.Slice(ramp(far), [0], size(b, x))), [1], **N), x),
        WHOLE,
    ),
    "indices that stop": (lambda b, x, far: b.Gather(x, b.Min(steps(b, x), far), axis=1, **N), "advance"),
    "indices that wrap": (lambda b, x, far: b.Gather(x, b.Mod(steps(b, x), far), axis=1, **N), "advance"),
    "indices that slip": (
        lambda b, x, far: b.Gather(x, b.Sub(steps(b, x), b.Div(steps(b, x), 3001 + far // 100)), axis=1, **N),
        "advance|grow in step",
    ),
    "a table of ones that ends otherwise": (
        lambda b, x, far: b.Mul(x, b.Slice(table(far, "ones"), [0], size(b, x), **N)),
        "absolute positions",
    ),
    "a table of sines that ends otherwise": (
        lambda b, x, far: b.Mul(x, b.Gather(table(far, "wave"), steps(b, x), **N)),
        "absolute positions",
    ),
    "a rate that is nearly the same": (
        lambda b, x, far: b.Resize(x, "", np.float32([1, 1 + 0.1 / far]), **N),
        "would drift",
    ),
    "a loop that stops": (stopping_loop, "may stop"),
    "a clipped copy in front": (
        lambda b, x, far: b.Concat(b.Clip(b.Slice(x, [0], [1], [1], **N), -5.0, 5.0), x, axis=1),
        "fixed stretch",
    ),
}


@pytest.mark.parametrize("far", [4000, 300_000])
@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_go_on_for_ever_is_refused(case, far):
    build, words = REFUSED[case]
    b = Builder()
    with pytest.raises(BweError, match=f"node 'culprit'.*({words})"):
        export_stream(b.model(b.Tanh(build(b, b.Neg(b.input("x", 1, "time")), far))), HOP)


def test_an_output_that_long_inputs_change_is_refused():
    b = Builder()
    x = b.input("x", 1, "time")
    with pytest.raises(BweError, match=f"node 'culprit'.*{WHOLE}"):
        export_stream(b.model(b.Neg(x), b.Greater(size(b, x), 4000, **N)))


def test_random_arithmetic_on_the_length_streams_or_is_refused():
    def offline(seed):
        b = Builder(seed)
        x = b.input("x", 1, "time")
        gains = random_integers(b, [size(b, x), *[steps(b, x)] * (seed % 2)], 9000, 2)
        return b.model(b.Mul(x, b.Add(real(b, b.Min(b.Abs(gains), 3)), 1.0)))

    assert 10 < sum(streams_or_is_refused(offline(seed), HOP, 20_000 // HOP) for seed in range(60)) < 55
