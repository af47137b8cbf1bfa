"""The TensorRT backend: checks and loads a plan, and hands its kernels to CUDA sessions."""

from __future__ import annotations

import importlib
import json
import logging
import re
import shlex
import struct
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bwe.contract import Contract
from bwe.errors import BweError
from bwe.runtime.cuda import CudaError, Device, TensorType, is_absent
from bwe.runtime.cuda_session import CudaSession

log = logging.getLogger(__name__)

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}  # by export target, in order of preference
MINIMUM_VERSION = (10, 3)
MAX_NAME_BYTES = 4095  # of a network's name, which holds the contract

_HOW_TO_INSTALL = {
    "rtx": "for an RTX GPU, or to build with no GPU, pip install '.[rtx]' in the bwe-edge folder",
    "tensorrt": "on a Jetson use JetPack's, which a venv sees only if made with --system-site-packages; "
    "for other GPUs, pip install tensorrt",
}
_FOR_CUDA_12 = {
    "rtx": "pip uninstall tensorrt-rtx tensorrt-rtx-cu13 tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings, then "
    "pip install '.[rtx-cu12]' in the bwe-edge folder, which brings tensorrt-rtx-cu12",
    "tensorrt": "pip uninstall tensorrt tensorrt-cu13 tensorrt-cu13-libs tensorrt-cu13-bindings, then "
    "pip install tensorrt-cu12 'cuda-bindings<13'",
}
_OLD_DRIVER = re.compile(r"driver version is insufficient|failure with error: 35\b")  # cudaErrorInsufficientDriver
_RTX_HEADER = struct.Struct("<16xQB")  # the plan's size, and the major version that built it
_DTYPES = {"FLOAT": "f4", "HALF": "f2", "INT64": "i8", "INT32": "i4", "INT8": "i1", "UINT8": "u1", "BOOL": "?"}


class NoTensorRTError(BweError):
    """The TensorRT that is needed is not installed."""


class UnloadablePlanError(BweError):
    """TensorRT refused a plan."""


class OldDriverError(BweError):
    """The installed TensorRT was built for a newer CUDA than the driver runs."""


def import_tensorrt(target: str | None = None) -> tuple[str, Any]:
    """The target ("tensorrt" or "rtx") and its module; with no target, the first that imports."""
    candidates, failure = [target] if target else list(MODULES), None
    for candidate in candidates:
        try:
            trt = importlib.import_module(MODULES[candidate])
        except (ImportError, OSError) as error:  # the wheels load their libraries through ctypes
            if not is_absent(error, MODULES[candidate]):
                hint = "; on a Jetson, sudo apt install nvidia-l4t-dla-compiler" if "libnvdla" in str(error) else ""
                failure = failure or f"{MODULES[candidate]} is installed, but fails to import ({error}){hint}"
            continue
        if candidate == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < MINIMUM_VERSION:
            raise BweError(
                f"TensorRT {trt.__version__} is too old: the minimum is {'.'.join(map(str, MINIMUM_VERSION))}"
            )
        if failure:
            log.warning("using %s: %s", MODULES[candidate], failure)
        return candidate, trt
    if failure:
        raise BweError(failure)
    product = "TensorRT for RTX" if target == "rtx" else "TensorRT"
    raise NoTensorRTError(f"{product} is not installed: {'; '.join(_HOW_TO_INSTALL[c] for c in reversed(candidates))}")


def cache_key(device: Device) -> str:
    """What a plan built on this machine depends on, besides its graph."""
    target, trt = import_tensorrt()
    return f"{target}-{trt.__version__}-sm{device.capability}"


