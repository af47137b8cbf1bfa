"""Many independent streams that advance together, one hop a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from bwe.errors import BweError
from bwe.runtime.backend import Session, Slots
from bwe.runtime.ports import Ports, as_array, unwrap
from bwe.runtime.stats import LatencyStats
from bwe.runtime.stream import refuse_closed

MAX_STREAMS = 1024


class SessionGroup:
    """Single-stream sessions, stepped in turn, in the shape of one batched session."""

    def __init__(self, sessions: Sequence[Session]) -> None:
        self._sessions = sessions
        self.inputs = {name: np.stack([array] * len(sessions)) for name, array in sessions[0].inputs.items()}
        self.outputs = {name: np.stack([array] * len(sessions)) for name, array in sessions[0].outputs.items()}

    def step_slots(self, active: np.ndarray) -> None:
        for slot in np.flatnonzero(active).tolist():
            session = self._sessions[slot]
            for name, array in self.inputs.items():
                session.inputs[name][...] = array[slot]
            session.step()
            for name, array in self.outputs.items():
                array[slot] = session.outputs[name]

    def reset_slot(self, slot: int) -> None:
        self._sessions[slot].reset()


class Batch:
    """`size` slots that join, leave and reset independently. Each gives what a `Stream` of its own would."""

    def __init__(self, session: Slots, ports: Ports, size: int, budget_ms: float | None) -> None:
        self.size = size
        self.stats = LatencyStats(budget_ms)
        self._session, self._ports = session, ports
        self._advance: Callable[[np.ndarray], None] = session.step_slots
        self._inputs = {
            name: session.inputs[name].reshape(size, *_row(port.buffer)) for name, port in ports.inputs.items()
        }
        self._outputs = {
            name: session.outputs[name].reshape(size, *_row(port.buffer)) for name, port in ports.outputs.items()
        }
        # A step of plain float audio for every slot takes a short path, as the checks cost several slots' hops.
        self._all, self._main = np.ones(size, bool), self._inputs[ports.main.name]
        timed = [port for port in ports.inputs.values() if port.axis is not None]
        short = len(timed) == 1 and self._main.dtype == np.float32 and not ports.main.range
        self._short_type = (self._main.shape, self._main.dtype) if short else None
        self._safe_energy = ports.main.safe_energy

    def hop_types(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and type that `step` takes for each input."""
        return {name: (array.shape, array.dtype) for name, array in self._inputs.items()}

    def step(self, hops: Any, active: Any = None, side_info: Any = None) -> Any:
        """`[size, hop]` in and `[size, output hop]` out, with one code a slot in `side_info`.

        `active` is `[size]` booleans, by default all true. An idle slot keeps its state, and its row is ignored on
        the way in and zero on the way out.
        """
        start = perf_counter_ns()
        mask = self._all if active is None else np.asarray(active)
        if mask.shape != (self.size,) or mask.dtype != bool:
            raise BweError(f"active must be {self.size} booleans, not {mask.dtype} {list(mask.shape)}")
        whole = active is None or mask.all()
        if (
            whole
            and side_info is None
            and type(hops) is np.ndarray
            and (hops.shape, hops.dtype) == self._short_type
            and np.vdot(hops, hops) < self._safe_energy  # false for NaN and infinity too
        ):
            self._main[...] = hops
        else:
            self._take(self._ports.by_name(hops, side_info), slice(None) if whole else mask)
        self._advance(mask)
        outputs = {name: array.copy() if whole else _only(array, mask) for name, array in self._outputs.items()}
        self.stats.record(perf_counter_ns() - start)
        return unwrap(outputs)

    def _take(self, given: dict[str, Any], slots: slice | np.ndarray) -> None:
        """Check these slots' rows of every input, and only then store them."""
        self._ports.require_all(given)
        rows = {}
        for name, value in given.items():
            array, shape = as_array(value, name), self._inputs[name].shape
            if shape not in (array.shape, (*array.shape, 1)):
                raise BweError(f"{name} has shape {list(array.shape)}, not {list(shape)}")
            rows[name] = self._ports.inputs[name].convert(array.reshape(shape)[slots])
        for name, array in rows.items():
            self._inputs[name][slots] = array

    def reset(self, slot: int | None = None) -> None:
        """Return one slot, or all of them, to the initial state."""
        if slot is not None and slot not in range(self.size):
            raise BweError(f"slot {slot} does not exist; this batch has slots 0 to {self.size - 1}")
        for index in range(self.size) if slot is None else [int(slot)]:
            self._session.reset_slot(index)
            for array in self._inputs.values():
                array[index] = 0

    def _close(self) -> None:
        self._advance = refuse_closed


def _only(rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
    result = np.zeros(rows.shape, rows.dtype)
    result[mask] = rows[mask]
    return result


def _row(buffer: np.ndarray) -> tuple[int, ...]:
    """One slot's shape: that of a single stream, less its batch axis."""
    return buffer.shape[1:] if buffer.ndim > 1 and len(buffer) == 1 else buffer.shape
