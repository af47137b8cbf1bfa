"""Spellings that hide a plain operator, and that only a trace can see through."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import replace

import onnx
from onnx import helper

from bwe.export.rewrite.opset import prepare
from bwe.export.rewrite.proof import Proof, require_known_lengths
from bwe.export.rewrite.trace import Trace
from bwe.graph.editable import Node
from bwe.graph.operators import is_padded

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze")


def respelled(trace: Trace) -> onnx.ModelProto | None:
    """The offline graph without these idioms, or None if it has none."""
    nodes, changed = [], False
    weights: list[onnx.TensorProto] = []
    dilated = dict(filter(None, (_space_to_batch(trace, node) for node in trace.offline.nodes if node.op == "Reshape")))
    for node, proto in zip(trace.offline.nodes, trace.offline.model.graph.node, strict=True):
        if node.op == "If" and trace.is_constant(node.inputs[0]):
            require_known_lengths(Proof(trace), replace(node, inputs=node.inputs[:1]))
            branch = node.attrs["then_branch" if trace.values[node.inputs[0]] else "else_branch"]
            ends = zip(branch.output, node.outputs, strict=True)
            nodes += [*branch.node, *(helper.make_node("Identity", [inner.name], [outer]) for inner, outer in ends)]
            weights += branch.initializer
        elif found := _flattened_softmax(trace, node) or _spelt_softmax(trace, node):
            nodes.append(helper.make_node("Softmax", [found[0]], node.outputs, node.name, axis=found[1]))
        elif node.name in dilated:
            nodes += dilated[node.name]
        else:
            nodes.append(proto)
            continue
        changed = True
    if not changed:
        return None
    model = deepcopy(trace.offline.model)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(weights)
    return prepare(model)


def _made_by(trace: Trace, name: str, op: str) -> Node | None:
    node = trace.offline.producers.get(name)
    return node if node and node.op == op else None


def _flattened_softmax(trace: Trace, node: Node) -> tuple[str, int] | None:
    """Before opset 13, Softmax worked on a matrix, and so it is converted: Flatten, Softmax, Reshape."""
    softmax = _made_by(trace, node.inputs[0], "Softmax") if node.op == "Reshape" else None
    flatten = softmax and _made_by(trace, softmax.inputs[0], "Flatten")
    if not softmax or not flatten or softmax.attrs.get("axis", -1) == 0:
        return None
    shapes = trace.shapes[flatten.inputs[0]]
    along_last = flatten.attrs.get("axis", 1) in (-1, len(shapes[0]) - 1)
    return (flatten.inputs[0], -1) if along_last and shapes == trace.shapes[node.outputs[0]] else None


def _spelt_softmax(trace: Trace, node: Node) -> tuple[str, int] | None:
    """Attention weights as exp(x - max x) / sum exp(x - max x)."""
    if node.op != "Div" or len(trace.time_axes(node.outputs[0])) != 2:
        return None
    power, total = _made_by(trace, node.inputs[0], "Exp"), _made_by(trace, node.inputs[1], "ReduceSum")
    if not power or not total or total.inputs[0] != node.inputs[0] or not total.attrs.get("keepdims", 1):
        return None
    if not trace.is_constant(total.input(1)) or (axes := trace.values[total.inputs[1]]).size != 1:
        return None
    source, shift = power.inputs[0], _made_by(trace, power.inputs[0], "Sub")
    if (
        shift
        and _made_by(trace, shift.inputs[1], "ReduceMax")
        and trace.shapes[shift.inputs[1]] == trace.shapes[node.inputs[1]]
    ):
        source = shift.inputs[0]
    return source, int(axes.item())


def _space_to_batch(trace: Trace, split: Node) -> tuple[str, list[onnx.NodeProto]] | None:
    """TensorFlow dilates by d by dealing steps out to d batch entries, which would need a hop of d steps.

    Returns the name of the node that merges them again, and nodes for its place that dilate the convolution instead.
    The old nodes stay, since shape arithmetic may read them.
    """
    source, name = split.inputs[0], split.outputs[0]
    if not trace.is_data(source) or len(trace.time_axes(source)) != 1 or len(trace.time_axes(name)) != 1:
        return None
    phase = trace.time_axes(name)[0] + 1  # the axis that holds the d entries
    dilation = math.prod(trace.shapes[name][0][phase : phase + 1])
    steps = trace.shapes[source][0][trace.time_axes(source)[0]]
    if dilation == 1 or steps != trace.shapes[name][0][phase - 1] * dilation:
        return None
    nodes: list[onnx.NodeProto] = []
    node = split
    while True:
        name, (time,) = node.outputs[0], trace.time_axes(node.outputs[0])
        op, inputs, attrs = node.op, [nodes[-1].output[0] if nodes else source, *node.inputs[1:]], dict(node.attrs)
        if op in _VIEWS:
            shape = list(trace.shapes[name][0])
            shape[time], shape[phase] = -1, shape[phase] // dilation
            nodes.append(helper.make_node("Constant", [], [f"{name}/dilated_shape"], value_ints=shape))
            op, inputs, attrs = "Reshape", [inputs[0], nodes[-1].output[0]], {}
        elif op == "Conv":
            attrs["dilations"] = list(attrs.get("dilations", [1] * (len(trace.shapes[name][0]) - 2)))
            attrs["dilations"][time - 2] *= dilation
        nodes.append(helper.make_node(op, inputs, [f"{name}/dilated"], f"{node.name}/dilated", **attrs))

        readers = [other for other in trace.offline.nodes if name in other.inputs and trace.is_data(other.outputs[0])]
        if len(readers) != 1 or len(trace.time_axes(readers[0].outputs[0])) != 1:
            return None
        (node,) = readers
        before, after = trace.shapes[name][0], trace.shapes[node.outputs[0]][0]
        if node.op == "Reshape" and phase == time + 1 and any(other.op_type == "Conv" for other in nodes):
            merge = helper.make_node("Reshape", [f"{name}/dilated", node.inputs[1]], node.outputs, node.name)
            is_merged = after[trace.time_axes(node.outputs[0])[0]] == before[time] * dilation
            return (node.name, [*nodes, merge]) if is_merged else None
        if node.op == "Transpose" and "perm" in node.attrs:
            phase = node.attrs["perm"].index(phase)
        elif node.op in _VIEWS and math.prod(before[:phase]) == 1:
            phase = next(axis for axis, size in enumerate(after) if size > 1)
            if after[phase] % dilation or phase in trace.time_axes(node.outputs[0]):
                return None
        elif phase != 0 or not (_is_unpadded_conv(node, time) or _adds_bias(trace, node)):
            return None


def _is_unpadded_conv(node: Node, time: int) -> bool:
    return node.op == "Conv" and time >= 2 and not is_padded(node) and set(node.attrs.get("strides", [1])) == {1}


def _adds_bias(trace: Trace, node: Node) -> bool:
    return node.op == "Add" and trace.is_constant(node.inputs[1])
