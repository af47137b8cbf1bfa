"""Where time is in each signal of a graph that already streams, and how many steps one call takes."""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import onnx

from bwe.calibration.feeds import AUDIO_RATE_HZ
from bwe.contract import Signal
from bwe.errors import BweError
from bwe.export.adoption.original import CacheSizeError, Original
from bwe.export.adoption.pairing import free_axes
from bwe.export.check import snr_db
from bwe.graph.editable import Node, Shape

_SAME_DB = 60
_LONGEST_GUESS = 4096
_MOST_SHOWN = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    """One call of the original on one stream: the shape of every input, and each signal. The main input is first."""

    shapes: dict[str, Shape]
    inputs: dict[str, Signal]
    outputs: dict[str, Signal]

    @property
    def hop(self) -> int:
        return next(iter(self.inputs.values())).hop


def find_call(
    model: onnx.ModelProto,
    original: Original,
    axes: Mapping[str, int],
    steps: int | None,
    other_steps: Mapping[str, int],
    rate: int | None,
) -> Call:
    """A free time axis gets `steps`, or what `other_steps` says of it. Any other free axis is a batch of one."""
    if unknown := {*axes, *other_steps} - {"", *original.inputs, *original.outputs}:
        signals = ", ".join(map(repr, (*original.inputs, *original.outputs)))
        raise BweError(f"the graph has no signal {min(unknown)!r}; beside its caches it has {signals}")
    clock = _Clock(original, axes, other_steps)
    main, known = clock.main, dict(clock.axes)
    shapes = clock.checked_shapes(steps or (clock.fewest_steps(model) if clock.is_free else 1))
    made = original.result_shapes(shapes)
    found: dict[str, int] = {}
    for axis in [known[main]] if main in known else reversed(range(len(shapes[main]))):
        if found := _causal_axes(original, shapes, main, axis):
            known[main] = axis
            break
    if clock.is_free:
        with suppress(BweError):
            for name, longer in original.result_shapes(clock.shapes(2 * shapes[main][known[main]])).items():
                if grown := [axis for axis, size in enumerate(made[name]) if longer[axis] != size]:
                    found[name] = grown[0]
    if main not in known:
        known[main] = _likely_axis(model, main, shapes[main], is_audio=(rate or 0) >= AUDIO_RATE_HZ)

    def signal(name: str, shape: Shape, axis: int | None) -> Signal:
        if axis is None and shape and (name in made or len(shape) == len(shapes[main])):
            axis = _matching_axis(shape, shapes[main], known[main])
        return Signal(axis, 0 if axis is None else shape[axis])

    found |= {name: _within(name, axes[name], len(made[name])) for name in made if name in axes}
    inputs = {name: signal(name, shapes[name], known.get(name)) for name in dict.fromkeys([main, *original.inputs])}
    return Call(shapes, inputs, {name: signal(name, shape, found.get(name)) for name, shape in made.items()})


class _Clock:
    """The `main` input, and the time `axes` that the user or the declared shapes give the inputs."""

    def __init__(self, original: Original, given: Mapping[str, int], other_steps: Mapping[str, int]) -> None:
        self._original, self._other_steps, dims = original, other_steps, original.dims
        if not (ranked := [name for name in original.inputs if dims[name]]):
            raise BweError("no input has an axis for time; export the model with one, even if it has length 1")
        self.main = main = min(ranked, key=lambda name: set(dims[name]) == {1})
        self.axes = {name: _within(name, given[name], len(dims[name])) for name in original.inputs if name in given}
        for name in (name for name in ranked if name not in given):
            if "" in given and len(dims[name]) == len(dims[main]):
                self.axes[name] = _within(name, given[""], len(dims[name]))
            elif (axis := _free_time_axis(original, name)) is not None:
                self.axes[name] = axis
        self.is_free = self.axes.get(main) in free_axes(dims[main])

    def _asked(self, steps: int) -> dict[str, Shape]:
        steps = steps if self.is_free else 1
        sizes = {name: {axis: self._other_steps.get(name, steps)} for name, axis in self.axes.items()}
        return {name: self._original.shape(name, sizes.get(name)) for name in self._original.inputs}

    def shapes(self, steps: int) -> dict[str, Shape]:
        """Of every input, where a free time axis has this length."""
        return self._original.settled(self._asked(steps))

    def checked_shapes(self, steps: int) -> dict[str, Shape]:
        """The same, with advice if the graph does not run on them."""
        try:
            return self.shapes(steps)
        except CacheSizeError as error:
            hop = "Give the --hop that the graph is made for, or export" if self.is_free else "Export"
            raise BweError(
                f"{error}. {hop} it with a cache that starts as zeros and keeps only its last steps"
            ) from None
        except BweError as error:
            shapes = self._asked(steps) | {name: self._original.shape(name) for name in self._original.caches}
            tried = ", ".join(f"{name!r} {list(shape)}" for name, shape in list(shapes.items())[:_MOST_SHOWN])
            raise BweError(
                f"the graph does not run on {tried}: {error}. Give the --hop, --time-axis, --input-hop or --fix "
                "that it is made for, and export each cache with every size fixed but the batch"
            ) from error

    def fewest_steps(self, model: onnx.ModelProto) -> int:
        """The least product of the first few strides at which two calls give what one of twice the length does."""
        nodes = (Node.from_proto(node) for node in model.graph.node if node.op_type != "ConvTranspose")
        strides = (max(node.attrs.get("strides", [1])) for node in nodes)
        for steps in sorted(x for x in set(accumulate(strides, operator.mul, initial=1)) if x <= _LONGEST_GUESS):
            try:
                if _is_whole(self._original, self.axes, self.shapes(steps), self.shapes(2 * steps)):
                    return steps
            except CacheSizeError:
                self.checked_shapes(steps)
            except BweError:
                continue
        raise BweError(
            f"the graph does not show how many steps of {self.main!r} a call takes; give --hop (hop= in Python), "
            "with the number that its authors use"
        )


