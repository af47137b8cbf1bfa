"""One caller's stream on a GPU: state that never leaves the device, and one CUDA graph launch a hop."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from mmap import PAGESIZE
from typing import Any, Protocol

import numpy as np

from bwe.contract import Contract, next_state, state_pairs
from bwe.errors import BweError
from bwe.runtime.cuda import CudaError, Device, Packing, TensorType, array_address, stream_handle

log = logging.getLogger(__name__)

_WARM_UP_HOPS = 3  # a side: kernels load in the first, and those that capture themselves do so in a later one


class Kernels(Protocol):
    """The device work of one hop. If it `captures_itself` in a CUDA graph, it must not be captured again."""

    contract: Contract
    device: Device
    tensors: dict[str, TensorType]
    captures_itself: bool

    def bind(self, addresses: dict[str, int]) -> Callable[[int], None]:
        """A function that enqueues a hop over these addresses on a stream, or raises `CudaError`."""


class CudaSession:
    """Implements `Session` and `Slots`.

    A step may not write the state it reads, so the state has two sides that swap roles each hop. A captured graph
    freezes its addresses, so each side has its own binding and its own graph.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._device, self._call = kernels.device, kernels.device.call
        self._lock = threading.Lock()
        self._owned = ExitStack()
        self._release = weakref.finalize(self, _release, kernels.device, self._owned)
        self._side = 0
        self._idle = np.zeros(kernels.contract.streams, bool)
        try:
            with self._entered():
                self._prepare()
            self.reset()
        except BaseException:
            self.close()
            raise

    @property
    def captured(self) -> bool:
        """Whether a hop is one launch of this session's own graph."""
        return bool(self._graphs)

    def step(self) -> None:
        self.step_slots(None)

    def step_slots(self, active: np.ndarray | None) -> None:
        """Advance one hop. Slots that are False in `active` keep their state, and their outputs mean nothing."""
        with self._entered():
            self._park(active, self._stream)
            self._launch(self._stream, copies=not self._device.integrated)
            self._finish(self._stream)

    def step_device(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: Any = None) -> None:
        """Advance one hop between device arrays; a signal that is left out uses its host buffer.

        The hop follows the work on `stream`, or by default on the arrays' own streams, and is complete on return.
        """
        sources = self._addresses(inputs, self.inputs, writable=False)
        targets = self._addresses(outputs, self.outputs, writable=True)
        with self._entered():
            if stream is None:
                handle = self._stream
                # PyTorch names no stream, and works on the default one unless told otherwise.
                arrays = (*inputs.values(), *outputs.values())
                for producer in {array.__cuda_array_interface__.get("stream") or 0 for array in arrays}:
                    self._call("cuStreamSynchronize", producer)
            else:
                handle = stream_handle(stream)
            self._park(None, handle)
            for name, address in sources.items():
                self._copy(self._bound[name], address, self.inputs[name].nbytes, handle)
            self._launch(handle, copies=False)
            for name, address in targets.items():
                self._copy(address, self._bound[name], self.outputs[name].nbytes, handle)
            self._finish(handle)

    def reset(self) -> None:
        self._clear([(0, self._state.nbytes)])

    def reset_slot(self, slot: int) -> None:
        self._clear(self._rows(slot))

    def _clear(self, spans: list[tuple[int, int]]) -> None:
        with self._entered():
            for base in (self._sides[self._side], self._parked):
                for offset, nbytes in spans:
                    self._call("cuMemsetD8Async", base + offset, 0, nbytes, self._stream)
            self._call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        """Free everything on the device. The host buffers stay valid, as ordinary memory."""
        with self._lock:
            self._release()

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with self._lock:
            if not self._release.alive:
                raise BweError("the model is closed")
            with self._device.current():
                yield

    def _prepare(self) -> None:
        tensors, contract = self._kernels.tensors, self._kernels.contract
        stream = self._call("cuStreamCreate", int(self._device.driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._owned.callback(self._call, "cuStreamDestroy", stream)
        self._stream = int(stream)

        self._bound: dict[str, int] = {}
        self.inputs, self._upload = self._signal_buffers(Packing({name: tensors[name] for name in contract.inputs}))
        self.outputs, self._download = self._signal_buffers(Packing({name: tensors[name] for name in contract.outputs}))
        self._state = Packing({name: tensors[name] for name in state_pairs(tensors)})
        self._sides = [self._allocate(self._state.nbytes) for _ in range(2)]
        self._parked = self._allocate(self._state.nbytes)
        self._call("cuStreamSynchronize", self._stream)  # if binding fails, nothing is freed under queued work

        self._enqueue: list[Callable[[int], None]] = []
        self._owned.callback(self._enqueue.clear)  # bindings go before the memory that they point to
        for read, written in (self._sides, self._sides[::-1]):
            addresses = self._state.addresses(read)
            addresses |= {next_state(key): address for key, address in self._state.addresses(written).items()}
            self._enqueue.append(self._kernels.bind(self._bound | addresses))
        self._owned.callback(self._call, "cuStreamSynchronize", self._stream)  # and after the work that uses them

        # Loading and compiling kernels cannot be captured, and must not delay a real hop.
        for side in (0, 1) * _WARM_UP_HOPS:
            self._submit(side, self._stream, copies=not self._device.integrated)
            self._call("cuStreamSynchronize", self._stream)
        self._graphs = {} if self._kernels.captures_itself else self._capture_all()
        for graph in self._graphs.values():
            self._call("cuGraphLaunch", graph, self._stream)  # the first launch uploads the graph

    def _allocate(self, nbytes: int) -> int:
        pointer = self._call("cuMemAlloc", nbytes)
        self._owned.callback(self._call, "cuMemFree", pointer)
        self._call("cuMemsetD8Async", int(pointer), 0, nbytes, self._stream)
        return int(pointer)

    def _signal_buffers(self, layout: Packing) -> tuple[dict[str, np.ndarray], tuple[int, int, int]]:
        """Pinned host arrays, and their block's (device address, host address, size). A Jetson maps the one block."""
        # The pages are Python's and only registered with CUDA, so an array that outlives `close` does not dangle.
        size = layout.nbytes + -layout.nbytes % PAGESIZE
        spare = np.zeros(size + PAGESIZE, np.uint8)
        block = spare[-spare.ctypes.data % PAGESIZE :][:size]
        host = block.ctypes.data
        flags = self._device.driver.CU_MEMHOSTREGISTER_DEVICEMAP if self._device.integrated else 0
        self._call("cuMemHostRegister", host, size, flags)
        self._owned.callback(_unregister, self._device, block)
        if self._device.integrated:
            device = int(self._call("cuMemHostGetDevicePointer", host, 0))
        else:
            device = self._allocate(layout.nbytes)
        self._bound |= layout.addresses(device)
        return layout.views(block), (device, host, layout.nbytes)

    def _capture_all(self) -> dict[tuple[int, bool], Any]:
        """A graph for each side, with and without the copies; none if a capture is refused."""
        kinds = {False, not self._device.integrated}
        try:
            return {(side, copies): self._capture(side, copies) for side in range(2) for copies in kinds}
        except CudaError as error:
            log.warning("this engine cannot be captured in a graph, so its kernels launch one by one (%s)", error)
            return {}

    def _capture(self, side: int, copies: bool) -> Any:
        """An executable graph of one hop."""
        mode = self._device.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with ExitStack() as scope:
            self._call("cuStreamBeginCapture", self._stream, mode)
            try:
                self._submit(side, self._stream, copies)
            finally:  # the stream is unusable until its capture ends
                graph = self._call("cuStreamEndCapture", self._stream)
                scope.callback(self._call, "cuGraphDestroy", graph)
            executable = self._call("cuGraphInstantiate", graph, 0)
        self._owned.callback(self._call, "cuGraphExecDestroy", executable)
        return executable

    def _submit(self, side: int, stream: int, copies: bool) -> None:
        if copies:
            self._call("cuMemcpyHtoDAsync", *self._upload, stream)
        self._enqueue[side](stream)
        if copies:
            device, host, nbytes = self._download
            self._call("cuMemcpyDtoHAsync", host, device, nbytes, stream)

    def _launch(self, stream: int, copies: bool) -> None:
        if self._graphs:
            self._call("cuGraphLaunch", self._graphs[self._side, copies], stream)
        else:
            self._submit(self._side, stream, copies)

    def _finish(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)
        self._side ^= 1

    def _addresses(self, arrays: Mapping[str, Any], buffers: dict[str, np.ndarray], writable: bool) -> dict[str, int]:
        """Where each signal is copied from or to. A mapped host buffer is the bound memory, so it needs no copy."""
        if unknown := arrays.keys() - buffers.keys():
            raise BweError(f"the model has no signal {', '.join(sorted(unknown))} here, only {', '.join(buffers)}")
        addresses = {} if self._device.integrated else {name: buffer.ctypes.data for name, buffer in buffers.items()}
        for name, array in arrays.items():
            addresses[name] = array_address(array, name, self._kernels.tensors[name], writable=writable)
        return addresses

    def _copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call("cuMemcpyAsync", target, source, nbytes, stream)

    def _rows(self, slot: int) -> list[tuple[int, int]]:
        """(offset, size) in bytes of one slot's part of every state tensor."""
        slots = len(self._idle)
        if not 0 <= slot < slots:
            raise BweError(f"slot {slot} does not exist; this model has slots 0 to {slots - 1}")
        sizes = {key: tensor.nbytes // slots for key, tensor in self._state.tensors.items()}
        return [(self._state.offsets[key] + slot * size, size) for key, size in sizes.items() if size]

    def _park(self, active: np.ndarray | None, stream: int) -> None:
        """The engine advances every slot, so an idle slot's state is set aside until it wakes."""
        if active is None and not self._idle.any():
            return
        idle = np.zeros_like(self._idle) if active is None else ~np.asarray(active, bool)
        live, parked = self._sides[self._side], self._parked
        for slot in np.flatnonzero(idle != self._idle):
            target, source = (parked, live) if idle[slot] else (live, parked)
            for offset, nbytes in self._rows(int(slot)):
                self._copy(target + offset, source + offset, nbytes, stream)
        self._idle = idle


def _unregister(device: Device, block: np.ndarray) -> None:
    device.call("cuMemHostUnregister", block.ctypes.data)


def _release(device: Device, owned: ExitStack) -> None:
    with device.current():
        owned.close()
