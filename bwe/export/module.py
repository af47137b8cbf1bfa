"""A PyTorch module as an offline ONNX graph with dynamic time axes, checked against the module."""

from __future__ import annotations

import inspect
import io
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from fractions import Fraction
from pathlib import Path
from typing import Any

import onnx

from bwe.errors import BweError
from bwe.export.check import snr_db
from bwe.export.rewrite.opset import widen_indices
from bwe.graph.editable import OPSET
from bwe.graph.sessions import literal_session, run_quietly

_REQUIRED_SNR_DB = 60
_LONGEST_REASON = 300  # characters
Axes = Sequence[int | None]
Exported = tuple[onnx.ModelProto, dict[str, int], dict[str, Fraction]]


def offline_graph(module: Any, example: Any, hop: int | None, time_axes: Mapping[str, int]) -> Exported:
    """The graph, whose inputs have the names of `forward`'s parameters; the time axis of each that has one; and, if
    the example's lengths differ in proportion, each one's steps for a step of the first."""
    if not hasattr(module, "named_modules"):
        raise BweError(f"the model must be an ONNX model, a path or a torch.nn.Module, not {type(module).__name__}")
    import torch

    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            return _export(module, example, hop or 1, time_axes)
    finally:
        for layer, training in modes.items():
            layer.training = training


def _export(module: Any, example: Any, hop: int, time_axes: Mapping[str, int]) -> Exported:
    import torch

    if example is None:
        candidates = _guesses(module, hop)
    else:
        candidates = iter([tuple(map(torch.as_tensor, example if isinstance(example, tuple | list) else [example]))])
    parameters = [p.name for p in inspect.signature(module.forward).parameters.values() if p.kind < p.VAR_POSITIONAL]
    failure: Exception | None = None
    for inputs in candidates:
        names = [parameters[index] if index < len(parameters) else f"input_{index}" for index in range(len(inputs))]
        choices = _axis_choices(inputs, [time_axes.get(name, time_axes.get("")) for name in names])
        for axes, extra in itertools.product(choices, (0, 1) if len(inputs) > 1 else (0,)):
            try:
                longer = _longer(inputs, axes, extra)
                short, expected = (_tensors(module(*arguments)) for arguments in (inputs, longer))
            except Exception as error:  # whatever the module raises on a shape that it does not take
                failure = failure or error
                continue
            if any(a.shape != b.shape for a, b in zip(short, expected, strict=True)):
                graph = _first_faithful(module, inputs, names, axes, longer, expected)
                timed = {name: axis for name, axis in zip(names, axes, strict=True) if axis is not None}
                grown = [x.shape[a] - y.shape[a] for x, y, a in zip(longer, inputs, axes, strict=True) if a is not None]
                paces = {name: Fraction(steps, grown[0]) for name, steps in zip(timed, grown, strict=True)}
                is_whole = all(1 in (pace.numerator, pace.denominator) for pace in paces.values())
                return graph, timed, paces if is_whole and len(set(grown)) > 1 else {}
    raise BweError(
        "the module does not run on inputs of two lengths; pass example=, a tensor or a tuple of tensors that it "
        f"accepts, and time_axes= if need be{f' ({failure})' if failure else ''}"
    )


