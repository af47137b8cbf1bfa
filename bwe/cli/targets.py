"""What `bwe-export --target` can make of a step graph. A target's code is imported only when it is chosen."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bwe.contract import Contract
from bwe.store.files import replacing

if TYPE_CHECKING:
    from onnx import ModelProto

    from bwe.export.origin import Origin


@dataclass(frozen=True)
class Export:
    """`graph` has been written to `path`; `source` is the same before its precision was changed."""

    graph: ModelProto
    source: ModelProto
    path: Path
    args: argparse.Namespace


@dataclass(frozen=True)
class ExportTarget:
    """`check(source, folder, origin)` may refuse before anything is written; `build` follows the step graph.

    `streams(args)` is the number of streams to export the graph with.
    """

    makes: str
    build: Callable[[Export], None] = lambda export: None
    check: Callable[[ModelProto, Path, Origin], None] = lambda source, folder, origin: None
    streams: Callable[[argparse.Namespace], int] = lambda args: 1 if args.streams is None else args.streams


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    print(f"wrote {path}", flush=True)


def _files(makes: str, package: str, thing: str, *options: str) -> ExportTarget:
    """A package of `bwe.targets` with `check_<thing>`, and `write_<thing>(graph, folder, *options).describe()`."""

    def call(verb: str, *arguments: Any) -> Any:
        return getattr(import_module(f"bwe.targets.{package}"), f"{verb}_{thing}")(*arguments)

    def build(export: Export) -> None:
        written = call("write", export.graph, export.args.output, *(getattr(export.args, name) for name in options))
        print(*written.describe(), sep="\n")

    return ExportTarget(makes, build, lambda *arguments: call("check", *arguments))


def _build_engine(export: Export) -> None:
    from bwe.runtime.tensorrt import NoTensorRTError
    from bwe.targets.tensorrt import build_engine

    args = export.args
    try:
        engine = build_engine(
            export.graph,
            args.target,
            compute_capabilities=args.compute_capability,
            optimize=not args.no_optimize,
            reference=export.source if Contract.of(export.source).precision == "fp32" else None,
        )
    except NoTensorRTError as error:
        if args.target or args.compute_capability:
            raise
        print(f"no engine was built: {error}")
        return
    print(*engine.describe(), sep="\n")
    write_file(export.path.with_suffix(".plan"), engine.plan)


def _served_streams(args: argparse.Namespace) -> int:
    from bwe.targets.triton import graph_streams

    return graph_streams(args.model, args.backend, args.streams)


ANY_ENGINE = ExportTarget("an engine, with whichever TensorRT is installed", _build_engine)
TARGETS = {
    "onnx": ExportTarget("nothing"),
    "rtx": ExportTarget("an engine for RTX GPUs", _build_engine),
    "tensorrt": ExportTarget("an engine for the local GPU", _build_engine),
    "c": _files("a CMake project", "c", "project", "cpu"),
    "ladspa": _files("an audio plugin", "ladspa", "plugin"),
    "wasm": _files("WebAssembly, with a worklet and a page", "wasm", "site"),
    "triton": replace(
        _files("a Triton model repository", "triton", "repository", "backend", "streams"), streams=_served_streams
    ),
}
