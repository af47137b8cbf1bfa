"""`torch.stft`, `torch.istft` and the complex arithmetic between them, in real tensors, while a module is exported.

PyTorch's older exporter has no complex numbers. The newer one lacks some of their operators, and freezes `length=` and
recurrent layers. Anything that is missing here raises, and the module then goes to the newer exporter as it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# These only move or add up elements, so they act on each part alone.
_LINEAR = """
    __getitem__ cat chunk clone concat contiguous cumsum detach expand flatten flip mean movedim narrow neg pad permute
    repeat reshape split squeeze stack sum swapaxes transpose unbind unflatten unfold unsqueeze view zeros_like
"""


class Complex:
    """Stands in for a complex tensor."""

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return _call(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "device", "size", "dim"):
            return getattr(self.real, name)
        if name == "mT":
            return self.transpose(-1, -2)
        if name == "dtype":
            return self.real.dtype.to_complex()
        if name not in _FUNCTIONS and name not in _LINEAR.split():
            raise AttributeError(name)
        return lambda *args, **kwargs: _call(name, self, *args, **kwargs)

    def istft(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        return torch.istft(self, *args, **kwargs)

    def __getitem__(self, index: Any) -> Complex:
        return Complex(self.real[index], self.imag[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        value, real, imag = _complex(value), self.real.clone(), self.imag.clone()
        real[index], imag[index] = value.real, value.imag
        self.real, self.imag = real, imag

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __abs__(self) -> Tensor:
        return torch.sqrt(self.real * self.real + self.imag * self.imag)

    def __add__(self, other: Any) -> Complex:
        other = _lifted(other)
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag + 0 * other)

    def __mul__(self, other: Any) -> Complex:
        other = _lifted(other)
        if isinstance(other, Complex):
            return Complex(
                self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
            )
        return Complex(self.real * other, self.imag * other)

    def __truediv__(self, other: Any) -> Complex:
        other = _lifted(other)
        if isinstance(other, Complex):
            return self * other.conj() / (other.real * other.real + other.imag * other.imag)
        return Complex(self.real / other, self.imag / other)

    def __sub__(self, other: Any) -> Complex:
        return self + -_lifted(other)

    def __rsub__(self, other: Any) -> Complex:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def _lifted(value: Any) -> Any:
    is_complex = isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex())
    return Complex(value.real, value.imag) if is_complex else value


def _complex(value: Any) -> Complex:
    value = _lifted(value)
    return value if isinstance(value, Complex) else Complex(value, 0 * value)


def _where(condition: Tensor, chosen: Any, other: Any) -> Complex:
    chosen, other = _complex(chosen), _complex(other)
    return Complex(torch.where(condition, chosen.real, other.real), torch.where(condition, chosen.imag, other.imag))


def _polar(size: Any, angle: Tensor) -> Complex:
    return Complex(size * torch.cos(angle), size * torch.sin(angle))


def _angle(x: Complex) -> Tensor:
    """As `torch.angle`: 0 at the origin, and pi on the negative axis."""
    turn = torch.where(x.real < 0, torch.where(x.imag < 0, -torch.pi, torch.pi), 0.0)
    upright = torch.sign(x.imag) * (torch.pi / 2)
    return torch.where(x.real == 0, upright, torch.atan(x.imag / x.real) + turn)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": lambda a, b: Complex.__add__(*_complex_first(a, b)),
    "angle": _angle,
    "conj": lambda x: Complex(x.real, -x.imag),
    "div": lambda a, b: _complex(a) / b,
    "exp": lambda x: _polar(torch.exp(x.real), x.imag),
    "imag": lambda x: x.imag,
    "is_complex": lambda x: True,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "mul": lambda a, b: Complex.__mul__(*_complex_first(a, b)),
    "real": lambda x: x.real,
    "sub": lambda a, b: _call("add", a, -_lifted(b)),
    "view_as_real": lambda x: torch.stack([x.real, x.imag], -1),
    "where": _where,
}
_OPERATORS = {"__mul__": "mul", "__rmul__": "mul", "__add__": "add", "__radd__": "add", "__sub__": "sub"}


def _complex_first(first: Any, second: Any) -> tuple[Complex, Any]:
    first, second = _lifted(first), _lifted(second)
    return (first, second) if isinstance(first, Complex) else (second, first)


def _call(name: str, first: Any, *args: Any, **kwargs: Any) -> Any:
    if (name := _OPERATORS.get(name, name)) in _FUNCTIONS:
        return _FUNCTIONS[name](first, *args, **kwargs)
    if name not in _LINEAR.split() or kwargs.get("value"):
        raise NotImplementedError(f"{name} of a complex tensor")
    function: Any = functional.pad if name == "pad" else getattr(Tensor, name, None) or getattr(torch, name)
    is_list = isinstance(first, list | tuple)
    parts = ([getattr(x, part) for x in first] if is_list else getattr(first, part) for part in ("real", "imag"))
    real, imag = (function(part, *args, **kwargs) for part in parts)
    return Complex(real, imag) if isinstance(real, Tensor) else tuple(map(Complex, real, imag))


def _from_pairs(pairs: Tensor) -> Complex:
    return Complex(pairs[..., 0], pairs[..., 1])


def _stft(*args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(torch.stft).bind(*args, **kwargs).arguments
    pairs = torch.stft(**{**given, "return_complex": False})
    return _from_pairs(pairs) if given.get("return_complex") else pairs


def _real_frames(pairs: Tensor, size: int) -> Tensor:
    return torch.fft.irfft(torch.view_as_complex(pairs), size)[..., None]


class _RealFrames(torch.autograd.Function):
    """The same for the older exporter, which does not know the DFT operator."""

    @staticmethod
    def forward(_: Any, pairs: Tensor, size: int) -> Tensor:
        return _real_frames(pairs, size)

    @staticmethod
    def symbolic(graph: Any, pairs: Any, size: int) -> Any:
        length = graph.op("Constant", value_t=torch.tensor(size))
        frames = graph.op("DFT", pairs, length, axis_i=2, inverse_i=1, onesided_i=1)
        return frames.setType(pairs.type().with_sizes([None, None, size, 1]))


def _istft(
    input: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
) -> Tensor:
    """A real signal has only the lower half of the bins to go by, `onesided` or not."""
    stride, width, spectra = hop_length or n_fft // 4, win_length or n_fft, input if input.ndim == 3 else input[None]
    taper = torch.ones(width, dtype=input.real.dtype) if window is None else window
    taper = functional.pad(taper, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    pairs = _call("view_as_real", spectra[:, : n_fft // 2 + 1].transpose(1, 2))
    frames = (_RealFrames.apply if torch.jit.is_tracing() else _real_frames)(pairs, n_fft)[..., 0]
    frames = frames * (taper * n_fft**0.5 if normalized else taper)
    batch, count = frames.shape[:2]
    places = (torch.arange(count)[:, None] * stride + torch.arange(n_fft)).reshape(1, -1)
    start, total = n_fft // 2 * center, (count - 1) * stride + n_fft

    def added(rows: Tensor, streams: int) -> Tensor:
        whole = rows.new_zeros(streams, total).scatter_add(1, places.expand(streams, -1), rows.reshape(streams, -1))
        return whole[:, start : total - start] if length is None else whole[:, start:]

    signal = added(frames, batch) / added((taper * taper).expand(count, n_fft), 1)
    signal = signal if length is None else functional.pad(signal, (0, length - signal.shape[1]))
    return signal if input.ndim == 3 else signal[0]


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """The older exporter's own `index_add` keeps one term of each sum."""
    places = index.reshape([-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)])
    return input.scatter_add(dim, places.expand_as(source), source if alpha == 1 else alpha * source)


