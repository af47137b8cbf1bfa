"""Each pass keeps the result, and removes what it is there to remove."""

from collections import Counter

import pytest

from bwe.export.pipeline import export_stream
from tests.export.graphs import Builder, assert_streams, zero_state


def counts(step):
    return Counter(node.op_type for node in step.graph.node)


def both(offline, hop=1):
    steps = [export_stream(offline, hop, optimize=optimize) for optimize in (False, True)]
    for step in steps:
        assert_streams(offline, step, hops=30)
    return steps


def test_histories_of_one_tensor_are_shared():
    b = Builder()
    x = b.input("x", 1, 2, "time")
    plain, ours = both(b.model(b.Sum(*(b.Conv(x, b.weights(2, 2, k), pads=[k - 1, 0]) for k in (3, 9, 5)))), hop=2)
    assert (len(zero_state(plain)), [state.shape for state in zero_state(ours).values()]) == (3, [(1, 2, 8)])


def test_attention_of_one_query_needs_no_causal_mask():
    b = Builder()
    plain, ours = both(b.model(b.attention(b.input("x", 1, "time", 4), 4, back=6)))
    assert counts(ours)["Where"] == counts(ours)["Transpose"] == 1
    assert len(ours.graph.node) < len(plain.graph.node)
    assert [state.shape for state in zero_state(ours).values() if state.ndim == 3] == [(1, 5, 4)] * 2


@pytest.mark.parametrize(
    ("equation", "shape"), [("btgi,gih->btgh", (2, 3, 5)), ("...i,oi->...o", (4, 3)), ("btgi,gi->tb", (2, 3))]
)
def test_einsum_becomes_a_matrix_product(equation, shape):
    b = Builder()
    for step in both(b.model(b.Einsum(b.input("x", 1, "time", 2, 3), b.weights(*shape), equation=equation)), hop=3):
        assert "Einsum" not in counts(step)
