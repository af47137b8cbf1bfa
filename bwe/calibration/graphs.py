"""The FP32 form in which a narrower graph's arithmetic can be measured."""

from __future__ import annotations

import numpy as np
import onnx

from bwe.graph.editable import Graph, Node

# Operators that move values without changing them, so that their results need no rounding.
MOVES = {"Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split"}
MOVES |= {"History", "Squeeze", "Tile", "Transpose", "Unsqueeze"}


def dequantized(graph: Graph, node: Node) -> tuple[np.ndarray, int]:
    """The float weights that a DequantizeLinear of constants stands for, and the axis of their scales."""
    levels, scales = (graph.constants[name] for name in node.inputs[:2])
    axis = node.attrs.get("axis", 1) % levels.ndim
    return levels * scales.reshape([-1 if index == axis else 1 for index in range(levels.ndim)]), axis


def as_float32(model: onnx.ModelProto, *, rounding: bool) -> onnx.ModelProto:
    """`model` with every float tensor in FP32, and its weights as narrow as they were.

    With `rounding`, each FP16 result is rounded to FP16, overflowing as it would on a GPU, and each INT8 activation is
    quantised. ONNX Runtime's own FP16 kernels on a CPU keep FP32 between operators, which hides both kinds of error.
    """
    graph = Graph.from_proto(model)
    halves = {name for name, (dtype, _) in graph.types.items() if dtype == np.float16}
    for name in halves:
        graph.types[name] = np.dtype(np.float32), graph.shape(name)
        if name in graph.constants:
            graph.constants[name] = graph.constants[name].astype(np.float32)
    for node in graph.drain():
        result = node.outputs[0]
        if node.op == "DequantizeLinear" and node.inputs[0] in graph.constants:
            graph.constants[result] = dequantized(graph, node)[0]
            continue
        if node.op in ("QuantizeLinear", "DequantizeLinear") and not rounding:
            node = Node("Identity", node.inputs[:1], node.outputs, name=node.name)
            graph.types[result] = np.dtype(np.float32), graph.shape(result)
        if node.op == "Cast" and result in halves:
            node.attrs["to"] = onnx.TensorProto.FLOAT
        graph.nodes.append(node)
        if rounding and result in halves and node.op not in MOVES:
            node.outputs[0] = graph.fresh(f"{result}/exact")
            rounded = graph.cast(node.outputs[0], np.float16)
            graph.nodes.append(Node("Cast", [rounded], [result], {"to": onnx.TensorProto.FLOAT}))
    return graph.finished()