_STAND_INS: Mapping[Any, Callable[..., Any]] = {
    torch.stft: _stft,
    Tensor.stft: _stft,
    torch.index_add: _index_add,
    Tensor.index_add: _index_add,
    Tensor.index_add_: lambda target, *args, **kwargs: target.copy_(_index_add(target, *args, **kwargs)),
    torch.complex: Complex,
    torch.polar: _polar,
    torch.view_as_complex: _from_pairs,
}


class _RealSpectra(TorchFunctionMode):
    """Inside it, whatever would make a complex tensor makes a `Complex`."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _STAND_INS:
            return _STAND_INS[function](*args, **kwargs)
        if function is torch.istft and not kwargs.get("return_complex"):
            return _istft(*args, **{key: value for key, value in kwargs.items() if key != "return_complex"})
        if any(isinstance(operand, complex) for operand in args):
            return _call(function.__name__, *args, **kwargs)
        return function(*args, **kwargs)


@contextmanager
def in_real_numbers(module: torch.nn.Module) -> Iterator[None]:
    """The mode covers only the module's own calls, and not the exporter's."""
    forward = module.forward

    @wraps(forward)
    def in_mode(*args: Any, **kwargs: Any) -> Any:
        with _RealSpectra():
            return forward(*args, **kwargs)

    with patch.object(module, "forward", in_mode):
        yield


class SpectraWatch(TorchFunctionMode):
    """Notes whether anything is called that `in_real_numbers` stands in for."""

    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.seen |= function is torch.istft or function in _STAND_INS
        return function(*args, **(kwargs or {}))
