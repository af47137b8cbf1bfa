"""The native backend: runs the shared library that `bwe.targets.c.build_library` made from a step graph."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import platform
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bwe.contract import Contract
from bwe.errors import BweError

LIBRARY, WEIGHTS, DESCRIPTION = "model.so", "weights.bin", "model.json"
VERSION = 1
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


class NativeBackend:
    """Weights and code, shared by any number of sessions and threads."""

    name = "native"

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
        self.library.bwe_step.restype = None
        self.contract = Contract.from_json(self.description["contract"])

    def session(self) -> NativeSession:
        return NativeSession(self)

    def close(self) -> None:
        """Nothing to do: the weights are freed with the last session that uses them."""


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

    def reset(self) -> None:
        self._state.fill(0)
