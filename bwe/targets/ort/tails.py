"""Caches without their Slice: the joined steps are the output, and the next hop reads the end of that same buffer."""

from __future__ import annotations

import math

from bwe.graph.editable import Graph


def tails(graph: Graph) -> list[str]:
    """Rewrite the histories whose steps are contiguous, and return their outputs' names.

    Before:  window, state_out = History(state_in, new)
    After:   state_out = Concat(state_in, new), which is the window too
    """
    names = {}
    for history in graph.histories():
        window, stored = history.outputs
        if math.prod(graph.shape(window)[: history.axis]) == 1 and window not in graph.outputs:
            graph.replace(history, history.join())
            names[window] = stored
    graph.rename(names)
    return list(names.values())
