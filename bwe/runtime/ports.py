"""How callers' arrays map onto a step graph's signals, and the checks that guard its state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bwe.contract import ADDED_DB, METADATA_KEY, SIDE_INFO, Contract, Signal
from bwe.errors import BweError
from bwe.runtime.backend import Session

MAX_AUDIO_PEAK = 1e5  # full scale is 1; far beyond this, powers overflow inside a model


def as_array(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise BweError(f"{name} is not an array: {error}") from error


def as_float(value: Any, name: str, limit: float) -> np.ndarray:
    """`value` as floats within `limit`, with the full scale of int16 at 1."""
    array = as_array(value, name)
    if array.dtype.kind == "i" and array.dtype.itemsize == 2:
        return array * np.float32(1 / 32768)
    if array.dtype.kind != "f":
        raise BweError(f"{name} must be float32, float64 or int16, not {array.dtype}")
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    if not np.isfinite(peak):
        raise BweError(f"{name} holds NaN or infinity")
    if peak > limit:
        raise BweError(f"{name} reaches {peak:.3g}, beyond the limit of {limit:.3g}")
    return array


def in_range(value: Any, name: str, limits: Sequence[float], lost: int | None = None) -> np.ndarray:
    array, (low, high) = as_array(value, name), limits
    if array.dtype.kind not in "iufb" or not np.all((low <= array) & (array <= high) | (array == lost)):
        raise BweError(f"{name} is from {low} to {high}" + f", or {lost} for a lost code" * (lost is not None))
    return array


class Port:
    """One signal of one stream. Callers see it as 1-D when time is its only axis longer than 1."""

    def __init__(self, name: str, signal: Signal, buffer: np.ndarray) -> None:
        self.name, self.hop, self.delay, self.axis = name, signal.hop, signal.delay, signal.axis
        self.dtype, self.range, self.lost, self.slack = buffer.dtype, signal.range, signal.lost, signal.slack
        self.peak = MAX_AUDIO_PEAK if signal.rate else float(np.finfo(np.float32).max)
        self.safe_energy = min(self.peak**2, 1e30)  # a smaller sum of squares proves every value within the peak
        self.graph_shape = buffer.shape
        if self.axis is not None and buffer.size == self.hop:
            self.axis, buffer = 0, buffer.reshape(-1)
        self.buffer = buffer

    def convert(self, value: Any) -> np.ndarray:
        """`value` in this signal's type, or a refusal if it holds anything that must not reach the state."""
        if self.dtype.kind == "f" and not self.range:
            return as_float(value, self.name, self.peak).astype(self.dtype, copy=False)
        array = as_array(value, self.name)
        if array.size and self.dtype.kind != "f" and array.dtype.kind not in "iub":
            raise BweError(f"{self.name} must be integers, not {array.dtype}")
        return (in_range(array, self.name, self.range, self.lost) if self.range else array).astype(self.dtype)

    def check(self, value: Any, *, one_hop: bool) -> np.ndarray:
        """`convert`, for exactly one hop or for any length of time."""
        array, shape = self.convert(value), self.buffer.shape
        if array.shape == self.graph_shape or (array.ndim == 0 and self.buffer.size == 1):
            return array.reshape(shape)
        wanted = ["any" if axis == self.axis and not one_hop else size for axis, size in enumerate(shape)]
        if array.ndim != len(shape) or any(
            size not in ("any", given) for size, given in zip(wanted, array.shape, strict=True)
        ):
            advice = "; give each channel a stream of its own" if (array.ndim, len(shape)) == (2, 1) else ""
            raise BweError(f"{self.name} has shape {list(array.shape)}, not [{', '.join(map(str, wanted))}]{advice}")
        return array

    def time_first(self, array: np.ndarray) -> np.ndarray:
        """Exchange the time axis with the first, which also undoes itself."""
        return array.swapaxes(0, self.axis) if self.axis else array


class Ports:
    """The signals of a session, or of one `slot` of a batched session."""

    def __init__(self, contract: Contract, session: Session, slot: int | None = None) -> None:
        for signals, buffers in ((contract.inputs, session.inputs), (contract.outputs, session.outputs)):
            check_shapes(signals, {name: buffer.shape for name, buffer in buffers.items()}, contract.streams)
        rows = ... if slot is None else slice(slot, slot + 1)
        self.inputs = {name: Port(name, signal, session.inputs[name][rows]) for name, signal in contract.inputs.items()}
        self.outputs = {
            name: Port(name, signal, session.outputs[name][rows]) for name, signal in contract.outputs.items()
        }
        self.main = self.inputs[main_signal(contract.inputs)]
        self._model = contract.name
        self._timed = {name for name, port in self.inputs.items() if port.axis is not None}
        self._plain = {name: port for name, port in self.inputs.items() if port.dtype == np.float32 and not port.range}

    def take_plain(self, signal: Any) -> bool:
        """Fill the inputs at once if `signal` is a whole hop of sound float32 arrays; otherwise touch nothing."""
        given = signal if type(signal) is dict else {self.main.name: signal}
        if not self._timed <= given.keys() <= self._plain.keys():
            return False
        for name, array in given.items():
            port = self._plain[name]
            fits = type(array) is np.ndarray and array.dtype is port.dtype and array.shape == port.buffer.shape
            if not (fits and np.vdot(array, array) < port.safe_energy):
                return False
        for name, array in given.items():
            self._plain[name].buffer[...] = array
        return True

    def by_name(self, signal: Any, side_info: Any) -> dict[str, Any]:
        """A call's arguments by input name. `signal` is the first time input, or a mapping of inputs."""
        given = dict(signal) if isinstance(signal, Mapping) else {self.main.name: signal}
        if side_info is not None:
            given[SIDE_INFO] = side_info
        for name in given.keys() - self.inputs.keys():
            raise BweError(f"{self._model} takes no {name}; its inputs are {', '.join(self.inputs)}")
        return given

    def control(self) -> Port:
        if ADDED_DB not in self.inputs:
            raise BweError(f"{self._model} has no control for the added level; fullband has")
        return self.inputs[ADDED_DB]

    def require_all(self, given: Mapping[str, Any]) -> None:
        """Refuse a hop that lacks a time input. An input without time keeps its last value, at first zeros."""
        for name, port in self.inputs.items():
            if port.axis is not None and name not in given:
                advice = "" if port.lost is None else f", with {port.lost} for a lost code"
                raise BweError(f"{self._model} needs {name} on every hop{advice}")


def check_shapes(signals: Mapping[str, Signal], shapes: Mapping[str, tuple[int, ...]], streams: int) -> None:
    """Refuse a graph whose inputs, or outputs, are not those of its contract."""
    for name in signals.keys() | shapes.keys():
        signal, shape = signals.get(name), shapes.get(name)
        if (
            signal is None
            or shape is None
            or (signal.axis is not None and shape[signal.axis :][:1] != (signal.hop,))
            or (streams != 1 and shape[:1] != (streams,))
        ):
            raise BweError(f"{name} does not match the graph's {METADATA_KEY} metadata; export the model again")


def main_signal(signals: Mapping[str, Signal]) -> str:
    """The name of the first signal that runs in time."""
    for name, signal in signals.items():
        if signal.axis is not None:
            return name
    raise BweError(f"the graph's {METADATA_KEY} metadata names no signal with a time axis; export the model again")


def unwrap(outputs: dict[str, np.ndarray]) -> Any:
    """What a call returns: the array itself from a graph with one output, else the arrays by name."""
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs
