"""The offline graph's inputs: which axis is time, which is the batch, and test signals of any length."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from bwe.errors import BweError
from bwe.graph.editable import Shape

NO_TIME_AXIS = (
    "no input has a dynamic time axis, so the graph has a fixed length or already has state; export the offline model "
    "with one (dynamic_shapes or dynamic_axes in PyTorch, None in a TensorFlow signature), name the axis with "
    "--time-axis, or name each cache with --state IN=OUT"
)
_BATCH_NAME = re.compile(r".*batch.*|b|n|bs|bsz", re.IGNORECASE)
_TIME_NAME = re.compile(r".*(time|seq|len|frame|sample|step).*|t|s|l", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    """One input. Over `n` hops its time axis is `n * hop + extra` steps long.

    Inputs whose time axes have one name share a `clock`. `dims` has 1 on the time and batch axes.
    """

    name: str
    dtype: np.dtype
    dims: Shape
    axis: int | None
    batch: int | None
    clock: str
    guessed: bool = False  # which axis is time, since none has a telling name
    hop: int = 1
    extra: int = 0

    def shape(self, steps: int, streams: int) -> Shape:
        sizes = {self.axis: steps, self.batch: streams}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.dims))

    def noise(self, hops: int, streams: int, rng: np.random.Generator) -> np.ndarray:
        shape = self.shape(hops * self.hop + self.extra, streams)
        if self.dtype.kind == "f":
            return np.asarray(0.25 * rng.standard_normal(shape), self.dtype)
        return np.asarray(rng.integers(0, 2, shape), self.dtype)  # 0 and 1 are valid in any embedding table


def read_inputs(model: onnx.ModelProto, time_axes: Mapping[str, int], paced: Collection[str] = ()) -> list[Input]:
    """Describe the inputs. Time is the dynamic axis that is not the batch, unless `time_axes` says which.

    The inputs in `paced` were given hops of their own, so they and the first have time, whatever its name.
    """
    declared = {value.name: _dynamic_axes(value) for value in model.graph.input}
    if "" in time_axes:
        time_axes = dict.fromkeys(declared, time_axes[""]) | {name: axis for name, axis in time_axes.items() if name}
    if unknown := [name for name in time_axes if name not in declared]:
        raise BweError(f"the graph has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, declared))}")
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.input}
    for name, given in time_axes.items():
        if not -ranks[name] <= given < ranks[name]:
            raise BweError(f"input {name!r} has {ranks[name]} axes, so its time axis cannot be {given}")
    time_axes = {name: given % ranks[name] for name, given in time_axes.items()}
    batches = {name: _batch_axis(axes, time_axes.get(name)) for name, axes in declared.items() if len(axes) > 1}
    batch_labels = {declared[name][axis] for name, axis in batches.items() if axis is not None}
    inputs: list[Input] = []
    for value in model.graph.input:
        name, dynamic, tensor = value.name, declared[value.name], value.type.tensor_type
        dims = tuple(1 if axis in dynamic else dim.dim_value for axis, dim in enumerate(tensor.shape.dim))
        axis, batch = time_axes.get(name), batches.get(name)
        if len(dynamic) == 1:
            ((only, label),) = dynamic.items()
            leading = only == 0 and (axis is not None or bool(batches)) and not _TIME_NAME.fullmatch(label)
            is_first = bool(paced) and not inputs and label not in batch_labels and label.lower() == "n"
            is_time = only == axis or (axis is None and (name in paced or is_first))
            if not is_time and (label in batch_labels or _names_a_batch(dynamic, only) or leading):
                batch = only
        if axis is None:
            others = [other for other in dynamic if other != batch]
            if len(others) > 1:
                others = [other for other in others if _TIME_NAME.fullmatch(dynamic[other])] or others
            if len(others) > 1:
                raise BweError(f"input {name!r} has several dynamic axes; say which is time with --time-axis")
            axis = others[0] if others else None
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        clock = "" if axis is None else dynamic.get(axis, name)
        named = any(_BATCH_NAME.fullmatch(label) or _TIME_NAME.fullmatch(label) for label in dynamic.values())
        guessed = (
            list(dynamic) in ([0], [0, 1])
            and axis is not None
            and len(dims) > 2
            and not named
            and name not in time_axes
        )
        inputs.append(Input(name, dtype, dims, axis, batch, clock, guessed))
    if not any(spec.clock for spec in inputs):
        # A lone dynamic axis called N is time after all.
        inputs = [replace(s, axis=s.batch, batch=None, clock="N") if s.batch or s.dims == (1,) else s for s in inputs]
    if not any(spec.clock for spec in inputs):
        raise BweError(NO_TIME_AXIS)
    return inputs


def _dynamic_axes(value: onnx.ValueInfoProto) -> dict[int, str]:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        raise BweError(f"input {value.name!r} is not a tensor of known rank; export the model with input shapes")
    return {
        axis: dim.dim_param if dim.dim_param not in ("", "?") else f"{value.name}:{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
        if dim.dim_value <= 0
    }


def _names_a_batch(dynamic: dict[int, str], axis: int) -> bool:
    """N also counts samples or frames, so it is the batch only in front, or behind an axis that is named as time."""
    if dynamic[axis].lower() == "n":
        return axis == 0 or any(map(_TIME_NAME.fullmatch, dynamic.values()))
    return bool(_BATCH_NAME.fullmatch(dynamic[axis]))


def _batch_axis(dynamic: dict[int, str], time: int | None) -> int | None:
    candidates = [axis for axis in dynamic if axis != time]
    named = [axis for axis in candidates if _names_a_batch(dynamic, axis)]
    unnamed = [axis for axis in candidates if not _TIME_NAME.fullmatch(dynamic[axis])]
    return (named or unnamed or candidates)[0]
