"""Why a graph does not stream."""

from __future__ import annotations

from bwe.errors import BweError
from bwe.graph.editable import Node


class NotStreamableError(BweError):
    """A node that cannot run a hop at a time."""

    def __init__(self, node: Node, reason: str, remedy: str) -> None:
        super().__init__(f"cannot stream node {node.name!r} ({node.op}): {reason}. {remedy}.")


class HopError(Exception):
    """`node` would see whole steps if the hop were `factor` times longer."""

    def __init__(self, node: Node, factor: int) -> None:
        super().__init__(node.name, factor)
        self.node, self.factor = node, factor
