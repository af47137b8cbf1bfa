"""Convolutions and pooling in any number of dimensions, as reductions over a view of sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bwe.targets.c.layout import LANES
from bwe.targets.c.ops.operation import Operation, rule
from bwe.targets.c.ops.products import product
from bwe.targets.c.target import Target
from bwe.targets.c.tensor import Tensor, pad


@dataclass
class _Window:
    """How a kernel slides along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def share_padding(self, total: int, mode: str) -> None:
        self.before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        self.after = total - self.before


def _windows(node: Operation, kernel: Sequence[int]) -> list[_Window]:
    count = len(kernel)
    strides, dilations = (node.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * count)
    windows = [_Window(kernel[i], strides[i], dilations[i], pads[i], pads[count + i]) for i in range(count)]
    if (mode := node.attribute("auto_pad", "NOTSET")).startswith("SAME"):
        for window, length in zip(windows, node[0].shape[2:], strict=True):
            overhang = window.stride if node.op == "ConvTranspose" else (length - 1) % window.stride + 1
            window.share_padding(max(window.span - overhang, 0), mode)
    return windows


def _patches(x: Tensor, windows: Sequence[_Window], groups: int, fill: float = 0) -> Tensor:
    """`[batch, channels, *lengths]` as `[batch, *positions, groups, 1, *taps, channels in a group]`."""
    x = pad(x, {axis: (w.before, w.after) for axis, w in enumerate(windows, 2)}, fill)
    width = x.shape[1] // groups
    positions = [((x.shape[axis] - w.span) // w.stride + 1, axis, w.stride) for axis, w in enumerate(windows, 2)]
    taps = [(w.taps, axis, w.dilation) for axis, w in enumerate(windows, 2)]
    return x.stored().index([(x.shape[0], 0, 1), *positions, (groups, 1, width), (1, None, 0), *taps, (width, 1, 1)])


def _convolve(x: Tensor, weights: Tensor, windows: Sequence[_Window], groups: int, target: Target) -> Tensor:
    """With ONNX's layouts of input and weights; gives `[batch, *positions, groups, outputs in a group]`."""
    last, half = windows[-1], LANES // 2
    few = groups == 1 and max(weights.shape[:2]) <= half < weights.size // weights.shape[0] // 4
    if few and last.stride == 1 and x.shape[-1] >= LANES + 2 * last.span and x.order()[-1] != x.rank - 1:
        x = x.copy(range(x.rank))  # too few channels to fill a vector, and enough work to repay a transposition
    kernel = weights.move(1, -1)
    kernel = kernel.reshape(*[1] * (1 + len(windows)), groups, -1, *kernel.shape[1:])
    return product(_patches(x, windows, groups), kernel, len(windows) + 1, target)


@rule("Conv")
def convolution(node: Operation) -> Tensor:
    weights, groups = node[1], node.attribute("group", 1)
    windows = _windows(node, node.attribute("kernel_shape", weights.shape[2:]))
    y = _convolve(node[0], weights, windows, groups, node.target)
    if bias := node.optional(2):
        y = y + bias.reshape(groups, -1)
    return y.reshape(*y.shape[:-2], -1).move(-1, 1)


@rule("ConvTranspose")
def transposed_convolution(node: Operation) -> Tensor:
    """A plain convolution that gives each of the stride's phases as an output channel, then interleaves them."""
    x, kernel, groups = node[0], node.constant(1), node.attribute("group", 1)
    windows = _windows(node, node.attribute("kernel_shape", kernel.shape[2:]))
    count = len(windows)
    extra, sizes = node.attribute("output_padding", [0] * count), node.attribute("output_shape")
    kernel = kernel.reshape(groups, -1, *kernel.shape[1:])  # [groups, inputs, outputs, *taps]
    plain, crops = [], []
    for i, (window, length) in enumerate(zip(windows, x.shape[2:], strict=True)):
        stride = window.stride
        full = (length - 1) * stride + window.span + extra[i]
        if sizes:
            window.share_padding(full - sizes[i - count], node.attribute("auto_pad", "NOTSET"))
        taps = math.ceil(window.span / stride)
        spread = np.zeros((*kernel.shape[:3], taps * stride, *kernel.shape[4:]), kernel.dtype)
        spread[:, :, :, : window.span : window.dilation] = kernel
        phased = spread.reshape(*kernel.shape[:3], taps, stride, *kernel.shape[4:])[:, :, :, ::-1]
        kernel = np.moveaxis(phased, (3, 4), (-2, -1))
        first, last = window.before // stride, (full - window.after - 1) // stride
        plain.append(_Window(taps, before=taps - 1 - first, after=last + 1 - length))
        crops.append((window.before % stride, full - window.before - window.after))
    tap_axes, phase_axes = range(3, kernel.ndim, 2), range(4, kernel.ndim, 2)
    kernel = kernel.transpose(0, *phase_axes, 2, 1, *tap_axes)
    weights = Tensor.constant(kernel.reshape(-1, *kernel.shape[count + 2 :]), x.kind)
    y = _convolve(x, weights, plain, groups, node.target)
    y = y.reshape(*y.shape[:-1], *(window.stride for window in windows), -1).stored()
    interleaved = [axis for i in range(count) for axis in (1 + i, count + 2 + i)]
    lengths = [y.shape[1 + i] * window.stride for i, window in enumerate(windows)]
    y = y.transpose(0, *interleaved, count + 1, y.rank - 1).reshape(x.shape[0], *lengths, -1)
    for axis, (start, length) in enumerate(crops, 1):
        y = y.slice(axis, start, length)
    bias = node.optional(2)
    return (y + bias if bias else y).move(-1, 1)


@rule("MaxPool", "AveragePool")
def pool(node: Operation) -> Tensor:
    x, windows = node[0], _windows(node, node.attribute("kernel_shape"))
    node.require(storage_order=0)
    counted, round_up = node.attribute("count_include_pad", 0), node.attribute("ceil_mode", 0)
    divisor = np.ones(())
    for window, length in zip(windows, x.shape[2:], strict=True):
        weights = np.pad(np.ones(length), (window.before, window.after), constant_values=counted)
        short = -(len(weights) - window.span) % window.stride if round_up else 0
        if len(weights) + short - window.span < window.before + length:  # no window starts in the padding
            window.after += short
            weights = np.pad(weights, (0, short))
        covered = np.lib.stride_tricks.sliding_window_view(weights, window.span)[:: window.stride, :: window.dilation]
        divisor = np.multiply.outer(divisor, covered.sum(1))
    patches = _patches(x, windows, x.shape[1], -math.inf if node.op == "MaxPool" else 0)
    kept = len(windows) + 2
    y = patches.reduce("max" if node.op == "MaxPool" else "add", range(kept, patches.rank))
    y = y.reshape(*y.shape[:kept]).move(-1, 1)
    if node.op == "MaxPool":
        return y
    return y * Tensor.constant(1 / (divisor.flat[0] if np.ptp(divisor) == 0 else divisor), x.kind)
