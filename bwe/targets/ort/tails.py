"""Caches without their Slice: the joined steps are the output, and the next hop reads the end of that same buffer."""

from __future__ import annotations

import math

from bwe.export.passes.caches import histories
from bwe.graph.editable import Graph


def tails(graph: Graph) -> list[str]:
    """Rewrite the caches whose steps are contiguous, and return their outputs' names."""
    names = {}
    for history in histories(graph):
        (joined,), (stored,) = history.join.outputs, history.store.outputs
        if math.prod(graph.types[joined][1][: history.axis]) == 1 and joined not in graph.outputs:
            graph.nodes.remove(history.store)
            names[joined] = stored
    graph.rename(names)
    return list(names.values())
