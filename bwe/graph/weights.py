"""Give each INT8 layer constants of its own.

On x86 without VNNI, ONNX Runtime makes an unsigned copy of each layer's weights and zero point, under a name that it
derives from theirs, and refuses the graph if two layers share one.
"""

from __future__ import annotations

from bwe.graph.editable import Graph


def unshare_int8_weights(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op == "DequantizeLinear" and node.inputs[0] in graph.constants:
            for index, role in ((0, "levels"), (2, "zero")):
                if node.input(index) in graph.constants:
                    own = graph.fresh(f"{node.outputs[0]}/{role}")
                    graph.constants[own] = graph.constants[node.inputs[index]]
                    node.inputs[index] = own
