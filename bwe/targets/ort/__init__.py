"""Rewrites that only ONNX Runtime's CPU kernels gain from. `bwe.load` applies them; written graphs do not have them."""

from __future__ import annotations

import json
import platform

import onnx

from bwe.calibration.layers import unshare_int8_weights
from bwe.contract import IN_PLACE_KEY, TAILS_KEY, Contract
from bwe.export.passes.shapes import merge_views
from bwe.graph.editable import Graph
from bwe.targets.ort.channels_last import channels_last
from bwe.targets.ort.rings import rings
from bwe.targets.ort.tails import tails


def tune(model: onnx.ModelProto) -> onnx.ModelProto:
    """A step graph with the same signals and another state. Its metadata says how to bind that state."""
    graph = Graph.from_proto(model)
    in_place = rings(graph) if Contract.of(model).streams == 1 else []
    # Only on x86 does ONNX Runtime have blocked convolutions, into whose reordering it folds the Transposes.
    if platform.machine().lower() in ("x86_64", "amd64"):
        graph.infer_types()
        channels_last(graph)
    graph.infer_types()
    merge_views(graph)
    unshare_int8_weights(graph)
    graph.prune()
    graph.infer_types()
    longer = tails(graph)
    graph.metadata |= {IN_PLACE_KEY: json.dumps([node.outputs[0] for node in in_place]), TAILS_KEY: json.dumps(longer)}
    return graph.to_proto()