def _within(name: str, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise BweError(f"{name!r} has {rank} axes, so its time axis cannot be {axis}")
    return axis % rank


def _free_time_axis(original: Original, name: str) -> int | None:
    """The free axis that is not the batch, which the caches have too."""
    dims = original.dims[name]
    shared = {size for cache in original.caches for size in original.dims[cache]} - {"", "?"}
    free = [axis for axis in free_axes(dims) if dims[axis] not in shared and "batch" not in str(dims[axis]).lower()]
    if free != [0]:
        return free[-1] if free else None
    with suppress(BweError):  # a longer batch needs longer caches, and a longer time does not
        shapes = original.settled({other: original.shape(other, {0: 2}) for other in original.inputs})
        if all(shapes[cache] == original.shape(cache) for cache in original.caches):
            return 0
    return None


def _is_whole(
    original: Original, axes: Mapping[str, int], short: Mapping[str, Shape], long: Mapping[str, Shape]
) -> bool:
    """Whether two calls at the `short` length give what one does at twice that."""
    (whole,) = original.noise(long, 1)
    cut = {name: axis for name, axis in axes.items() if short[name] != long[name]}
    halves = [whole | {name: np.split(whole[name], 2, axis)[half] for name, axis in cut.items()} for half in (0, 1)]
    (expected,), parts = original.run([whole], long), original.run(halves, short)
    for name, values in expected.items():
        joined = (np.concatenate([part[name] for part in parts], axis) for axis in range(np.ndim(values)))
        if not any(x.shape == values.shape and snr_db(values, x) > _SAME_DB for x in joined):
            return False
    return True


def _causal_axes(original: Original, shapes: Mapping[str, Shape], name: str, axis: int) -> dict[str, int]:
    """For each output that shows it, the axis that follows this one of an input as time does.

    The input's later half changes nothing in the output's earlier half, but its earlier half changes the later.
    """
    length = shapes[name][axis]
    if length < 2:
        return {}
    *before, base, other = original.noise(shapes, 4)
    late = (np.arange(length) >= length // 2).reshape(-1, *[1] * (len(shapes[name]) - axis - 1))
    changes = [base | {name: np.where(mask, other[name], base[name])} for mask in (late, ~late)]
    plain, after_late, after_early = (original.run([*before, hop], shapes)[-1] for hop in (base, *changes))
    found = {}
    for output, values in plain.items():
        for candidate, size in enumerate(np.shape(values)):
            cut, rest = divmod(size * (length // 2), length)
            by_late, by_early = (
                np.moveaxis(~np.isclose(x[output], values, 1e-6, 0, True), candidate, 0)
                for x in (after_late, after_early)
            )
            if cut and not rest and not by_late[:cut].any() and by_late[cut:].any() and by_early[cut:].any():
                found[output] = candidate
    return found


def _unit_axes(shape: Shape) -> list[int]:
    """Those of length 1, but for the batch."""
    return [axis for axis, size in enumerate(shape) if axis and size == 1]


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _likely_axis(model: onnx.ModelProto, name: str, shape: Shape, is_audio: bool) -> int:
    """With no evidence, a call is one frame if its shape has room for that, or else a block of samples."""
    units, long = _unit_axes(shape), _long_axes(shape)
    if len(long) == 1 and (is_audio or not units):
        return long[0]
    if units or not long:
        return units[-1] if units else 0
    for node in model.graph.node:
        if node.op_type == "Concat" and name in node.input[1:]:  # behind a cache
            return int(Node.from_proto(node).attrs["axis"]) % len(shape)
    log.warning("axis %d of %r %s is taken for time; if it is not, give --time-axis", long[0], name, list(shape))
    return long[0]


def _matching_axis(shape: Shape, main: Shape, axis: int) -> int:
    """The time axis of another signal, given that of the main input."""
    alike = [
        other for other in (_unit_axes(shape) if main[axis] == 1 else range(len(shape))) if shape[other] == main[axis]
    ]
    if len(shape) == len(main) and (shape[axis] == main[axis] or not alike or _long_axes(shape) == [axis]):
        return axis
    return (alike or _unit_axes(shape) or _long_axes(shape) or [0])[-1 if alike or _unit_axes(shape) else 0]