class Messages:
    """What TensorRT has logged. It keeps the first logger that a process gives it, so each module has one for good."""

    _by_module: dict[Any, Messages] = {}  # noqa: RUF012

    def __init__(self, trt: Any) -> None:
        self.errors: list[str] = []
        self.listener: Callable[[str], None] | None = None
        messages = self

        class Logger(trt.ILogger):
            def log(self, severity: Any, text: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    messages.errors.append(text)
                if messages.listener:
                    messages.listener(text)

        self.logger = Logger()

    @classmethod
    def of(cls, trt: Any) -> Messages:
        """The module's messages, with earlier errors forgotten."""
        if trt not in cls._by_module:
            cls._by_module[trt] = cls(trt)
        cls._by_module[trt].errors.clear()
        return cls._by_module[trt]

    def cause(self) -> str:
        """The first error since the last call, on one line; later ones only follow from it."""
        first = self.errors[0] if self.errors else "TensorRT gave no reason"
        self.errors.clear()
        return " ".join(first.split())

    def check_driver(self, target: str, device: Device) -> None:
        """After a failure, raise `OldDriverError` if the driver is to blame."""
        if any(map(_OLD_DRIVER.search, self.errors)):
            major, minor = device.cuda_version
            other = f", or change to the build for CUDA 12: {_FOR_CUDA_12[target]}" if major == 12 else ""
            raise OldDriverError(
                f"the NVIDIA driver runs CUDA {major}.{minor} at most, which is too old for the installed "
                f"{MODULES[target]}; update the driver (CUDA 13 needs 580 or later){other}"
            )

    def start(self, factory: Callable[[Any], Any], target: str, device: Device | None) -> Any:
        """A new `Builder` or `Runtime`."""
        try:
            return factory(self.logger)
        except TypeError:  # how the bindings report that the library returned none
            if device:
                self.check_driver(target, device)
            raise BweError(f"{MODULES[target]} cannot start: {self.cause()}") from None


def _is_rtx(plan: bytes) -> bool:
    """TensorRT for RTX numbers its releases from 1, far below any TensorRT that this project takes."""
    return plan.startswith(b"vtrt") and _RTX_HEADER.unpack_from(plan)[1] < MINIMUM_VERSION[0]


def plan_contract(plan: bytes | Path) -> Contract:
    """The contract in a plan's network name, read with no GPU and no TensorRT. Refuses a foreign or truncated plan."""
    label, data = ("the engine", plan) if isinstance(plan, bytes) else (str(plan), plan.read_bytes())
    rebuild = "build it again with bwe-export --model MODEL"
    if data[1:4] != b"trt" or len(data) < _RTX_HEADER.size:
        raise BweError(f"{label} is not a TensorRT plan; build one with bwe-export --model MODEL")
    if _is_rtx(data) and len(data) < (size := _RTX_HEADER.unpack_from(data)[0]):
        raise BweError(f"{label} is truncated: it has {len(data):,} of its {size:,} bytes; copy it again, or {rebuild}")
    name = re.search(rb'\{"version": ?\d+, ?"inputs":', data)
    if name is None:
        raise BweError(f"{label} is damaged or was not built by bwe-export, as it names no stream contract; {rebuild}")
    text = data[name.start() : name.start() + MAX_NAME_BYTES].decode("ascii", "replace")
    try:
        text = text[: json.JSONDecoder().raw_decode(text)[1]]
    except ValueError:
        raise BweError(f"{label} is damaged; {rebuild}") from None
    return Contract.from_json(text)


class TensorRTBackend:
    """Implements `Backend`. A plan is native code, so load only one that you trust."""

    name = "tensorrt"

    def __init__(self, plan: bytes | Path) -> None:
        self.contract = plan_contract(plan)
        self.device = Device()
        self._rebuild = _rebuild_command(plan, self.contract)
        self._lock = threading.Lock()
        self._sessions: weakref.WeakSet[CudaSession] = weakref.WeakSet()
        self._loaded: dict[str, Any] = {}  # TensorRT's objects, each of which must outlive those after it
        self._release = weakref.finalize(self, _unload, self.device, self._loaded)
        try:
            with self.device.current():
                self._load(plan if isinstance(plan, bytes) else plan.read_bytes())
        except BaseException:
            self._release()
            raise

    def session(self) -> CudaSession:
        with self._lock:
            if not self._release.alive:
                raise BweError("the model is closed")
            session = CudaSession(self)
            self._sessions.add(session)
            return session

    def close(self) -> None:
        """Free the engine and every session's device memory."""
        with self._lock:
            for session in list(self._sessions):
                session.close()
            self._release()

    def bind(self, addresses: dict[str, int]) -> Callable[[int], None]:
        """Implements `Kernels`, with a new execution context."""
        loaded, messages = self._loaded, self._messages
        messages.errors.clear()
        context = loaded["engine"].create_execution_context(*([loaded["config"]] if "config" in loaded else []))
        if context is None:
            if any("REQUIRE_USER_ALLOCATION" in error for error in messages.errors):
                raise UnloadablePlanError(
                    "this plan cannot be run, as an earlier bwe-export built it with REQUIRE_USER_ALLOCATION; "
                    f"build it again with {self._rebuild}"
                )
            raise CudaError(f"TensorRT could not make an execution context: {messages.cause()}")
        for name, address in addresses.items():
            if not context.set_tensor_address(name, address):
                raise CudaError(f"TensorRT refused the address of {name}: {messages.cause()}")

        def enqueue(stream: int) -> None:
            if not context.execute_async_v3(stream):
                raise CudaError(f"TensorRT could not run the engine: {messages.cause()}")

        return enqueue

    def _load(self, plan: bytes) -> None:
        target, trt = import_tensorrt("rtx" if _is_rtx(plan) else "tensorrt")
        self._messages = Messages.of(trt)
        loaded = self._loaded  # no local holds these objects, or a traceback would keep them past their CUDA context
        loaded["runtime"] = self._messages.start(trt.Runtime, target, self.device)
        loaded["engine"] = loaded["runtime"].deserialize_cuda_engine(plan)
        if loaded["engine"] is None:
            self._messages.check_driver(target, self.device)
            raise UnloadablePlanError(
                f"{MODULES[target]} {trt.__version__} cannot load this plan on this GPU (compute capability "
                f"{self.device.capability}), so it is damaged or was built for another version or GPU; build it again "
                f"on this machine with {self._rebuild} ({self._messages.cause()})"
            )
        self.tensors = _tensors(loaded["engine"])
        # TensorRT for RTX may allocate during an enqueue, so only it knows when that can be captured.
        self.captures_itself = target == "rtx"
        if target == "rtx":
            loaded["cache"] = None  # holds its place: the cache must outlive the configuration that makes it
            loaded["config"] = loaded["engine"].create_runtime_config()
            loaded["config"].cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            # It compiles kernels for each new execution context, unless they share a cache.
            loaded["cache"] = loaded["config"].create_runtime_cache()
            if not loaded["config"].set_runtime_cache(loaded["cache"]):
                raise CudaError(f"TensorRT refused a kernel cache: {self._messages.cause()}")


def _tensors(engine: Any) -> dict[str, TensorType]:
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    return {
        name: TensorType(tuple(engine.get_tensor_shape(name)), np.dtype(_DTYPES[engine.get_tensor_dtype(name).name]))
        for name in names
    }


def _rebuild_command(plan: bytes | Path, contract: Contract) -> str:
    """From the step graph that every export writes beside its plan."""
    folder = Path() if isinstance(plan, bytes) else plan.parent
    graph = folder / f"{contract.name}.{contract.precision}.onnx"
    return shlex.join(["bwe-export", "--model", str(graph), "-o", str(folder)])


def _unload(device: Device, loaded: dict[str, Any]) -> None:
    with device.current():
        while loaded:
            loaded.popitem()
    device.close()
