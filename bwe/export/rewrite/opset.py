"""Bring any offline graph into one dialect: no functions, no branches, and in the end opset 17."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from copy import deepcopy
from functools import cache

import numpy as np
import onnx
from onnx import helper, inliner, version_converter

from bwe.errors import BweError
from bwe.export.rewrite.errors import NotStreamableError
from bwe.graph.editable import OPSET, Node, opset_of

# ONNX Runtime lags behind the onnx package, which stamps its newest versions on whatever it makes. Later opsets add
# only types and options to the operators that are left once the newer ones are spelt out.
_NEWEST_OPSET = 21
_NEWEST_IR_VERSION = 10
_WIDE = "/int64_indices"

log = logging.getLogger(__name__)


@cache
def _attributes(op: str, opset: int = OPSET) -> frozenset[str] | None:
    """The attributes that `op` has in `opset`, or None if it is not in it."""
    return frozenset(onnx.defs.get_schema(op, opset).attributes) if onnx.defs.has(op, opset) else None


def prepare(source: onnx.ModelProto, keep_final_states: bool = False) -> onnx.ModelProto:
    """A copy at opset 17 or later, with newer operators spelt out, constants as initializers and every node named."""
    if not opset_of(source) or not source.graph.node:
        raise BweError("this is not an ONNX graph, or it is empty")
    model = deepcopy(source)
    weights = {tensor.name for tensor in model.graph.initializer}
    signals = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(signals)
    model.ir_version = min(max(model.ir_version, 8), _NEWEST_IR_VERSION)
    widen_indices(model.graph)
    _name_nodes(model.graph)
    try:
        if model.functions:
            model = inliner.inline_local_functions(model)
        if opset_of(model) < OPSET:
            model = version_converter.convert_version(model, OPSET)
        if newer := {(node.domain, node.op_type) for node in model.graph.node if _attributes(node.op_type) is None}:
            model = _spell_out(model, newer)
        if any(node.op_type == "CastLike" for node in model.graph.node):
            _name_cast_types(model)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise BweError(f"the graph cannot be brought to opset {OPSET}: {error}; export it at that opset") from error
    if opset_of(model) > _NEWEST_OPSET:
        _step_back(model)
    # Declared shapes are often those of the exporter's example input.
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.ClearField("type")
    if not keep_final_states:
        _drop_final_states(model.graph)
    _lift_constants(model.graph)
    _name_nodes(model.graph)
    return model


def as_given(source: onnx.ModelProto, prepared: onnx.ModelProto) -> onnx.ModelProto:
    """The user's own nodes behind the inputs and outputs of `prepared`, for the check to compare with."""
    if opset_of(source) > _NEWEST_OPSET:
        return prepared
    model = deepcopy(source)
    model.ir_version = prepared.ir_version
    widen_indices(model.graph)
    for side in ("input", "output", "value_info"):
        model.graph.ClearField(side)
        getattr(model.graph, side).extend(getattr(prepared.graph, side))
    return model


def widen_indices(graph: onnx.GraphProto) -> None:
    """ScatterND takes only int64 indices, and PyTorch gives the one in an inverse STFT int32."""
    for position in reversed(range(len(graph.node))):
        if (node := graph.node[position]).op_type == "ScatterND" and not node.input[1].endswith(_WIDE):
            cast = helper.make_node("Cast", [node.input[1]], [node.output[0] + _WIDE], to=onnx.TensorProto.INT64)
            node.input[1] = cast.output[0]
            graph.node.insert(position, cast)


def _spell_out(model: onnx.ModelProto, ops: set[tuple[str, str]]) -> onnx.ModelProto:
    """Replace operators such as Gelu and Attention by the definitions that the standard gives them."""
    typed = onnx.shape_inference.infer_shapes(model)
    typed.graph.value_info.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in typed.graph.initializer
    )
    origins = {name: node.name for node in model.graph.node for name in node.output}
    model = inliner.inline_selected_functions(typed, sorted(ops), inline_schema_functions=True)
    origin = ""
    for node in reversed(model.graph.node):
        origin = next((origins[name] for name in node.output if name and name in origins), origin)
        if node.name != origin:
            node.name = f"{origin}/{node.op_type}"
    return model


def _step_back(model: onnx.ModelProto) -> None:
    for entry in model.opset_import:
        entry.version = _NEWEST_OPSET if entry.domain in ("", "ai.onnx") else entry.version
    for node in model.graph.node:
        known = _attributes(node.op_type, _NEWEST_OPSET)
        for attribute in [attribute for attribute in node.attribute if known and attribute.name not in known]:
            node.attribute.remove(attribute)


def _name_cast_types(model: onnx.ModelProto) -> None:
    """Turn CastLike into Cast, so that a constant does not seem to depend on the signal whose type it takes."""
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*typed.input, *typed.value_info, *typed.output)}
    types.update((tensor.name, tensor.data_type) for tensor in typed.initializer)
    for node in model.graph.node:
        if node.op_type == "CastLike" and types.get(node.input[1]):
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", types[node.input.pop()]))


def _drop_final_states(graph: onnx.GraphProto) -> None:
    """Leave out the outputs that only hand back a recurrent layer's last state; the step graph keeps that itself."""
    final: set[str] = set()
    for node in graph.node:
        if node.op_type in ("GRU", "LSTM", "RNN"):
            final.update(node.output[1:])
        elif node.op_type in ("Concat", "Identity") and final.issuperset(node.input):
            final.update(node.output)
    if any(value.name not in final for value in graph.output):
        for value in [value for value in graph.output if value.name in final]:
            log.warning("output %r is left out, since it is a recurrent layer's state", value.name)
            graph.output.remove(value)


def _lift_constants(graph: onnx.GraphProto) -> None:
    kept = []
    outputs = {value.name for value in graph.output}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value" and node.output[0] not in outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    del graph.node[:]
    graph.node.extend(kept)


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Give each node a name of its own, by which a refusal can point to it."""
    taken: set[str] = set()
    for position, node in enumerate(graph.node):
        name = node.name or next(filter(None, node.output), node.op_type)
        node.name = f"{name}_{position}" if name in taken else name
        taken.add(node.name)


def conform(node: Node, constants: Mapping[str, np.ndarray]) -> Node:
    """Respell a node of a later opset in opset 17."""
    known = _attributes(node.op)
    if known is None:
        raise NotStreamableError(
            node, f"it is not a standard operator of opset {OPSET}", f"Export at opset {OPSET}, without fusing nodes"
        )
    if node.op.startswith("Reduce") and "axes" in known and len(node.inputs) > 1:
        if node.inputs[1]:
            node.attrs = {**node.attrs, "axes": constants[node.inputs[1]].tolist()}
        node.inputs = node.inputs[:1]
    node.attrs = {key: value for key, value in node.attrs.items() if key in known}
    return node
