"""Control flow, lists of tensors and sizes that values decide: what a step graph of fixed shapes cannot hold."""

from __future__ import annotations

from bwe.export.rewrite.context import Context, Value, rule
from bwe.graph.editable import Node


@rule("If")
def branch(ctx: Context, node: Node) -> Value:
    """`idioms.py` has replaced those whose condition is constant."""
    cause = "input's values choose" if ctx.trace.is_data(node.inputs[0]) else "length of the whole input chooses"
    raise ctx.refuse(f"the {cause} its branch", "Keep one branch, or compute both and choose with Where")


@rule("Scan")
def scan(ctx: Context, node: Node) -> Value:
    raise ctx.refuse(
        "the export has no rule for a Scan",
        "Over time, use a forward GRU, LSTM or RNN operator, or a Loop; over another axis, write its turns out",
    )


@rule("NonZero", "Compress", "Unique")
def selection(ctx: Context, node: Node) -> Value:
    raise ctx.refuse(
        "values decide the size of its output, and a step graph's sizes are fixed",
        "Keep every element, and zero the unwanted ones with Where",
    )


@rule("ReverseSequence")
def reversal(ctx: Context, node: Node) -> Value:
    if node.attrs.get("time_axis", 0) in ctx.trace.time_axes(node.inputs[0]):
        raise ctx.refuse("it reverses time, so it starts from the end of the input", "Run the layers forward only")
    raise ctx.refuse("the export has no rule for it", "Reverse that axis by a Slice with a step of -1")


@rule("SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceMap", "ConcatFromSequence")
def listing(ctx: Context, node: Node) -> Value:
    for name in filter(ctx.trace.is_data, node.inputs):
        ctx.value(name)  # an earlier refusal is the cause
    raise ctx.refuse(
        "it works on a list of tensors, which a step graph cannot hold",
        "Use Split and Concat on the tensors themselves, as a traced export does",
    )
