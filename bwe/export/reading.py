"""The ONNX graph that a bundled name, a checkpoint or a file stands for."""

from __future__ import annotations

import json
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bwe.errors import BweError, needing_extra
from bwe.store import sources


def read_model(model: str | Path) -> onnx.ModelProto:
    if source := sources.find(model):
        return _with_weights(source)
    if not Path(model).is_file():
        raise BweError(f"{model} is neither a file nor a bundled model ({', '.join(sources.BUNDLED)})")
    try:
        graph = onnx.load(model, format="protobuf")
    except DecodeError as error:
        raise BweError(f"{model} is not an ONNX file, or it is damaged") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise BweError(f"the weights that {model} keeps in another file cannot be read: {error}") from error
    if not graph.graph.node:
        raise BweError(f"{model} is not an ONNX file, or it is empty")
    return graph


def _with_weights(source: sources.ModelSource) -> onnx.ModelProto:
    model = onnx.load(source.graph_path) if source.graph_path else _traced(source)
    tensors = source.checkpoint.tensors()
    for value in [value for value in model.graph.input if value.name in tensors]:
        model.graph.input.remove(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(tensors[value.name].astype("float32"), value.name))
    (entry,) = model.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | {"name": source.name, "weights": source.weights})
    return model


def _traced(source: sources.ModelSource) -> onnx.ModelProto:
    with needing_extra("train"):
        from bwe.models import load_network
        from bwe.models.trace import weightless_graph
    return weightless_graph(load_network(source.checkpoint), source.variant)
