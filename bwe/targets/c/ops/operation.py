"""What a rule sees of a node, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx

from bwe.runtime.native import UnsupportedOperatorError
from bwe.targets.c.target import Target
from bwe.targets.c.tensor import Tensor


class Operation:
    """`types` holds the stored type of each input that is an initializer, by its position."""

    def __init__(
        self, proto: onnx.NodeProto, inputs: Sequence[Tensor | None], types: dict[int, np.dtype], target: Target
    ) -> None:
        self.proto, self.op, self.types, self.target = proto, proto.op_type, types, target
        self.inputs = [tensor for tensor in inputs if tensor is not None]
        self._slots = inputs
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        # An attribute that no rule looked at might change the result, so the graph is then refused.
        self.unread = set(self._attributes)

    def __getitem__(self, slot: int) -> Tensor:
        tensor = self.optional(slot)
        if tensor is None:
            raise self.refusal(f"without input {slot}")
        return tensor

    def optional(self, slot: int) -> Tensor | None:
        return self._slots[slot] if slot < len(self._slots) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        if name not in self._attributes:
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        return value.decode() if isinstance(value, bytes) else value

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
        where = self.proto.name or self.proto.output[0]
        return UnsupportedOperatorError(f"the C generator lacks the operator {operator} (node {where!r})")


Rule = Callable[[Operation], Tensor | Sequence[Tensor]]
_R = TypeVar("_R", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(*op_types: str) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register
