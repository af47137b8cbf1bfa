"""Step graphs as editable `Graph`s, and the FP32 form in which a narrower graph's arithmetic can be measured."""

from __future__ import annotations

import numpy as np
import onnx

from bwe.graph.editable import Graph, Node, ancestors

# Operators that move values without changing them, so that their results need no rounding.
MOVES = {"Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split"}
MOVES |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}


def editable(model: onnx.ModelProto) -> Graph:
    """A copy of `model` in which every tensor has its type and shape."""
    graph = Graph.from_proto(model)
    if any(name and name not in graph.types for node in graph.nodes for name in node.outputs):
        graph = Graph.from_proto(onnx.shape_inference.infer_shapes(model))
    return graph


def finished(graph: Graph, like: onnx.ModelProto) -> onnx.ModelProto:
    """`graph` without its unused parts, with the opset and metadata of `like` and the types that it knows."""
    kept, needed = ancestors(graph.nodes, graph.outputs)
    graph.nodes = [graph.nodes[position] for position in kept]
    graph.constants = {name: array for name, array in graph.constants.items() if name in needed}
    model = graph.to_proto()
    model.ClearField("opset_import")
    model.opset_import.extend(like.opset_import)
    model.ir_version = like.ir_version
    model.metadata_props.extend(like.metadata_props)
    for name in (name for node in graph.nodes for name in node.outputs):
        if name in graph.types and name not in graph.outputs:
            dtype, shape = graph.types[name]
            element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, element, shape))
    return model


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
    graph = editable(model)
    halves = {name for name, (dtype, _) in graph.types.items() if dtype == np.float16}
    for name in halves:
        graph.types[name] = np.dtype(np.float32), graph.types[name][1]
        if name in graph.constants:
            graph.constants[name] = graph.constants[name].astype(np.float32)
    for node in graph.drain():
        result = node.outputs[0]
        if node.op == "DequantizeLinear" and node.inputs[0] in graph.constants:
            graph.constants[result] = dequantized(graph, node)[0]
            continue
        if node.op in ("QuantizeLinear", "DequantizeLinear") and not rounding:
            node = Node("Identity", node.inputs[:1], node.outputs, name=node.name)
            graph.types[result] = np.dtype(np.float32), graph.types[result][1]
        if node.op == "Cast" and result in halves:
            node.attrs["to"] = onnx.TensorProto.FLOAT
        graph.nodes.append(node)
        if rounding and result in halves and node.op not in MOVES:
            node.outputs[0] = graph.fresh(f"{result}/exact")
            rounded = graph.add("Cast", node.outputs[0], to=onnx.TensorProto.FLOAT16)
            graph.nodes.append(Node("Cast", [rounded], [result], {"to": onnx.TensorProto.FLOAT}))
    return finished(graph, model)
