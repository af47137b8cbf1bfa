"""What a rule sees of a node, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bwe.graph.editable import Graph, Node, Shape
from bwe.graph.operators import Rules
from bwe.graph.report import ROUNDED_MARK
from bwe.runtime.native import UnsupportedOperatorError
from bwe.targets.c.target import Target
from bwe.targets.c.tensor import Tensor


class Operation:
    """A node with its inputs as tensors. `types` holds the stored type of each constant input, by its position."""

    def __init__(self, graph: Graph, node: Node, tensors: Mapping[str, Tensor], target: Target) -> None:
        self.op, self.outputs = node.op, node.outputs
        rounded = any(ROUNDED_MARK in name for name in node.inputs if name in graph.constants)
        self.target = replace(target, rounded=True) if rounded else target
        self._graph, self._node = graph, node
        self.types = {slot: graph.dtype(name) for slot, name in enumerate(node.inputs) if name in graph.constants}
        self._slots = [tensors.get(name) for name in node.inputs]
        self.inputs = [tensor for tensor in self._slots if tensor is not None]
        # An attribute that no rule looked at might change the result, so the graph is then refused.
        self.unread = set(node.attrs)

    def __getitem__(self, slot: int) -> Tensor:
        tensor = self.optional(slot)
        if tensor is None:
            raise self.refusal(f"without input {slot}")
        return tensor

    def optional(self, slot: int) -> Tensor | None:
        return self._slots[slot] if slot < len(self._slots) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return self._node.attrs.get(name, default)

    def shape(self, output: int = 0) -> Shape:
        return self._graph.shape(self.outputs[output])

    def axis(self, default: int) -> int:
        return self.attribute("axis", default) % self[0].rank

    def require(self, **allowed: Any) -> None:
        """Refuse the node unless each of these attributes is absent or has the given value."""
        for name, value in allowed.items():
            if self.attribute(name, value) != value:
                raise self.refusal(f"with {name}={self.attribute(name)!r}")

    def constant(self, slot: int) -> np.ndarray:
        value = self[slot].value
        if value is None:
            raise self.refusal(f"whose input {slot} is not a constant")
        return value

    def integers(self, slot: int, name: str = "", default: Sequence[int] = ()) -> list[int]:
        """A list that is a constant input, or in other opsets an attribute."""
        given = self.attribute(name, default) if self.optional(slot) is None else self.constant(slot).reshape(-1)
        return [int(item) for item in given]

    def refusal(self, detail: str = "") -> UnsupportedOperatorError:
        operator = f"{self.op} {detail}".strip()
        where = self._node.name or self.outputs[0]
        return UnsupportedOperatorError(f"the C generator lacks the operator {operator} (node {where!r})")


RULES: Rules[Callable[[Operation], Tensor | Sequence[Tensor]]] = Rules()
rule = RULES.register
