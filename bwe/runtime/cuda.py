"""The CUDA driver behind checked calls: one GPU's primary context, aligned arenas, and other libraries' arrays."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from bwe.errors import BweError

ALIGNMENT = 256  # TensorRT's rule for every bound address


class NoGpuError(BweError):
    """No NVIDIA GPU can be used. The message is one sentence, to which a caller may add a way out."""


class CudaError(BweError):
    """The driver refused a call."""


def is_absent(error: Exception, module: str) -> bool:
    """Whether importing `module` failed because it is not installed, rather than for want of something it loads."""
    return isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")


class Device:
    """The primary context, which PyTorch, CuPy and `pycuda.autoprimaryctx` also use, of the calling thread's GPU.

    That is GPU 0 when the thread has no context. The driver destroys the context when its last holder closes, and is
    slow to make it again, so hold one `Device` across work that opens others.
    """

    def __init__(self) -> None:
        try:
            self.driver: Any = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            if not is_absent(error, "cuda.bindings.driver"):
                raise NoGpuError(f"no NVIDIA GPU can be used, as the CUDA bindings fail to import ({error})") from error
            raise NoGpuError(
                "no NVIDIA GPU can be used without the CUDA bindings (install bwe-edge with its cuda extra)"
            ) from None
        try:
            self.call("cuInit", 0)
            current = self.call("cuCtxGetCurrent")
            self._handle = self.call("cuCtxGetDevice") if int(current) else self.call("cuDeviceGet", 0)
        except CudaError as error:
            raise NoGpuError(f"no usable NVIDIA GPU was found ({error})") from None
        except RuntimeError:  # how the bindings report a missing driver library
            raise NoGpuError("no NVIDIA GPU was found (this machine has no NVIDIA driver)") from None
        self.integrated = bool(self._attribute("INTEGRATED"))
        self.capability = f"{self._attribute('COMPUTE_CAPABILITY_MAJOR')}.{self._attribute('COMPUTE_CAPABILITY_MINOR')}"
        major, rest = divmod(self.call("cuDriverGetVersion"), 1000)
        self.cuda_version = major, rest // 10  # the newest that the driver runs
        self._context = self.call("cuDevicePrimaryCtxRetain", self._handle)

    def call(self, function: str, *arguments: Any) -> Any:
        """Call the driver and return its result, if it has one. Raises `CudaError` unless the call succeeded."""
        status, *results = getattr(self.driver, function)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise CudaError(f"{function} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current on this thread, which may be an audio callback's, and restore the one before."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def close(self) -> None:
        if self._context is not None:
            self._context = None
            self.call("cuDevicePrimaryCtxRelease", self._handle)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self.call("cuDeviceGetAttribute", attribute, self._handle)


@dataclass(frozen=True)
class TensorType:
    """The shape and type of a dense, row-major tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Packing:
    """Aligned byte offsets of tensors in one block, so that one copy or one fill covers them all."""

    def __init__(self, tensors: dict[str, TensorType]) -> None:
        self.tensors = tensors
        self.offsets: dict[str, int] = {}
        end = 0
        for name, tensor in tensors.items():
            self.offsets[name] = end
            # An empty tensor gets room too, or it would share its neighbour's address.
            end += max(1, math.ceil(tensor.nbytes / ALIGNMENT)) * ALIGNMENT
        self.nbytes = max(end, ALIGNMENT)

    def addresses(self, base: int) -> dict[str, int]:
        return {name: base + offset for name, offset in self.offsets.items()}

    def views(self, block: np.ndarray) -> dict[str, np.ndarray]:
        """Each tensor as an array over the bytes of `block`."""
        return {name: np.ndarray(t.shape, t.dtype, block, self.offsets[name]) for name, t in self.tensors.items()}


def array_address(array: Any, name: str, expected: TensorType, *, writable: bool) -> int:
    """The address of a device array that can stand for signal `name`. Axes of length one do not matter."""
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise BweError(f"{name} must be a device array (one with __cuda_array_interface__), not {type(array).__name__}")
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    if dtype != expected.dtype or [n for n in shape if n != 1] != [n for n in expected.shape if n != 1]:
        raise BweError(f"{name} is {dtype} {list(shape)}, but the model needs {expected.dtype} {list(expected.shape)}")
    dense = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    strides = interface.get("strides") or dense
    if interface.get("mask") is not None or any(
        n > 1 and a != b for n, a, b in zip(shape, strides, dense, strict=True)
    ):
        raise BweError(f"{name} must be a contiguous device array; copy it first")
    address, read_only = interface["data"]
    if writable and read_only:
        raise BweError(f"{name} is a read-only device array")
    return int(address)


def stream_handle(stream: Any) -> int:
    """The driver's handle for an integer, or for a stream of PyCUDA, PyTorch, CuPy or cuda-bindings."""
    handle = next((getattr(stream, key) for key in ("cuda_stream", "ptr", "handle") if hasattr(stream, key)), stream)
    try:
        return int(handle)
    except (TypeError, ValueError):
        raise BweError(f"stream must be a CUDA stream or its integer handle, not {type(stream).__name__}") from None
