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
from bwe.export.adoption.original import Original
from bwe.export.adoption.pairing import free_axes
from bwe.export.check import snr_db
from bwe.graph.editable import Node, Shape

_SAME_DB = 60
_LONGEST_GUESS = 4096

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
    dims = original.dims
    if unknown := {*axes, *other_steps} - {"", *original.inputs, *original.outputs}:
        signals = ", ".join(map(repr, (*original.inputs, *original.outputs)))
        raise BweError(f"the graph has no signal {min(unknown)!r}; beside its caches it has {signals}")
    ranked = [name for name in original.inputs if dims[name]]
    if not ranked:
        raise BweError("no input has an axis for time; export the model with one, even if it has length 1")
    main = min(ranked, key=lambda name: np.prod(original.shape(name)) == 1 and not free_axes(dims[name]))
    known = {name: _within(name, axes[name], len(dims[name])) for name in original.inputs if name in axes}
    for name in ranked:
        if name not in known and "" in axes and (name == main or len(dims[name]) == len(dims[main])):
            known[name] = _within(name, axes[""], len(dims[name]))
        elif name not in known and (axis := _free_time_axis(original, name)) is not None:
            known[name] = axis

    def shapes_at(length: int) -> dict[str, Shape]:
        sizes = {name: {axis: other_steps.get(name, length)} for name, axis in known.items()}
        return original.settled({name: original.shape(name, sizes.get(name)) for name in original.inputs})

    if main in known and known[main] not in free_axes(dims[main]):
        steps = original.shape(main)[known[main]]
    elif main in known and steps is None:
        strides = (
            max(Node.from_proto(node).attrs.get("strides", [1]))
            for node in model.graph.node
            if node.op_type != "ConvTranspose"
        )
        for length in sorted(x for x in set(accumulate(strides, operator.mul, initial=1)) if x <= _LONGEST_GUESS):
            with suppress(BweError):
                if _is_whole(original, known, shapes_at(length), shapes_at(2 * length)):
                    steps = length
                    break
        else:
            with suppress(BweError):
                shapes_at(1)
            raise BweError(
                f"the graph does not show how many steps of {main!r} a call takes; give --hop (hop= in Python), "
                "with the number that its authors use"
            )
    try:
        shapes = shapes_at(steps or 1)
    except BweError as error:
        if "state has one size" in str(error):
            raise
        tried = ", ".join(
            f"{name!r} {list(original.shape(name, {known.get(name, -1): other_steps.get(name, steps or 1)}))}"
            for name in dims
        )
        raise BweError(
            f"the graph does not run on {tried}: {error}. Give the --hop and --time-axis that it is made for, "
            "--input-hop for an input at another rate, and export each cache with every size fixed but the batch"
        ) from error

    (results,) = original.run(original.noise(shapes, 1), shapes)
    made = {name: np.shape(values) for name, values in results.items()}
    found: dict[str, int] = {}
    for axis in [known[main]] if main in known else reversed(range(len(shapes[main]))):
        if found := _causal_axes(original, shapes, main, axis):
            known[main] = axis
            break
    if main in known and known[main] in free_axes(dims[main]):
        with suppress(BweError):
            longer = shapes_at(2 * shapes[main][known[main]])
            for name, values in original.run(original.noise(longer, 1), longer)[0].items():
                if grown := [axis for axis, size in enumerate(made[name]) if np.shape(values)[axis] != size]:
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
