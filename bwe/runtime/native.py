"""The native backend: runs the shared library that `bwe.targets.c.build_library` made from a step graph."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import json
import logging
import os
import platform
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bwe.contract import Contract
from bwe.errors import BweError

log = logging.getLogger(__name__)

LIBRARY, WEIGHTS, DESCRIPTION = "model.so", "weights.bin", "model.json"
VERSION = 2
SMALLEST_TILE = 8  # streams
_ALIGNMENT = 64


class NativeUnavailableError(BweError):
    """The native backend cannot run this model here, though ONNX Runtime may."""


class NoCompilerError(NativeUnavailableError):
    """There is no working C compiler."""


class UnsupportedOperatorError(NativeUnavailableError):
    """The graph holds something that the C generator cannot write."""


def zig_command() -> list[str]:
    """The compiler that the `cc` extra installs, or nothing."""
    package = importlib.util.find_spec("ziglang")
    return [str(Path(package.origin).with_name("zig")), "cc"] if package and package.origin else []


def compiler_command() -> list[str]:
    """The compiler (`CC`, else the first of cc, gcc, clang and Zig) and its flags (`BWE_CFLAGS`, else this CPU's)."""
    chosen = shlex.split(os.environ.get("CC", ""))
    program = next(filter(None, map(shutil.which, chosen[:1] or ["cc", "gcc", "clang"])), None)
    command = [program, *chosen[1:]] if program else [] if chosen else zig_command()
    if not command:
        missing = f"CC names {chosen[0]}, which was not found" if chosen else "install gcc, clang or the extra `cc`"
        raise NoCompilerError(f"the native backend needs a C compiler ({missing})")
    this_cpu = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    return [*command, *shlex.split(os.environ.get("BWE_CFLAGS", this_cpu))]


def cache_key() -> str:
    """Changes whenever the same graph would compile differently: processor, compiler or flags."""
    command = compiler_command()
    compiler = Path(command[0]).stat()
    return hashlib.sha256(repr((command, compiler.st_size, compiler.st_mtime, _processor())).encode()).hexdigest()


@functools.cache
def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = sorted({line for line in lines if line.startswith(("flags", "Features", "isa"))})
    return repr((platform.machine(), features or platform.node()))


def _aligned_zeros(size: int) -> np.ndarray:
    block = np.zeros(size + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:size]


def _address(array: np.ndarray) -> ctypes.c_void_p:
    """It keeps the array alive."""
    return array.ctypes.data_as(ctypes.c_void_p)


class _Compiled:
    """A folder that the generator filled."""

    def __init__(self, directory: Path) -> None:
        try:
            self.description = json.loads((directory / DESCRIPTION).read_text())
            if self.description["version"] != VERSION:
                raise ValueError("it has another format version")
            self.weights = _aligned_zeros((directory / WEIGHTS).stat().st_size)
            with (directory / WEIGHTS).open("rb") as file:
                file.readinto(self.weights.data)
            self.library = ctypes.CDLL(str(directory.absolute() / LIBRARY))
        except (OSError, ValueError, KeyError) as error:
            raise NativeUnavailableError(f"cannot load the compiled model in {directory}: {error}") from error

    def function(self, name: str, *parameters: type) -> Callable[..., None]:
        """With the weights as its first argument."""
        call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *parameters)((name, self.library))
        return functools.partial(call, _address(self.weights))


class NativeBackend(_Compiled):
    """Weights and code, shared by any number of sessions and threads.

    `build_tile` gives the folder of `build_tile_library`. Only a batch that can fill a tile calls it.
    """

    name = "native"

    def __init__(self, directory: Path, build_tile: Callable[[], Path] | None = None) -> None:
        super().__init__(directory)
        self.library.bwe_step.restype = None
        self.contract = Contract.from_json(self.description["contract"])
        self._build_tile = build_tile

    def session(self) -> NativeSession:
        return NativeSession(self)

    def slots(self, size: int) -> NativeSlots:
        return NativeSlots(self, self._tile if size >= SMALLEST_TILE else None, size)

    @functools.cached_property
    def _tile(self) -> _Compiled | None:
        try:
            tile = _Compiled(self._build_tile()) if self._build_tile else None
            if tile and tile.description["layout"] != self.description["layout"]:
                raise NativeUnavailableError("the compiler's flags have changed since the model was loaded")
        except BweError as error:  # such as a file that has gone since; the loaded code still serves
            log.warning("a batch will step its slots in turn: %s", error)
            return None
        return tile

    def close(self) -> None:
        """Nothing to do: the weights are freed with the last session that uses them."""