def _guesses(module: Any, hop: int) -> Iterator[tuple[Any, ...]]:
    """Inputs that a module with this first layer is likely to take."""
    import torch

    sizes = ("in_channels", "in_features", "input_size", "embed_dim")
    first = next((layer for layer in module.modules() if any(hasattr(layer, size) for size in sizes)), None)
    width = next((getattr(first, size) for size in sizes if hasattr(first, size)), 1)
    dtype = next((weight.dtype for weight in module.parameters()), torch.float32)
    for steps in (hop * -(-192 // hop) * 5, hop * -(-3840 // hop) * 4):
        shapes = [(1, width, steps), (1, steps, width), (1, 1, steps), (1, steps)]
        if first is not None and not hasattr(first, "in_channels"):
            shapes.insert(0, (1, steps, width) if getattr(first, "batch_first", True) else (steps, 1, width))
        yield from ((torch.randn(shape, dtype=dtype) / 4,) for shape in dict.fromkeys(shapes))


def _axis_choices(inputs: Sequence[Any], given: Axes) -> Iterator[Axes]:
    """Every way to give the inputs a time axis, the longest axes first."""
    choices: list[list[int | None]] = []
    for tensor, axis in zip(inputs, given, strict=True):
        axes = sorted((a for a, size in enumerate(tensor.shape) if size > 1), key=lambda a: (a == 0, -tensor.shape[a]))
        choices.append([*axes, None] if axis is None else [axis % tensor.ndim])
    return itertools.product(*choices)


def _longer(inputs: Sequence[Any], axes: Axes, extra: int) -> list[Any]:
    """Inputs twice as long, with noise for values, so that an example of zeros hides nothing.

    All but the longest have `extra` steps that are not doubled, such as the last frame of a centred STFT.
    """
    import torch

    most = max((x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None), default=0)

    def doubled(x: Any, axis: int) -> Any:
        return torch.cat([x, x.narrow(axis, 0, x.shape[axis] - extra * (x.shape[axis] < most))], axis)

    longer = [x if axis is None else doubled(x, axis) for x, axis in zip(inputs, axes, strict=True)]
    return [x + torch.rand_like(x) / 4 if x.is_floating_point() else x for x in longer]


def _tensors(result: Any) -> list[Any]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in _tensors(item)]
    return [] if result is None else [result]


def _first_faithful(
    module: Any, inputs: Sequence[Any], names: list[str], axes: Axes, longer: list[Any], expected: list[Any]
) -> onnx.ModelProto:
    """The older exporter is many times quicker, but can freeze a length into the graph; so it is tried and checked."""
    import torch

    from bwe.export.spectra import SpectraWatch, in_real_numbers

    outputs = ["output"] if len(expected) == 1 else [f"output_{index}" for index in range(len(expected))]
    named: dict[str, Any] = {"input_names": names, "output_names": outputs}

    def traced() -> onnx.ModelProto:
        dynamic = {
            name: ({0: "batch"} if x.shape[:1] == (1,) else {})
            | ({} if axis is None else {axis: f"time_{x.shape[axis]}"})
            for name, x, axis in zip(names, inputs, axes, strict=True)
        }
        file: Any = io.BytesIO()
        torch.onnx.export(module, tuple(inputs), file, dynamo=False, opset_version=OPSET, dynamic_axes=dynamic, **named)
        return onnx.load_from_string(file.getvalue())

    def exported() -> onnx.ModelProto:
        dynamic = [{} if axis is None else {axis: torch.export.Dim.AUTO} for axis in axes]
        program = torch.onnx.export(module, tuple(inputs), dynamo=True, dynamic_shapes=dynamic, verbose=False, **named)
        assert program is not None
        return program.model_proto

    with SpectraWatch() as spectra:
        module(*inputs)
    attempts: list[tuple[Callable[[], onnx.ModelProto], bool]] = [(traced, spectra.seen), (exported, spectra.seen)]
    problems = []
    for exporter, is_real in attempts + [(exported, False)] * spectra.seen:
        try:
            with _silenced(), in_real_numbers(module) if is_real else nullcontext():
                graph = exporter()
            widen_indices(graph.graph)
            session = literal_session(graph)
            values = {name: x.cpu().numpy() for name, x in zip(names, longer, strict=True)}
            found = run_quietly(session, {value.name: values[value.name] for value in session.get_inputs()})
            pairs = [(a.cpu().numpy(), b) for a, b in zip(expected, found.values(), strict=True)]
            if all(a.shape == b.shape and snr_db(a, b) >= _REQUIRED_SNR_DB for a, b in pairs):
                return graph
            problems.append("its graph differs from the module on a longer input")
        except Exception as error:  # the exporters raise many classes
            problems.append(_reason(error))
    raise BweError(
        f"PyTorch cannot export this module with a dynamic time axis (with dynamo=False: {problems[0]}; with "
        f"dynamo=True: {problems[-1]})"
    )


def _reason(error: BaseException) -> str:
    """The first line of the error that began it; those that wrap it only name a stage."""
    while error.__cause__:
        error = error.__cause__
    return re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().partition("\n")[0][:_LONGEST_REASON]


@contextmanager
def _silenced() -> Iterator[None]:
    """An exporter that fails prints its whole graph, from Python or from C++, and no option stops it."""
    sys.stdout.flush()
    sys.stderr.flush()
    with ExitStack() as stack:
        nowhere = stack.enter_context(Path(os.devnull).open("w"))
        for descriptor in (1, 2):
            stack.callback(os.close, saved := os.dup(descriptor))
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        # Not `nowhere`: a log handler that PyTorch makes meanwhile would keep it after it is closed.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
