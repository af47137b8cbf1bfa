"""A history is one node in memory, and a Concat and a Slice in a file."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from bwe.calibration.conversion import convert
from bwe.export.rewrite import Options, rewrite
from bwe.graph.editable import Graph
from tests.calibration.graphs import small_model
from tests.export import graphs as offline
from tests.targets.c.graphs import Builder, random_hops, run_reference

STORED = Path(__file__).parents[1] / "stored"


def geometry(graph):
    return [(history.axis, history.length, history.step) for history in graph.histories()]


def with_store(b, window, *bounds):
    """Make a Slice of `window` the next value of the newest state."""
    b.update(b.states[-1], b.Slice(window, *bounds))
    b.nodes.pop()
    b.nodes[-1].output[0] = b.outputs[-1]
    return b.outputs[-1]


def read_back(model):
    """The graph of `model`, once it is shown to write a valid file that gives the same samples."""
    graph, hops = Graph.from_proto(model), random_hops(model, 6)
    onnx.checker.check_model(written := graph.to_proto(typed=True), full_check=True)
    np.testing.assert_equal(run_reference(written, hops), run_reference(model, hops))
    assert geometry(Graph.from_proto(written)) == geometry(graph)
    return graph


def test_the_rewrite_hands_over_its_histories():
    b = offline.Builder()
    model = b.model(b.Conv(b.input("x", 1, 2, "time"), b.weights(2, 2, 8), pads=[7, 0]))
    graph = rewrite(model, Options(hop=3)).graph
    (history,) = graph.histories()
    assert (geometry(graph), history.width, history.hops) == ([(2, 7, 3)], 10, 4)
    assert [node.op_type for node in graph.to_proto().graph.node][:3] == ["Concat", "Slice", "Conv"]


@pytest.mark.parametrize(
    ("bounds", "is_history"),
    [
        (([2], [7], [1]), True),
        (([-5], [2**63 - 1], [-1], [1]), True),
        (([0, 2], [3, 7]), True),
        (([1], [6], [1]), False),
        (([6], [1], [1], [-1]), False),
        (([2, 2], [-9, 7], [0, 1], [-1, 1]), False),
    ],
)
def test_only_the_last_steps_make_a_history(bounds, is_history):
    b = Builder()
    window = b.Concat(b.state(3, 5), b.input(3, 2), axis=-1)
    with_store(b, window, *bounds)
    b.output(window)
    assert geometry(read_back(b.model())) == [(1, 5, 2)] * is_history


def test_a_state_that_something_else_reads_is_no_history():
    b = Builder()
    b.output(b.history(b.input(1, 2), (1, 5), 1))
    b.output(b.Neg(b.states[0]))
    assert not read_back(b.model()).histories()


def test_new_steps_in_parts_and_a_reader_of_the_next_state_get_nodes_of_their_own():
    b = Builder()
    b.output(b.Neg(with_store(b, b.Concat(b.state(1, 5), b.input(1, 2), b.input(1, 1), axis=1), [3], [8], [1])))
    graph = read_back(b.model())
    assert geometry(graph) == [(1, 5, 3)] and not graph.users()["state_out_0"]
    assert [node.op for node in graph.nodes] == ["Concat", "History", "Slice", "Neg", "Identity"]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_released_step_graph_has_its_histories(precision):
    graph = read_back(onnx.load(STORED / f"small.{precision}.onnx"))
    assert len(graph.histories()) == 4 and "Concat" not in {node.op for node in graph.nodes}


def test_fp16_keeps_every_history():
    model = small_model()
    assert geometry(Graph.from_proto(convert(model, "fp16"))) == geometry(Graph.from_proto(model)) != []


def test_pruning_drops_an_unread_history_and_renumbers_the_rest():
    b = Builder()
    b.history(b.input(1, 1), (1, 4), 1)
    b.output(b.history(b.input(1, 2), (1, 5), 1))
    graph = Graph.from_proto(b.model())
    graph.prune()
    assert (geometry(graph), graph.states()) == ([(1, 5, 2)], {"state_in_0": "state_out_0"})
    assert graph.shape("state_out_0") == (1, 5)
