"""`bwe.load`: from a name or a file to a running model. The exporter is imported only when the cache misses."""

from __future__ import annotations

import functools
import logging
import os
import platform
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from bwe.contract import PRECISIONS, Contract
from bwe.errors import BweError
from bwe.runtime import native
from bwe.runtime.backend import Backend
from bwe.runtime.model import Model
from bwe.store import cache, sources

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

BACKENDS = ("auto", "native", "onnx", "tensorrt")
PLAN_SUFFIXES = (".plan", ".engine", ".trt")

_PACKAGE = Path(__file__).parent
_GRAPH, _PLAN, _REFUSAL = "step.onnx", "engine.plan", "refusal.txt"
_MOST_BYTES_READ = 1 << 20  # of a file in the package; reading the largest weights would slow every start
_EXTERNAL_DATA = b"\x0a\x08location"  # the key of a tensor's file, as protobuf writes it


def load(model: str | os.PathLike[str], backend: str = "auto", precision: str | None = None) -> Model:
    """Load a bundled model by name, or a checkpoint, step graph or TensorRT plan by path.

    `auto` is generated C, or ONNX Runtime where that cannot be built; a plan runs on TensorRT. The default precision
    is a file's own, or the model's usual one on that backend.
    """
    if backend not in BACKENDS:
        raise BweError(f"there is no backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if precision not in (None, *PRECISIONS):
        raise BweError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    model = os.fspath(model)
    if source := sources.find(model):
        recipe = _Recipe(model, f"{source.name} {source.variant} {source.weights}", precision, source)
        loaded = _open(recipe, backend)
        # A fallback is not tried, or announced, a second time.
        name = loaded.name
        return Model(loaded, lambda hop, streams: _open(replace(recipe, hop=hop, streams=streams), name))
    path = Path(model)
    if not path.is_file():
        raise BweError(f"{model} is neither a file nor a bundled model ({', '.join(sources.BUNDLED)})")
    if path.suffix.lower() in PLAN_SUFFIXES:
        return load_plan(path, backend, precision)
    return Model(_open(_Recipe(model, _identity(path), precision), backend))


def load_plan(path: Path, backend: str = "auto", precision: str | None = None) -> Model:
    """Load a TensorRT plan, whatever its file is called."""
    from bwe.runtime.tensorrt import TensorRTBackend

    if backend not in ("auto", "tensorrt"):
        raise BweError(f"{path} is a TensorRT plan; the {backend} backend needs the .onnx step graph beside it")
    model = Model(TensorRTBackend(path))
    if precision not in (None, model.precision):
        model.close()
        raise BweError(f"{path} was built in {model.precision}; build a {precision} plan with bwe-export")
    return model


@dataclass(frozen=True)
class _Recipe:
    """All that decides a step graph."""

    model: str
    identity: str
    precision: str | None
    source: sources.ModelSource | None = None  # None for a file that is a step graph already
    hop: int | None = None
    streams: int = 1

    def on(self, backend: str) -> _Recipe:
        """This recipe with the precision that `backend` runs by default."""
        if self.precision or not self.source:
            return self
        return replace(self, precision={"native": self.source.precision, "onnx": "fp32", "tensorrt": "fp16"}[backend])

    def key(self) -> list[object]:
        return [_package_digest(), self.identity, self.precision, self.hop, self.streams]

    def path(self) -> Path:
        if self.precision is None:
            return Path(self.model)
        return cache.entry(self.key(), self._export) / _GRAPH

    def graph(self) -> onnx.ModelProto:
        return _read_step_graph(self.path())

    def _export(self, directory: Path) -> None:
        from bwe.export.pipeline import step_graph

        if not self.source:
            _read_step_graph(Path(self.model))
        log.info("preparing %s, which is done only once", self.model)
        graph = step_graph(self.model, self.precision or "fp32", hop=self.hop, streams=self.streams)
        (directory / _GRAPH).write_bytes(graph.SerializeToString())


def _read_step_graph(path: Path) -> onnx.ModelProto:
    import onnx

    try:
        graph = onnx.load(path, format="protobuf")
        onnx.checker.check_model(graph)
    except Exception as error:  # the parser's and the checker's errors share no base class
        raise BweError(f"{path} is damaged, or is not an ONNX file: {str(error).splitlines()[0]}") from error
    Contract.of(graph, str(path))
    return graph


def _open(recipe: _Recipe, backend: str) -> Backend:
    if backend == "tensorrt":
        return _tensorrt(recipe.on("tensorrt"))
    if backend != "onnx":
        try:
            return _native(recipe.on("native"))
        except native.NativeUnavailableError as error:
            if backend == "native":
                raise
            log.warning("using ONNX Runtime: %s", error)
    return _onnx(recipe.on("onnx"))


def _onnx(recipe: _Recipe) -> Backend:
    from bwe.runtime.onnx import OnnxBackend

    def build(directory: Path) -> None:
        from bwe.graph.report import REPORT_KEY, metadata
        from bwe.targets.ort import tune

        graph = recipe.graph()
        # The passes read the exporter's dialect, which a step graph written by hand need not keep to.
        (directory / _GRAPH).write_bytes((tune(graph) if REPORT_KEY in metadata(graph) else graph).SerializeToString())

    return OnnxBackend(cache.entry([*recipe.key(), "onnx", platform.machine()], build) / _GRAPH)


def _native(recipe: _Recipe) -> Backend:
    def build(directory: Path) -> None:
        from bwe.targets.c import build_library

        graph = recipe.graph()
        try:
            if Contract.of(graph).streams != 1:
                raise native.UnsupportedOperatorError("generated C does not drive a graph of several streams")
            build_library(graph, directory)
        except native.UnsupportedOperatorError as error:
            (directory / _REFUSAL).write_text(str(error), "utf-8")  # so that the next load need not find out again

    directory = cache.entry([*recipe.key(), "native", native.cache_key()], build)
    if (directory / _REFUSAL).exists():
        raise native.UnsupportedOperatorError((directory / _REFUSAL).read_text("utf-8"))
    return native.NativeBackend(directory)


def _tensorrt(recipe: _Recipe) -> Backend:
    from bwe.runtime import cuda, tensorrt

    def build(directory: Path) -> None:
        from bwe.targets.tensorrt import build_engine

        (directory / _PLAN).write_bytes(build_engine(recipe.graph(), None).plan)

    with closing(cuda.Device()) as device:  # without a GPU, this says so before minutes are spent on an engine
        key = [*recipe.key(), "tensorrt", tensorrt.cache_key(device)]
        return tensorrt.TensorRTBackend(cache.entry(key, build) / _PLAN)


def _identity(path: Path) -> str:
    """Changes with a step graph's content, weights in other files included."""
    content = path.read_bytes()
    # Only a graph that names such a file pays for importing onnx.
    return cache.digest(_read_step_graph(path).SerializeToString() if _EXTERNAL_DATA in content else content)


@functools.cache
def _package_digest() -> str:
    """Identifies all the installed code and data, so that no upgrade or edit meets a stale entry."""
    return cache.digest(cache.checksums(_PACKAGE, _MOST_BYTES_READ).encode())
