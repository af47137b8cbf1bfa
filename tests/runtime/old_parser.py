"""What the ONNX parser of TensorRT 10.3 refuses or misreads, by its importers. It shares no code with the product."""

import onnx
from onnx import TensorProto, helper, numpy_helper

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def refusals(model):
    """(node, reason) for each."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    declared = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types = {name: (x.elem_type, [dim.dim_value for dim in x.shape.dim]) for name, x in declared.items()}
    types |= {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}
    return [(node, reason) for node in graph.node for reason, met in _rules(node, types, constants).items() if met]


def _rules(node, types, constants):
    op, attrs = node.op_type, {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    kinds, shapes = zip(*(types.get(name, (None, [])) for name in node.input), strict=True)
    p, terms = attrs.get("p", 2), attrs.get("equation", b"").decode().partition("->")[0].split(",")
    sizes = {pair for term, shape in zip(terms, shapes, strict=False) for pair in zip(term, shape, strict=False)}
    return {
        "no importer": op in ("Col2Im", "DFT", "Det", "STFT"),
        "an omitted input is read": op in ("Conv", "ConvTranspose", "Gemm", "Slice") and "" in node.input,
        "POW needs one float type": op == "Pow" and (kinds[0] not in FLOATS or kinds[1] != kinds[0]),
        "integer input": op in ("Gemm", "MatMul", "PRelu", "Relu") and kinds[0] not in FLOATS,
        "dilated pool": op.endswith("Pool") and max(attrs.get("dilations", [1])) > 1,
        "LpPool needs p of 1 or 2, and two axes": op == "LpPool" and (p > 2 or len(shapes[0]) < 4),
        "no absolute value": op == "GlobalLpPool" and p % 2,
        "FP32 constant in an FP16 product": op == "Gemm"
        and kinds[0] == TensorProto.FLOAT16
        and {attrs.get("alpha", 1), attrs.get("beta", 1)} != {1},
        "attribute reduction": op == "ScatterND" and "reduction" in attrs,
        "needs a plug-in": op == "ScatterElements" and attrs.get("reduction", b"none") != b"none",
        "negative padding": op == "Pad" and node.input[1] in constants and constants[node.input[1]].min() < 0,
        "upper defaults to 0": op == "Trilu" and "upper" not in attrs,
        "rounded defaults": op == "Selu" and not {"alpha", "gamma"} <= attrs.keys(),
        "overflows": op == "ReduceLogSumExp" and not node.input[0].endswith("Sub"),
        "no kernel shape": op == "Conv" and set(node.input[1:]) - {"", *constants} and "kernel_shape" not in attrs,
        "squeezes axis 0": op == "MatMul" and len(shapes[0]) == 1 and len(shapes[1]) > 2,
        "sets a compute precision": op == "LayerNormalization",
        "capitals, a diagonal or broadcasting": op == "Einsum"
        and (any(t != t.lower() or len(set(t)) < len(t) for t in terms) or len(sizes) > len(dict(sizes))),
    }
