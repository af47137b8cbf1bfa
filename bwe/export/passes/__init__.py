"""Passes over a step graph. Each keeps what the graph computes."""

from __future__ import annotations

import onnx

from bwe.export.passes.caches import keys_by_row, share_histories
from bwe.export.passes.constants import drop_neutral
from bwe.export.passes.shapes import merge_views, split_after_view
from bwe.export.passes.simplify import simplify
from bwe.export.passes.spelling import respell
from bwe.graph.editable import Graph


def finish(graph: Graph, optimize: bool) -> onnx.ModelProto:
    """Turn the rewrite's graph into the one that is written."""
    graph.infer_types()
    respell(graph)
    model = simplify(graph.to_proto(), plain=not optimize)
    if not optimize:
        return model
    graph = Graph.from_proto(model)
    for optimization in (drop_neutral, share_histories, keys_by_row, merge_views, split_after_view):
        graph.infer_types()
        optimization(graph)
        graph.prune()
    graph.infer_types()
    return graph.to_proto(typed=True)
