"""Sliding windows: convolutions, pools and the STFT keep a history of their input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from bwe.export.passes.spelling import stft_as_convolution
from bwe.export.rewrite.context import Context, Flow, Outcome, Value, rule
from bwe.export.rewrite.crop import steady
from bwe.export.rewrite.frames import require_other_axes, within_frames
from bwe.export.rewrite.history import history, opening, padded, require_plain_time, settled, windows
from bwe.graph.editable import Node


@dataclass
class Window:
    """A node's attributes with every default spelt out, and its geometry along time."""

    attrs: dict[str, Any]
    index: int  # of time among the spatial axes

    @property
    def stride(self) -> int:
        return self.attrs["strides"][self.index]

    @property
    def extent(self) -> int:
        return (self.attrs["kernel_shape"][self.index] - 1) * self.attrs["dilations"][self.index] + 1

    @property
    def before(self) -> int:
        return self.attrs["pads"][self.index]

    def with_time_pads(self, before: int, after: int) -> dict[str, Any]:
        pads = list(self.attrs["pads"])
        pads[self.index], pads[self.index + len(pads) // 2] = before, after
        return {**self.attrs, "pads": pads}


def _window(ctx: Context, node: Node, x: Flow) -> Window:
    require_plain_time(ctx, x)
    if x.axis == 1:
        require_other_axes(ctx, x, [1])
    ones = [1] * (x.rank - 2)
    attrs = {"strides": ones, "dilations": ones, "pads": [0] * 2 * len(ones), **node.attrs}
    if "kernel_shape" not in attrs:
        attrs["kernel_shape"] = list(ctx.trace.shapes[node.inputs[1]][0][2:])
    mode, sized = attrs.pop("auto_pad", "NOTSET"), attrs.pop("output_shape", None)
    if mode.startswith("SAME") or sized:
        # What the padding comes to follows from the traced lengths.
        inputs, outputs = (np.array(ctx.trace.shapes[name])[:, 2:] for name in (node.inputs[0], node.outputs[0]))
        narrow, wide = (inputs, outputs) if node.op == "ConvTranspose" else (outputs, inputs)
        extents = (np.array(attrs["kernel_shape"]) - 1) * attrs["dilations"] + 1
        total = (narrow - 1) * attrs["strides"] + extents + attrs.get("output_padding", 0) - wide
        if node.op == "ConvTranspose":
            attrs["output_padding"] = (attrs.get("output_padding", 0) + np.maximum(-total[0], 0)).tolist()
        total = np.maximum(total, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        if node.op != "ConvTranspose":
            ctx.whole(Fraction(x.steps, attrs["strides"][x.axis - 2]))
        steady(ctx, before[:, x.axis - 2].tolist(), "its padding")
        attrs["pads"] = [*before[0].tolist(), *(total - before)[0].tolist()]
    return Window(attrs, x.axis - 2)


def _weights(ctx: Context, node: Node) -> list[Value]:
    weights = [ctx.value(name) for name in node.inputs[1:]]
    if any(isinstance(weight, Flow) for weight in weights):
        raise ctx.refuse("its kernel is as long as the input", "Use a kernel of fixed length")
    return weights


def _leading_zeros(kernel: np.ndarray, axis: int) -> int:
    """A Hann window has one, which spares a centred STFT the wait for one more step."""
    return int(np.nonzero(kernel)[axis].min(initial=kernel.shape[axis]))


@rule("Conv", "MaxPool", "AveragePool", "LpPool")
def slide(ctx: Context, node: Node) -> Outcome:
    x = ctx.flow(node.inputs[0])
    if x.axis == 0:
        return within_frames(ctx, node)
    window = _window(ctx, node, x)
    steps = ctx.whole(Fraction(x.steps, window.stride))
    if any(node.outputs[1:]):
        raise ctx.refuse("its indices count from the start of the input", "Export without return_indices")
    x = padded(ctx, x, window.before, -np.inf if node.op == "MaxPool" else 0)
    if any(map(ctx.trace.is_data, node.inputs[1:])):
        x = settled(ctx, x)
    is_known = x.mirror and ctx.trace.is_constant(node.input(1))
    unread = _leading_zeros(ctx.constant(node.inputs[1]), x.axis) if is_known else 0
    covered, delay = windows(ctx, x, window.extent, window.stride, unread)
    name = covered.name
    used = (steps - 1) * window.stride + window.extent
    if node.attrs.get("ceil_mode") and used < covered.steps:
        name = ctx.graph.slice(name, x.axis, 0, used)
    name = ctx.emit(node.op, [name, *_weights(ctx, node)], window.with_time_pads(0, 0))[0]
    result = ctx.result(name, [covered], steps, delay)
    if node.op == "AveragePool" and window.before and not node.attrs.get("count_include_pad"):
        return _without_padding_in_the_mean(ctx, result, window)
    return result


def _without_padding_in_the_mean(ctx: Context, mean: Flow, window: Window) -> Flow:
    hops = -(-(mean.delay + -(-window.before // window.stride)) // mean.steps) + 1
    starts = (np.arange(hops * mean.steps) - mean.delay) * window.stride - window.before
    gains = window.extent / np.clip(starts + window.extent, 1, window.extent)
    first = np.stack([mean.along(hop) for hop in gains.astype(mean.dtype).reshape(hops, -1)])
    return replace(mean, name=ctx.graph.add("Mul", mean.name, opening(ctx, first, mean.steps)))


@rule("ConvTranspose")
def spread(ctx: Context, node: Node) -> Outcome:
    x = ctx.flow(node.inputs[0])
    if x.axis == 0:
        return within_frames(ctx, node)
    return _overlap_add(ctx, x, _window(ctx, node, x), _weights(ctx, node))


def _overlap_add(ctx: Context, x: Flow, window: Window, weights: list[Value]) -> Flow:
    """Recompute the overlap from past inputs rather than storing it, which adds the bias once."""
    stride, extent = window.stride, window.extent
    x = settled(ctx, x) if x.edge else x
    past = (extent - 1) // stride
    covered = history(ctx, padded(ctx, x, past, 0), past)
    attrs = window.with_time_pads(past * stride, max(extent - stride, 0))
    attrs["output_padding"] = extra = list(attrs.get("output_padding", [0] * (x.rank - 2)))
    extra[window.index] = max(stride - extent, 0)
    (name,) = ctx.emit("ConvTranspose", [covered, *weights], attrs)
    return ctx.result(name, [covered], x.steps * stride, x.delay * stride + window.before)


@rule("Col2Im")
def fold(ctx: Context, node: Node) -> Value:
    """The overlap-add of an inverse STFT, as a transposed convolution whose kernel is the identity."""
    x, block = ctx.flow(node.inputs[0]), ctx.integers(node.inputs[2])
    shape, axes = ctx.trace.shapes[node.outputs[0]][0], ctx.trace.time_axes(node.outputs[0])
    if x.axis != 2 or len(axes) != 1 or any(size != 1 for axis, size in enumerate(shape[2:], 2) if axis != axes[0]):
        raise ctx.refuse("it folds more axes than time", "Fold one row, or use ConvTranspose")
    apart = (*x.shape[:2], *(x.steps if axis == axes[0] else 1 for axis in range(2, len(shape))))
    prefix = None if x.prefix is None else x.prefix.reshape(*apart[: axes[0]], -1, *apart[axes[0] + 1 :])
    x = replace(x, name=ctx.graph.add("Reshape", x.name, apart), shape=apart, axis=axes[0], prefix=prefix)
    window = _window(ctx, replace(node, attrs={**node.attrs, "kernel_shape": block, "group": shape[1]}), x)
    taps = int(np.prod(block))
    kernel = np.tile(np.eye(taps, dtype=x.dtype), (shape[1], 1)).reshape(-1, 1, *block)
    return _overlap_add(ctx, x, window, [ctx.graph.operand(kernel)])


@rule("STFT")
def stft(ctx: Context, node: Node) -> Outcome:
    """A strided convolution with the windowed Fourier basis, which every target runs."""
    x, (stride,) = ctx.flow(node.inputs[0]), ctx.integers(node.inputs[1])
    if x.axis == 0:
        return within_frames(ctx, node)
    if x.shape[2:] not in ((), (1,)):
        raise ctx.refuse("its input is complex", "Transform the real and imaginary parts separately")
    taper = ctx.constant(node.inputs[2]) if node.input(2) else np.ones(ctx.integers(node.inputs[3]))
    steps = ctx.whole(Fraction(x.steps, stride))
    covered, delay = windows(ctx, x, len(taper), stride, _leading_zeros(taper, 0))
    shape = (x.shape[0], steps, *ctx.trace.shapes[node.outputs[0]][0][2:])
    operands = stft_as_convolution(ctx.graph, covered.name, shape, taper, stride, x.dtype)
    return ctx.result(ctx.emit("Reshape", operands, {})[0], [covered], steps, delay)
