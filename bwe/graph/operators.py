"""What the stages that have a rule for each operator share: the table of rules, and what some attributes mean."""

from collections.abc import Callable, Sequence

from bwe.graph.editable import Node


class Rules[Rule](dict[str, Rule]):
    """A stage's rules, by operator."""

    def register(self, *ops: str) -> Callable[[Rule], Rule]:
        def add(function: Rule) -> Rule:
            self.update(dict.fromkeys(ops, function))
            return function

        return add


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """One label for each axis of each input, and of the result. Digits stand for the axes of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = zip(left.split(","), ranks, strict=True)
    inputs = [term.replace("...", "0123456789"[7 + len(term) - rank :]) for term, rank in terms]
    hidden = "".join(sorted(filter(str.isdigit, set("".join(inputs)))))
    once = "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return inputs, result.replace("...", hidden) if arrow else hidden + once


def is_padded(node: Node) -> bool:
    """Whether a convolution or a pool pads its input."""
    return any(node.attrs.get("pads", ())) or node.attrs.get("auto_pad", "").startswith("SAME")