class _GuardedCall(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("samples", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("limit", ctypes.c_float),
    )


class NativeSession:
    """One stream's memory. A hop is one foreign call, which releases the GIL and allocates nothing."""

    def __init__(self, backend: NativeBackend) -> None:
        description = backend.description
        self._memory = _aligned_zeros(description["memory_bytes"])
        self._state = self._memory[: description["state_bytes"]]
        self.inputs, self.outputs = (
            {name: np.zeros(shape, dtype) for name, shape, dtype in description[side]} for side in ("inputs", "outputs")
        )
        # `step` has no Python frame, so it must itself keep alive the memory that it points to.
        arrays = (backend.weights, self._memory, *self.inputs.values(), *self.outputs.values())
        call = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        call.arrays = arrays  # type: ignore[attr-defined]
        self.step: Callable[[], None] = functools.partial(backend.library.bwe_step, call)
        self._call, self._library = call, backend.library

    def guarded_step(self, name: str, limit: float) -> Callable[[], int]:
        """A `step` that returns 1, or does nothing and returns 0 if the float32 input `name` is not within `limit`."""
        guard = _GuardedCall(ctypes.addressof(self._call), self.inputs[name].ctypes.data, self.inputs[name].size, limit)
        guard.kept_alive = self._call
        return functools.partial(self._library.bwe_step_guarded, ctypes.byref(guard))

    def reset(self) -> None:
        self._state.fill(0)


class NativeSlots:
    """The memory of several streams. The active ones advance in whole tiles, and those left over one by one."""

    def __init__(self, backend: NativeBackend, tile: _Compiled | None, size: int) -> None:
        description, pointer, count = backend.description, ctypes.c_void_p, ctypes.c_size_t
        memory = _aligned_zeros(size * description["memory_bytes"]).reshape(size, description["memory_bytes"])
        self._states = memory[:, : description["state_bytes"]]
        self.inputs, self.outputs = (
            {name: np.zeros((size, *shape), dtype) for name, shape, dtype in description[side]}
            for side in ("inputs", "outputs")
        )
        arrays = (memory, *self.inputs.values(), *self.outputs.values())
        rows = [[array.ctypes.data + slot * array.strides[0] for array in arrays] for slot in range(size)]
        self._pointers = np.array(rows, np.uintp)
        self._pattern = b""
        self._calls: list[Callable[[], None]] = []
        self._step_each = backend.function("bwe_step_each", pointer, count, count)
        self._tile_streams = tile.description["streams"] if tile else size + 1
        if tile:
            scratch = _address(_aligned_zeros(tile.description["scratch_bytes"]))
            self._step_tiles = functools.partial(tile.function("bwe_step_tiles", pointer, pointer, count), scratch)

    def step_slots(self, active: np.ndarray) -> None:
        if (pattern := active.tobytes()) != self._pattern:  # calls come and go far less often than hops
            self._calls, self._pattern = self._calls_for(self._pointers[active]), pattern
        for call in self._calls:
            call()

    def _calls_for(self, pointers: np.ndarray) -> list[Callable[[], None]]:
        tiles, rest = divmod(len(pointers), self._tile_streams)
        calls: list[Callable[[], None]] = []
        if tiles:
            calls.append(functools.partial(self._step_tiles, _address(pointers), tiles))
        if rest:
            calls.append(functools.partial(self._step_each, _address(pointers[-rest:]), rest, pointers.shape[1]))
        return calls

    def reset_slot(self, slot: int) -> None:
        self._states[slot] = 0
