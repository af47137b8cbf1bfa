"""A loaded model: weights that any number of streams and threads share."""

from __future__ import annotations

from collections.abc import Callable
from threading import Lock
from typing import Any, Self
from weakref import WeakSet

import numpy as np

from bwe.contract import ADDED_DB, SIDE_INFO
from bwe.errors import BweError
from bwe.runtime.backend import Backend, Slots
from bwe.runtime.batch import MAX_STREAMS, Batch, SessionGroup
from bwe.runtime.native import NativeBackend
from bwe.runtime.ports import Ports
from bwe.runtime.route import ends
from bwe.runtime.stream import Stream, refuse_closed

# Loads the same model with (steps a hop or None, streams), or is None for a file that cannot be exported again.
Variant = Callable[[int | None, int], Backend]

BULK_MS = 160  # input that one call takes when only throughput matters
NATIVE_BULK_BELOW_MS = 20  # generated C gains only by reading its weights less often, which such a hop does already
BULK_FROM_SECONDS = 120  # a shorter signal would not repay compiling the longer hop


class Model:
    """What `bwe.load` returns. `hop_samples` counts at the input rate, and `delay_samples` at the output rate.

    It pickles as its `request`, which loads it again, so streams and batches do not go with it.
    """

    def __init__(
        self, backend: Backend, variant: Variant | None = None, request: Callable[[], Model] | None = None
    ) -> None:
        self.request = request
        self.contract = contract = backend.contract
        self.name, self.precision, self.backend = contract.name, contract.precision, backend.name
        self._ports = Ports(contract, backend.session(), 0 if contract.streams != 1 else None)
        source, result = ends(contract)
        self.input_rate, self.output_rate = source.rate, result.rate
        self.hop_samples, self.output_hop_samples, self.delay_samples = source.hop, result.hop, result.delay
        self.guided, self.has_added_db = SIDE_INFO in contract.inputs, ADDED_DB in contract.inputs
        self._backend, self._variant = backend, variant
        self._variants: dict[tuple[int | None, int], Backend] = {}
        self._users: WeakSet[Stream | Batch] = WeakSet()
        self._lock = Lock()
        self._closed = False

    @property
    def hop_ms(self) -> float | None:
        return 1000 * self.hop_samples / self.input_rate if self.input_rate else None

    @property
    def delay_ms(self) -> float | None:
        """The algorithmic delay beyond the hop."""
        return self.hop_ms and self.hop_ms * self.delay_samples / self.output_hop_samples

    @property
    def plays_audio(self) -> bool:
        """Whether one channel of audio at a known rate goes in and one comes out."""
        ports = self._ports
        timed = [port for port in ports.inputs.values() if port.axis is not None and port.lost is None]
        return (
            bool(self.input_rate and self.output_rate)
            and len(timed) == len(ports.outputs) == 1
            and all(port.buffer.ndim == 1 and port.dtype.kind == "f" for port in (*timed, *ports.outputs.values()))
        )

    def describe(self) -> dict[str, Any]:
        """What a report says of the model."""
        names = {"model": self.name, "backend": self.backend, "precision": self.precision}
        return names | {"hop_ms": self.hop_ms, "delay_ms": self.delay_ms}

    def stream(self, budget_ms: float | None = None, *, throughput: bool = False, added_db: float = 0) -> Stream:
        """A new stream, whose statistics count the hops slower than `budget_ms` (by default, than real time).

        With `throughput`, it takes several of the model's hops a call where it can, and is meant for `process`.
        """
        if self.contract.streams > 1:
            raise BweError(f"{self.name} was exported for {self.contract.streams} streams; drive it with model.batch()")
        hop_ms = self.hop_ms or BULK_MS
        gains = not self.guided and (self.backend != "native" or hop_ms < NATIVE_BULK_BELOW_MS)
        hops = int(BULK_MS // hop_ms) if throughput and gains else 1
        with self._lock:
            backend = self._backend_for(hops * self.hop_samples if hops > 1 else None, 1)
            stream = Stream(backend.contract, backend.session(), budget_ms or self.hop_ms)
            self._users.add(stream)
        if added_db:
            stream.added_db = added_db
        return stream

    def extend(self, audio: Any, side_info: Any = None, *, added_db: float = 0) -> Any:
        """The output for a whole signal: aligned with it, and exactly as long in time."""
        samples = audio.size if isinstance(audio, np.ndarray) else 0
        long = bool(self.input_rate and samples >= BULK_FROM_SECONDS * self.input_rate)
        return self.stream(throughput=long, added_db=added_db).flush(audio, side_info)

    def batch(self, size: int | None = None, budget_ms: float | None = None) -> Batch:
        """`size` streams that advance in one call. A graph exported with `--streams` has its size already."""
        exported = self.contract.streams
        size = exported if size is None else size
        if not isinstance(size, (int, np.integer)) or not 1 <= size <= MAX_STREAMS:
            raise BweError(f"a batch holds from 1 to {MAX_STREAMS} streams, not {size}")
        if exported not in (1, size):
            raise BweError(f"{self.name} was exported for {exported} streams, not {size}")
        with self._lock:
            batch = Batch(self._slots(int(size)), self._ports, size, budget_ms or self.hop_ms)
            self._users.add(batch)
        return batch

    def _slots(self, size: int) -> Slots:
        backend = self._backend_for(None, 1)
        if isinstance(backend, NativeBackend):
            return backend.slots(size)
        backend = self._backend_for(None, size)
        session = backend.session()
        if backend.contract.streams > 1 and isinstance(session, Slots):
            return session
        return SessionGroup([session, *(backend.session() for _ in range(size - 1))])

    def _backend_for(self, hop: int | None, streams: int) -> Backend:
        if self._closed:
            refuse_closed()
        if self._variant is None or (hop, streams) == (None, 1):
            return self._backend
        if (hop, streams) not in self._variants:
            self._variants[hop, streams] = self._variant(hop, streams)
        return self._variants[hop, streams]

    def close(self) -> None:
        """Free the weights and any device memory. The model's streams refuse further hops."""
        with self._lock:
            if not self._closed:
                self._closed = True
                for user in self._users:
                    user._close()
                for backend in (self._backend, *self._variants.values()):
                    backend.close()
                del self._backend, self._variants

    def __reduce__(self) -> tuple[Callable[[], Model], tuple[()]]:
        if self.request is None:
            raise BweError(f"{self.name} did not come from bwe.load, so it cannot be pickled")
        return self.request, ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{self.name}, {self.precision} on {self.backend}"
