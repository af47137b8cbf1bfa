"""WebAssembly cannot treat subnormal numbers as zero, and a state that fades in silence would end among them."""

from __future__ import annotations

import numpy as np
import onnx

from bwe.graph.editable import Graph, ancestors

FADED = np.float32(2.0**-100)  # its product with any FP16 weight is still a normal number


def zero_faded_state(model: onnx.ModelProto) -> onnx.ModelProto:
    """Zero each float state that feeds itself, once it has faded. A history is left alone: its steps drop out.

    state_out = x   ->   state_out = Where(Abs(x) < FADED, 0, x)

    Flushing every vector that a kernel stores would cost 10 to 17% of a hop.
    """
    graph = Graph.from_proto(model)
    histories = {node.inputs[0] for node in graph.histories()}
    for old, new in graph.states().items():
        if old not in histories and graph.dtype(old) == np.float32 and old in ancestors(graph.nodes, [new])[1]:
            outputs, fading = graph.outputs.copy(), graph.fresh(f"fading/{new}")
            graph.rename({new: fading})
            graph.add("Where", graph.add("Less", graph.add("Abs", fading), FADED), np.float32(0), fading)
            graph.nodes[-1].outputs, graph.outputs = [new], outputs
    return graph.to_proto()
