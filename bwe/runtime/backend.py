"""What a backend provides: shared weights, and sessions that advance one caller's state by a hop."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

import numpy as np

from bwe.contract import Contract


class Session(Protocol):
    """One caller's state. `inputs` and `outputs` are fixed host buffers, by signal name, in the graph's shapes."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]

    def step(self) -> None:
        """Read `inputs`, advance one hop, and return once `outputs` is filled."""

    def reset(self) -> None:
        """Return to the initial state."""


class Backend(Protocol):
    """A loaded step graph, shareable between threads."""

    name: str
    contract: Contract

    def session(self) -> Session: ...

    def close(self) -> None: ...


@runtime_checkable
class Slots(Protocol):
    """Several callers' states, which lie along axis 0 of every signal. A session of a batched graph is one."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]

    def step_slots(self, active: np.ndarray) -> None:
        """Like a session's `step`, but the slots where the boolean `[streams]` array is false keep their state."""

    def reset_slot(self, slot: int) -> None:
        """Return one slot to the initial state."""
