"""Why a graph does not stream."""

from __future__ import annotations

from bwe.errors import BweError
from bwe.graph.editable import Node


class NotStreamableError(BweError):
    """A node that cannot run a hop at a time."""

    def __init__(self, node: Node, reason: str, remedy: str) -> None:
        super().__init__(f"cannot stream node {node.name!r} ({node.op}): {reason}. {remedy}.")


class RateError(NotStreamableError):
    """A node whose inputs do not keep step with each other, which other rates of the graph's inputs might cure."""


class UntraceableError(BweError):
    """The offline graph fails at every length tried."""

    def __init__(self, failure: object) -> None:
        super().__init__(
            f"the offline graph does not run at any length tried: {failure}. If its length was fixed when it was "
            "exported, export it again with a dynamic time axis, or give the PyTorch module to bwe.export_stream."
        )
        self.failure = failure


class HopError(Exception):
    """`node` would see whole steps if the hop were `factor` times longer."""

    def __init__(self, node: Node, factor: int) -> None:
        super().__init__(node.name, factor)
        self.node, self.factor = node, factor
