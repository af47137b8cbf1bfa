"""One caller's way through a model: buffering, delay, flush and latency statistics, over any backend."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter_ns
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray, vdot

from bwe.contract import SIDE_INFO, Contract
from bwe.errors import BweError
from bwe.runtime.backend import Session
from bwe.runtime.ports import Port, Ports, unwrap
from bwe.runtime.side_info import SideInfo
from bwe.runtime.stats import LatencyStats

_NOTHING: Mapping[str, Any] = {}
_FLOAT32, _INT16 = np.dtype(np.float32), np.dtype(np.int16)
# As arrays, which NumPy need not convert on every hop.
_LEVELS, _PER_LEVEL, _LOWEST, _HIGHEST = (np.array(x, np.float32) for x in (32768, 1 / 32768, -1, 32767 / 32768))


def refuse_closed(*_: object) -> NoReturn:
    raise BweError("the model is closed")


class Stream:
    """The state of one signal. Use it from one thread at a time; a refused call leaves it as it was.

    Audio is 1-D float32, float64 or int16, and comes back as float32. A graph with several inputs takes a mapping by
    name, and one with several outputs returns a dict.
    """

    def __init__(self, contract: Contract, session: Session, budget_ms: float | None) -> None:
        self.stats = LatencyStats(budget_ms)
        self._record = self.stats.record
        self._weights = contract.weights
        self._session, self._advance = session, session.step
        self._ports = ports = Ports(contract, session)
        self._timed = {name: port for name, port in ports.inputs.items() if port.axis is not None}
        self._begin()

        # All that the short path of `step` touches. It serves one float signal in, with or without a code, and one out.
        self._input = ports.main.buffer
        self._output = (output := next(iter(ports.outputs.values()))).buffer
        side = self._timed.get(SIDE_INFO)
        self._code = side if side and side.range and side.buffer.size == 1 else None
        short = len(self._timed) == 1 + bool(self._code) and len(ports.outputs) == 1 and not ports.main.range
        self._short_shape = self._input.shape if short and self._input.dtype == _FLOAT32 else None
        self._safe_energy = ports.main.safe_energy
        # Generated C checks the samples itself, in a tenth of NumPy's time.
        guarded = getattr(session, "guarded_step", None)
        self._advance_if_sound: Callable[[], int] = (
            guarded(ports.main.name, ports.main.peak)
            if guarded
            else partial(_step_if_sound, session.step, self._input, self._safe_energy)
        )
        plain = self._short_shape and not self._code and self._input.ndim == self._output.ndim == 1 and output.axis == 0
        self._straight_from = output.delay / output.hop if plain else math.inf  # the first hop that is past the delay

    def _begin(self) -> None:
        self._hops = 0
        self._pending = {name: port.time_first(port.buffer)[:0].copy() for name, port in self._timed.items()}
        self._holding = False
        self._codes_name = SIDE_INFO

    @property
    def added_db(self) -> float:
        """How far what the model adds is turned up or down, from the next hop on. It outlasts `flush` and `reset`."""
        return self._ports.control().buffer.item()

    @added_db.setter
    def added_db(self, value: float) -> None:
        port = self._ports.control()
        port.buffer[...] = port.check(value, one_hop=True)

    def hop_types(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and type that `step` takes for each input."""
        return {name: (port.buffer.shape, port.dtype) for name, port in self._ports.inputs.items()}

    def step(self, hop: Any, side_info: Any = None, out: Any = None, stream: Any = None) -> Any:
        """Exactly one hop in and one hop out, late by the model's `delay_samples`.

        The result goes to `out` if given, which for audio may be int16, and then saturates.
        On TensorRT, `hop` and `out` may be device arrays on the CUDA `stream`.
        """
        start = perf_counter_ns()
        if short := (
            type(hop) is ndarray
            and hop.shape == self._short_shape
            and ((floats := hop.dtype is _FLOAT32) or hop.dtype is _INT16)
            and (out is None or (type(out) is ndarray and _can_hold(out, self._output)))
            and not self._holding
            and (side_info is None if self._code is None else _take_code(self._code, side_info))
        ):
            self._input[...] = hop
            if not floats:
                self._input *= _PER_LEVEL
        if short and self._advance_if_sound():
            if out is None:
                out = self._output.copy()
            else:
                _fill(out, self._output)
        elif out is None and side_info is None and not self._holding and self._ports.take_plain(hop):
            self._advance()
            out = unwrap({name: port.buffer.copy() for name, port in self._ports.outputs.items()})
        else:
            out = self._step_checked(hop, side_info, out, stream)
        self._hops += 1
        self._record(perf_counter_ns() - start)
        return out

    def _step_checked(self, hop: Any, side_info: Any, out: Any, stream: Any) -> Any:
        if self._holding:
            raise BweError("step cannot overtake the input that process still holds; call flush or reset first")
        ports = self._ports
        given = ports.by_name(hop, side_info)
        ports.require_all(given)
        targets = {} if out is None else out if isinstance(out, Mapping) else {next(iter(ports.outputs)): out}
        device_inputs, device_targets = _on_device(given), _on_device(targets)
        inputs = {name: ports.inputs[name].check(given[name], one_hop=True) for name in given.keys() - device_inputs}
        for name in targets.keys() - device_targets:
            target, port = targets[name], ports.outputs.get(name)
            if port is None:
                raise BweError(f"out names {name}, and the outputs are {', '.join(ports.outputs)}")
            if not (isinstance(target, ndarray) and _can_hold(target, port.buffer)):
                wanted = f"{port.dtype} {list(port.buffer.shape)}" + " or int16" * (port.dtype == _FLOAT32)
                raise BweError(f"out must be {wanted}, and writeable, for {name}")
        step_device = getattr(self._session, "step_device", None)
        if (device_inputs or device_targets) and not step_device:
            raise BweError("device arrays need the tensorrt backend")

        for name, array in inputs.items():
            ports.inputs[name].buffer[...] = array
        if step_device and (device_inputs or device_targets):
            step_device(device_inputs, device_targets, stream)
        else:
            self._advance()
        for name in targets.keys() - device_targets:
            _fill(targets[name], ports.outputs[name].buffer)
        return unwrap(
            {name: targets[name] if name in targets else port.buffer.copy() for name, port in ports.outputs.items()}
        )

    def process(self, chunk: Any, side_info: Any = None) -> Any:
        """Take any length of input and return the output that is ready, aligned with the input.

        `side_info` is any number of further codes, or a side-information file. Codes may run ahead of the audio; audio
        waits for codes that are a few hops late.
        """
        if side_info is None and self._passes_straight(chunk):
            hops = chunk.reshape(-1, len(self._input))
            out = np.empty((len(hops), len(self._output)), self._output.dtype)
            for index in range(len(hops)):
                start = perf_counter_ns()
                self._input[...] = hops[index]
                self._advance()
                out[index] = self._output
                self._record(perf_counter_ns() - start)
            self._hops += len(hops)
            return out.ravel()
        return self._feed(self._ports.by_name(chunk, side_info), final=False)

    def _passes_straight(self, chunk: Any) -> bool:
        """Whether this is whole hops of sound audio, with nothing to hold back or drop, as a call's frames are."""
        return (
            self._hops >= self._straight_from
            and not self._holding
            and type(chunk) is ndarray
            and chunk.dtype is _FLOAT32
            and chunk.ndim == 1
            and not len(chunk) % len(self._input)
            and bool(vdot(chunk, chunk) < self._safe_energy)
        )

    def flush(self, chunk: Any = _NOTHING, side_info: Any = None) -> Any:
        """Take the last input, if any, and return the rest of the output. The stream can then start a new signal."""
        return self._feed(self._ports.by_name(chunk, side_info), final=True)

    def reset(self) -> None:
        """Forget the signal so far, and the statistics."""
        self._restart()
        self.stats.clear()

    def _restart(self) -> None:
        self._session.reset()
        for port in self._ports.inputs.values():
            if port.axis is not None or not port.range:  # a control keeps its setting
                port.buffer.fill(0)
        self._begin()

    def _close(self) -> None:
        self._advance = self._advance_if_sound = refuse_closed

    def _feed(self, given: dict[str, Any], *, final: bool) -> Any:
        ports, main = self._ports, self._ports.main
        codes_name = self._codes_name
        if isinstance(side := given.get(SIDE_INFO), (str, os.PathLike, SideInfo)):
            side = side if isinstance(side, SideInfo) else SideInfo.read(os.fspath(side))
            given[SIDE_INFO], codes_name = side.codes_for(self._weights), side.name
        arrays = {name: ports.inputs[name].check(value, one_hop=False) for name, value in given.items()}
        queues = dict(self._pending)
        for name in arrays.keys() & queues.keys():
            new = ports.inputs[name].time_first(arrays[name])
            queues[name] = np.concatenate([queues[name], new]) if len(queues[name]) else new
        self._check_lengths(queues, codes_name, final)

        # Nothing is refused from here on.
        self._codes_name = codes_name
        for name in arrays.keys() - queues.keys():
            ports.inputs[name].buffer[...] = arrays[name]
        whole = min(len(queue) // self._timed[name].hop for name, queue in queues.items())
        first = self._hops
        steps = first * main.hop + len(queues[main.name]) if final else (first + whole) * main.hop
        # Where each output ends, counted as the graph emits it, delay included.
        ends = {
            name: -(-steps * port.hop // main.hop) + (port.delay if final and steps else 0)
            for name, port in ports.outputs.items()
            if port.axis is not None
        }
        hops = max(-(-end // ports.outputs[name].hop) for name, end in ends.items()) - first
        raw = {}
        for name in ends:
            port = ports.outputs[name]
            raw[name] = np.empty((hops * port.hop, *port.time_first(port.buffer).shape[1:]), port.dtype)

        self._run(queues, raw, 0, whole)
        rest = {name: queue[whole * self._timed[name].hop :] for name, queue in queues.items()}
        if final:
            self._run(self._padded(rest, hops - whole), raw, whole, hops - whole)
        else:
            self._pending = {name: queue.copy() if name in arrays else queue for name, queue in rest.items()}
            self._holding = any(map(len, rest.values()))

        outputs = {}
        for name, port in ports.outputs.items():
            offset = first * port.hop
            outputs[name] = (
                port.time_first(raw[name][max(port.delay - offset, 0) : ends[name] - offset])
                if name in raw
                else port.buffer.copy()
            )
        if final:
            self._restart()
        return unwrap(outputs)

    def _check_lengths(self, queues: dict[str, ndarray], codes_name: str, final: bool) -> None:
        """Refuse inputs that cannot be of one signal, so that no queue grows without limit for want of another."""
        main = self._ports.main
        needed = self._hops - (-len(queues[main.name]) // main.hop)
        for name, port in self._timed.items():
            held = self._hops - (-len(queues[name]) // port.hop)
            slack = -(-port.slack // port.hop) if held or not final else 0
            if needed - held <= slack and not (final and held - needed > slack):
                continue
            if port.lost is None:
                raise BweError(f"{name} covers {held} hops and {main.name} {needed}; they must be equally long")
            if not held:
                raise BweError("a guided model needs side information: give side_info=, or --side-info from bwe-encode")
            raise BweError(
                f"{codes_name} is for audio of another length: it has codes for {held} hops,"
                f" and this audio has {'' if final else 'at least '}{needed}"
            )

    def _padded(self, rest: dict[str, ndarray], hops: int) -> dict[str, ndarray]:
        """The last `hops` hops of input: what is left, lost codes under audio that has none, then zeros."""
        main = self._ports.main
        audible = -(-len(rest[main.name]) // main.hop)
        padded = {}
        for name, queue in rest.items():
            hop, lost = self._timed[name].hop, self._timed[name].lost
            padded[name] = np.zeros((hops * hop, *queue.shape[1:]), queue.dtype)
            padded[name][: audible * hop] = lost or 0
            queue = queue[: audible * hop]
            padded[name][: len(queue)] = queue
        return padded

    def _run(self, queues: dict[str, ndarray], raw: dict[str, ndarray], at: int, hops: int) -> None:
        """Advance over the first `hops` hops of `queues`, and fill `raw` from its hop `at`."""
        if not hops:
            return

        def by_hop(ports: Mapping[str, Any], arrays: dict[str, ndarray], first: int) -> list[tuple[ndarray, ndarray]]:
            pairs = []
            for name, array in arrays.items():
                buffer = ports[name].time_first(ports[name].buffer)
                span = array[first * len(buffer) : (first + hops) * len(buffer)]
                pairs.append((buffer, span.reshape(hops, *buffer.shape)))
            return pairs

        sources, targets = by_hop(self._timed, queues, 0), by_hop(self._ports.outputs, raw, at)
        for index in range(hops):
            start = perf_counter_ns()
            for buffer, source in sources:
                buffer[...] = source[index]
            self._advance()
            for buffer, target in targets:
                target[index] = buffer
            self._record(perf_counter_ns() - start)
        self._hops += hops


def _step_if_sound(step: Callable[[], None], samples: ndarray, safe_energy: float) -> bool:
    if sound := bool(vdot(samples, samples) < safe_energy):  # false for NaN and infinity too
        step()
    return sound


def _take_code(port: Port, code: Any) -> bool:
    if isinstance(code, (ndarray, np.generic)) and code.size == 1:
        code = code.item()
    if fits := type(code) is int and bool(port.range and (port.range[0] <= code <= port.range[1] or code == port.lost)):
        port.buffer[0] = code
    return fits


def _can_hold(target: ndarray, output: ndarray) -> bool:
    fits = target.dtype == output.dtype or (target.dtype == _INT16 and output.dtype == _FLOAT32)
    return fits and target.shape == output.shape and target.flags.writeable


def _fill(target: ndarray, output: ndarray) -> None:
    if target.dtype != output.dtype:
        output = np.maximum(output, _LOWEST)
        np.minimum(output, _HIGHEST, out=output)
        np.rint(np.multiply(output, _LEVELS, output), output)
    target[...] = output


def _on_device(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if hasattr(array, "__cuda_array_interface__")}
