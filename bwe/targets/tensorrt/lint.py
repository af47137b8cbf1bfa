"""What TensorRT 10.3's ONNX parser would still refuse in an adapted graph. The RTX builder takes more."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx

from bwe.graph.editable import Graph, Node, unfixed

OPSETS = range(9, 21)
_TYPES = {"float32", "float16", "int32", "int64", "int8", "bool"}
_OPERATORS = set(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu Clip
    Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout Einsum
    Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Hardmax
    Identity InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min Mod Mul Neg Not OneHot Or PRelu Pad Pow
    QuantizeLinear RNN Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize Round ScatterElements ScatterND Selu Shape Shrink Sigmoid
    Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu
    Tile TopK Transpose Trilu Unsqueeze Where Xor""".split()  # noqa: SIM905
)
# By operator, the inputs that must be constants, and the inputs that must share one type.
_CONSTANT_INPUTS = {"CumSum": [1], "Pad": [3], "ReduceSum": [1], "Squeeze": [1], "Unsqueeze": [1]}
_CONSTANT_INPUTS |= {"QuantizeLinear": [1, 2], "DequantizeLinear": [1, 2]}
_SAME_TYPE = dict.fromkeys(("Add", "Concat", "Div", "Max", "Min", "Mul", "Sub"), slice(None))
_SAME_TYPE |= dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "LayerNormalization", "MatMul"), slice(None))
_SAME_TYPE |= {"Pow": slice(None), "Where": slice(1, None)}
_FLOAT_ONLY = {"Gemm", "MatMul", "MaxPool", "PRelu", "Pow", "Relu"}
_ONE_OUTPUT = {"BatchNormalization", "LayerNormalization", "MaxPool"}
_MOST_AXES = 8


def lint(model: onnx.ModelProto) -> list[str]:
    """One line for each thing in the graph that would keep it from building on TensorRT 10.3."""
    graph = Graph.from_proto(model)
    problems = [] if graph.opset in OPSETS else [f"opset {graph.opset} is outside {OPSETS[0]} to {OPSETS[-1]}"]
    problems += [f"{name} has no static shape" for name in unfixed(model)]
    for node in graph.plain_nodes():
        problems += [f"{node.op} {node.name or node.outputs[0]}: {problem}" for problem in _problems(graph, node)]
    return problems


def _problems(graph: Graph, node: Node) -> Iterator[str]:
    if node.op not in _OPERATORS:
        yield "the operator is not supported, or cannot be captured in a CUDA graph"
        return
    dtypes = {name: np.dtype(graph.dtype(name)).name for name in (*node.inputs, *node.outputs) if name in graph.types}
    for dtype in sorted(set(dtypes.values()) - _TYPES):
        yield f"{dtype} is not supported"
    if len({dtypes[name] for name in node.inputs[_SAME_TYPE.get(node.op, slice(0))] if name in dtypes}) > 1:
        yield "its inputs differ in type"
    if any(node.input(i) and node.input(i) not in graph.constants for i in _CONSTANT_INPUTS.get(node.op, [])):
        yield "its axes or scales must be constants"
    elif node.op in ("QuantizeLinear", "DequantizeLinear"):
        yield from _quantization_problems(graph, node)
    if node.op in _FLOAT_ONLY and not dtypes.get(node.inputs[0], "float").startswith("float"):
        yield "it takes only floats"
    if node.op in _ONE_OUTPUT and any(node.outputs[1:]):
        yield "only its first output is supported"
    if any(len(graph.shape(name)) > _MOST_AXES for name in dtypes):
        yield f"a tensor can have {_MOST_AXES} axes at most"
    for attribute in _refused_attributes(node):
        yield f"{attribute}={node.attrs[attribute]} is not supported"


def _refused_attributes(node: Node) -> Iterator[str]:
    for key, value in node.attrs.items():
        if (
            (key in ("antialias", "input_forget", "layout", "training_mode") and value)
            or (key == "dilations" and node.op.endswith("Pool") and max(value) > 1)
            or (key == "reduction" and (node.op == "ScatterND" or value != "none"))
            or (key == "keep_aspect_ratio_policy" and value != "stretch")
            or (key == "coordinate_transformation_mode" and value in ("half_pixel_symmetric", "tf_crop_and_resize"))
        ):
            yield key


def _quantization_problems(graph: Graph, node: Node) -> Iterator[str]:
    scale, zero = graph.constants[node.inputs[1]], graph.constants.get(node.input(2))
    if zero is None or zero.dtype != np.int8 or zero.any():
        yield "the zero point must be an int8 zero"
    if scale.dtype != np.float32 or not (scale > 0).all():
        yield "scales must be positive float32"
    quantizes_weights = node.inputs[0] in graph.constants or any(
        node.inputs[0] in other.outputs and other.inputs[0] in graph.constants
        for other in graph.nodes
        if scale.size > 1
    )
    if scale.size > 1 and not quantizes_weights:
        yield "an activation must have a single scale"
