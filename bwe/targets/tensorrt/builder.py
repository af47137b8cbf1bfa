"""One strongly typed build for TensorRT 10.3 and later and for TensorRT for RTX, checked on the GPU if there is one."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx

from bwe.calibration.conversion import describe_error
from bwe.calibration.streaming import Error
from bwe.contract import Contract
from bwe.errors import BweError
from bwe.runtime.cuda import Device, NoGpuError
from bwe.runtime.tensorrt import (
    MAX_NAME_BYTES,
    MODULES,
    Messages,
    OldDriverError,
    UnloadablePlanError,
    import_tensorrt,
)
from bwe.targets.tensorrt.adaptation import adapt
from bwe.targets.tensorrt.check import HOPS, check_engine
from bwe.targets.tensorrt.lint import lint

log = logging.getLogger(__name__)

_LAYER_LINE = re.compile(r"^Name: .*LayerType:.*$", re.MULTILINE)
_one_build = threading.Lock()  # builds share one logger


class _CompilerError(BweError):
    """TensorRT parsed the graph, and then failed to compile it."""


@dataclass(frozen=True)
class Engine:
    """A built plan and what is known of it.

    `layers` are the builder's own lines, one a layer; only TensorRT for RTX gives them. `quantized` counts the graph's
    INT8 layers. `error` is None if the engine was not run.
    """

    plan: bytes
    builder: str
    precision: str
    layers: list[str]
    quantized: int
    old_parser_problems: list[str]
    error: Error | None
    not_run_because: str = ""

    @property
    def int8_layers(self) -> list[str]:
        """The layers that multiply INT8 activations by INT8 weights."""
        return [line for line in self.layers if _is_int8_product(line)]

    def describe(self) -> list[str]:
        count = f", {len(self.layers)} layers" if self.layers else ""
        if self.layers and self.quantized:
            count += f"; {len(self.int8_layers)} multiply in INT8, for the graph's {self.quantized} INT8 layers"
        return [
            f"engine: {self.builder}{count}",
            *(f"will not build on TensorRT 10.3: {problem}" for problem in self.old_parser_problems),
            f"engine against FP32 over {HOPS} hops: {describe_error(self.error, self.precision)}"
            if self.error
            else f"the engine was not run: {self.not_run_because}",
        ]


def build_engine(
    graph: onnx.ModelProto,
    target: str | None = None,
    *,
    compute_capabilities: Sequence[str] = (),
    optimize: bool = True,
    reference: onnx.ModelProto | None = None,
) -> Engine:
    """Build a step graph for `target`: "tensorrt" (the local GPU), "rtx" (on any machine), or whichever is installed.

    Where the local GPU can run the engine, it is streamed against `reference`, the FP32 step graph, which defaults to
    `graph` in FP32 arithmetic. A `BweError` is raised if it is too far off.
    """
    contract = Contract.of(graph)
    target, trt = import_tensorrt(target or ("rtx" if compute_capabilities else None))
    if compute_capabilities and target != "rtx":
        raise BweError("--target tensorrt builds for the local GPU; only --target rtx takes compute capabilities")
    adapted = adapt(graph, optimize=optimize)
    problems = lint(adapted)

    precision, measured, not_run_because, device = contract.precision, None, "", None
    with ExitStack() as stack:
        try:
            device = stack.enter_context(closing(Device()))
            stack.enter_context(device.current())
            if target == "rtx" and device.capability == "7.5":  # the one generation that a default plan leaves out
                compute_capabilities = compute_capabilities or [device.capability]
        except NoGpuError as error:
            if target == "tensorrt":
                raise NoGpuError(f"{error}, and TensorRT builds on one; --target rtx needs none") from None
            not_run_because = str(error)
        with _one_build:
            build = partial(_build, target, trt, device, compute_capabilities, problems)
            try:
                plan, layers = build(adapted)
            except _CompilerError as error:
                if not optimize:
                    raise
                log.warning("TensorRT failed on the optimised graph; trying again with the plain one")
                log.debug("%s", error)
                plan, layers = build(adapt(graph, optimize=False))
        try:
            measured = None if not_run_because else check_engine(plan, graph, reference)
        except OldDriverError as error:  # the plan is sound, and may be meant for another machine
            not_run_because = str(error)
        except UnloadablePlanError:
            assert device
            if target == "tensorrt" or device.capability in (compute_capabilities or _rtx_capabilities(trt)):
                raise
            not_run_because = f"it is not for this GPU, whose compute capability is {device.capability}"
    builder = f"{MODULES[target]} {trt.__version__}"
    quantized = sum(node.op_type == "DequantizeLinear" and len(node.attribute) > 0 for node in graph.graph.node)
    return Engine(
        plan, builder, precision, layers if target == "rtx" else [], quantized, problems, measured, not_run_because
    )


def _rtx_capabilities(trt: Any) -> dict[str, Any]:
    members = {name[2:]: value for name, value in trt.ComputeCapability.__members__.items() if name.startswith("SM")}
    return {f"{digits[:-1]}.{digits[-1]}": value for digits, value in members.items()}


def _build(
    target: str, trt: Any, device: Device | None, capabilities: Sequence[str], hints: list[str], model: onnx.ModelProto
) -> tuple[bytes, list[str]]:
    messages = Messages.of(trt)
    builder = messages.start(trt.Builder, target, device)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, messages.logger)
    if not parser.parse(model.SerializeToString()):
        first = parser.get_error(0)
        hint = f" ({hints[0]})" if hints else ""
        raise BweError(f"TensorRT cannot take {first.node_operator()} node {first.node_name()}: {first.desc()}{hint}")
    messages.errors.clear()  # what did not stop the parser is not the cause of a later failure
    name = Contract.of(model).to_json()
    if len(name) > MAX_NAME_BYTES:
        raise BweError(
            f"the graph's signals and their names take more than the {MAX_NAME_BYTES} bytes that a plan holds"
        )
    network.name = name

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)  # what is FP32 in the graph is so because ten bits are too few
    if capabilities:
        known, wanted = _rtx_capabilities(trt), list(dict.fromkeys(capabilities))
        if unknown := [capability for capability in wanted if capability not in known]:
            raise BweError(
                f"TensorRT for RTX has no compute capability {unknown[0]}, only {', '.join(known)}; for a Jetson or "
                "another GPU, copy the step graph there and use --target tensorrt"
            )
        config.num_compute_capabilities = len(wanted)
        for index, capability in enumerate(wanted):
            if not config.set_compute_capability(known[capability], index):
                raise BweError(f"TensorRT refused compute capability {capability}: {messages.cause()}")

    layers: list[str] = []
    messages.listener = lambda text: layers.extend(_LAYER_LINE.findall(text))
    try:
        plan = builder.build_serialized_network(network, config)
    finally:
        messages.listener = None
    if plan is None:
        raise _CompilerError(f"TensorRT could not build the engine, but may at another --hop ({messages.cause()})")
    return bytes(plan), layers


def _is_int8_product(line: str) -> bool:
    inputs = line.partition("Inputs:")[2].partition("Outputs:")[0]
    return bool(re.search(r"LayerType: \w*(gemm|correlation|fusion)", line)) and inputs.count("Datatype: Int8") > 1
