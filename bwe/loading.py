"""`bwe.load`: from a name or a file to a running model. The exporter is imported only when the cache misses."""

from __future__ import annotations

import functools
import logging
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bwe.contract import METADATA_KEY, PRECISIONS, Contract
from bwe.errors import BweError
from bwe.runtime import native
from bwe.runtime.backend import Backend
from bwe.runtime.model import Model
from bwe.runtime.route import Route, ends
from bwe.store import cache, sources

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

BACKENDS = ("auto", "native", "onnx", "tensorrt")
PLAN_SUFFIXES = (".plan", ".engine", ".trt")

_PACKAGE = Path(__file__).parent
_GRAPH, _CONTRACT, _PLAN, _REFUSAL = "step.onnx", "contract.json", "engine.plan", "refusal.txt"
_MOST_BYTES_READ = 1 << 20  # of a file in the package; reading the largest weights would slow every start
_EXTERNAL_DATA = b"\x0a\x08location"  # the key of a tensor's file, as protobuf writes it


def load(
    model: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    backend: str = "auto",
    precision: str | None = None,
    *,
    input_rate: int | None = None,
    output_rate: int | None = None,
    hop: int | None = None,
    states: Mapping[str, str] | None = None,
) -> Model:
    """Load a bundled model by name, or a checkpoint, step graph or TensorRT plan by path.

    `auto` is generated C, or ONNX Runtime where that cannot be built; a plan runs on TensorRT. The default precision
    is a file's own, or the model's usual one on that backend.

    Several models run in the order given. They become one graph, with the resampling from `input_rate` and to
    `output_rate`, that takes `hop` input samples a step. The defaults are the models' own rates and the shortest hop.

    An ONNX file with caches of its own is adopted. It states no rate, so it is taken to have that of its input. Alone,
    it takes `hop` as `export_stream` does, and `states` holds each cache's output by its input, if that is not plain.
    """
    models = [os.fspath(each) for each in ([model] if isinstance(model, str | os.PathLike) else model)]
    if not models:
        raise BweError("the list of models is empty")
    if len(models) == 1 and _is_plan(models[0]) and (input_rate, output_rate, hop) == (None, None, None):
        return load_plan(Path(models[0]), backend, precision)
    recipes = [_Recipe.of(each, precision) for each in models]
    if states and all(recipe.adoption is None for recipe in recipes):
        raise BweError("states= is for an ONNX file with caches of its own, which no step graph or bundled model is")
    for index, recipe in enumerate(recipes):
        if recipe.adoption is not None:
            rate = ends(recipes[index - 1].contract())[1].rate if index else input_rate
            options = {"input_rate": rate, "hop": hop if len(recipes) == 1 else None, "states": dict(states or {})}
            recipes[index] = replace(recipe, adoption=options)
    if len(recipes) == 1 and recipes[0].adoption is not None:
        input_rate, hop = None, output_rate and hop
    return Request(tuple(recipes), backend, input_rate, output_rate, hop)()


def _is_plan(model: str) -> bool:
    return Path(model).suffix.lower() in PLAN_SUFFIXES and Path(model).is_file()


def load_plan(path: Path, backend: str = "auto", precision: str | None = None) -> Model:
    """Load a TensorRT plan, whatever its file is called."""
    from bwe.runtime.tensorrt import TensorRTBackend

    if backend not in ("auto", "tensorrt"):
        raise BweError(f"{path} is a TensorRT plan; the {backend} backend needs the .onnx step graph beside it")
    model = Model(TensorRTBackend(path), request=functools.partial(load_plan, path.absolute()))
    if precision not in (None, model.precision):
        model.close()
        raise BweError(f"{path} was built in {model.precision}; build a {precision} plan with bwe-export")
    return model


@dataclass(frozen=True)
class Request:
    """The arguments of a `load`, which calling it carries out. It is what a `Model` pickles as."""

    recipes: tuple[_Recipe, ...]
    backend: str = "auto"
    input_rate: int | None = None
    output_rate: int | None = None
    hop: int | None = None

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise BweError(f"there is no backend {self.backend!r}; choose from {', '.join(BACKENDS)}")

    @classmethod
    def of(cls, model: str, backend: str = "auto", precision: str | None = None) -> Request:
        return cls((_Recipe.of(model, precision),), backend)

    @property
    def is_plain(self) -> bool:
        """Whether this asks for one model as it is."""
        return len(self.recipes) == 1 and (self.input_rate, self.output_rate, self.hop) == (None, None, None)

    def route(self) -> Route:
        return Route.plan([recipe.contract() for recipe in self.recipes], self.input_rate, self.output_rate, self.hop)

    def __call__(self) -> Model:
        route = None if self.is_plain else self.route()

        def recipe(hop: int | None, streams: int) -> _Recipe | _Composition:
            if not route:
                return replace(self.recipes[0], hop=hop, streams=streams)
            return _Composition.of(self.recipes, replace(route, hop=hop or route.hop), streams)

        loaded = _open(recipe(None, 1), self.backend)
        if not all(each.native_precision for each in self.recipes):  # a step graph cannot be exported again
            return Model(loaded, request=self)
        name = loaded.name  # a fallback is not tried, or announced, a second time
        return Model(loaded, lambda hop, streams: _open(recipe(hop, streams), name), self)


@dataclass(frozen=True)
class _Recipe:
    """All that decides one model's step graph."""

    model: str
    identity: str
    precision: str | None
    native_precision: str | None = None  # the default there, or None for a file that is a step graph already
    hop: int | None = None
    streams: int = 1
    adoption: dict[str, Any] | None = field(default=None, hash=False)  # the options, for an ONNX file with no contract

    @classmethod
    def of(cls, model: str, precision: str | None) -> _Recipe:
        if precision not in (None, *PRECISIONS):
            raise BweError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")
        place = model if model in sources.BUNDLED else str(Path(model).absolute())
        if source := sources.find(model):
            return cls(place, f"{source.name} {source.variant} {source.weights}", precision, source.precision)
        if not Path(model).is_file():
            raise BweError(f"{model} is neither a file nor a bundled model ({', '.join(sources.BUNDLED)})")
        if _is_plan(model):
            raise BweError(
                f"{model} is a TensorRT plan, so its models, rates and hop are fixed; give them to bwe-export"
            )
        content = _content(Path(model))
        return cls(place, cache.digest(content), precision, adoption=None if METADATA_KEY.encode() in content else {})

    def on(self, backend: str) -> _Recipe:
        """This recipe with the precision that `backend` runs by default."""
        if self.precision or not self.native_precision:
            return self
        return replace(self, precision={"native": self.native_precision, "onnx": "fp32", "tensorrt": "fp16"}[backend])

    def key(self) -> list[object]:
        adoption = self.adoption is not None and repr((Path(self.model).stem, self.adoption))
        return [_package_digest(), self.identity, self.precision, self.hop, self.streams, adoption]

    def contract(self) -> Contract:
        """Kept apart from the graph, which only onnx can read."""

        def build(directory: Path) -> None:
            (directory / _CONTRACT).write_text(Contract.of(unconverted.graph()).to_json())

        unconverted = self._unconverted()
        return Contract.from_json((cache.entry([*unconverted.key(), "contract"], build) / _CONTRACT).read_text())

    def graph(self) -> onnx.ModelProto:
        is_made = self.precision or self.adoption is not None
        return _read_step_graph(cache.entry(self.key(), self._export) / _GRAPH if is_made else self._unchanged())

    def _unconverted(self) -> _Recipe:
        return replace(self, precision=self.native_precision and "fp32")

    def _unchanged(self) -> Path:
        """The model's place, unless it now holds what the cache must not keep under this key."""
        if _Recipe.of(self.model, None).identity != self.identity:
            raise BweError(f"{self.model} has changed since it was loaded; load it again")
        return Path(self.model)

    def _export(self, directory: Path) -> None:
        if self != self._unconverted():
            from bwe.calibration.conversion import convert

            graph = convert(self._unconverted().graph(), self.precision or "fp32")
        elif self.adoption is not None:
            from bwe.export.pipeline import adopted_file

            graph = adopted_file(self._unchanged(), **self.adoption)
        else:
            from bwe.export.pipeline import source_graph

            log.info("preparing %s, which is done only once", self.model)
            graph = source_graph(self._unchanged(), hop=self.hop, streams=self.streams)
        (directory / _GRAPH).write_bytes(graph.SerializeToString())


@dataclass(frozen=True)
class _Composition:
    """The same for a route. Each model is exported and converted alone, so a new pair of rates repeats neither."""

    recipes: tuple[_Recipe, ...]
    route: Route

    @classmethod
    def of(cls, recipes: Sequence[_Recipe], route: Route, streams: int) -> _Recipe | _Composition:
        fitted, own_hops = [], [ends(contract)[0].hop for contract in route.contracts]
        for recipe, hop, own_hop in zip(recipes, route.model_hops(), own_hops, strict=True):
            fitted.append(
                replace(recipe, hop=hop if recipe.native_precision and hop != own_hop else None, streams=streams)
            )
        alone = route.is_one_model and route.hop in (fitted[0].hop, own_hops[0])
        return fitted[0] if alone else cls(tuple(fitted), route)

    def on(self, backend: str) -> _Composition:
        return replace(self, recipes=tuple(recipe.on(backend) for recipe in self.recipes))

    def key(self) -> list[object]:
        route = self.route
        return [*(recipe.key() for recipe in self.recipes), route.input_rate, route.output_rate, route.hop]

    def graph(self) -> onnx.ModelProto:
        from bwe.export.composition import compose

        steps = [recipe.graph() for recipe in self.recipes]
        log.info("preparing %s, which is done only once", self.route.name())
        return compose(steps, self.route)


def _read_step_graph(path: Path) -> onnx.ModelProto:
    import onnx

    try:
        graph = onnx.load(path, format="protobuf")
        onnx.checker.check_model(graph)
    except Exception as error:  # the parser's and the checker's errors share no base class
        raise BweError(f"{path} is damaged, or is not an ONNX file: {str(error).splitlines()[0]}") from error
    Contract.of(graph, str(path))
    return graph


def _open(recipe: _Recipe | _Composition, backend: str) -> Backend:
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


def _onnx(recipe: _Recipe | _Composition) -> Backend:
    from bwe.runtime.onnx import OnnxBackend

    def build(directory: Path) -> None:
        from bwe.graph.report import REPORT_KEY, metadata
        from bwe.targets.ort import tune

        graph = recipe.graph()
        # The passes read the exporter's dialect, which a step graph written by hand need not keep to.
        (directory / _GRAPH).write_bytes((tune(graph) if REPORT_KEY in metadata(graph) else graph).SerializeToString())

    return OnnxBackend(cache.entry([*recipe.key(), "onnx", platform.machine()], build) / _GRAPH)


def _native(recipe: _Recipe | _Composition) -> Backend:
    def build(directory: Path) -> None:
        from bwe.targets.c import build_library

        graph = recipe.graph()
        try:
            if Contract.of(graph).streams != 1:
                raise native.UnsupportedOperatorError("generated C does not drive a graph of several streams")
            build_library(graph, directory)
        except native.UnsupportedOperatorError as error:
            (directory / _REFUSAL).write_text(str(error), "utf-8")  # so that the next load need not find out again

    def build_tile(directory: Path) -> None:
        from bwe.targets.c import build_tile_library

        build_tile_library(recipe.graph(), directory)

    def entry(kind: str, fill: Callable[[Path], None]) -> Path:
        return cache.entry([*recipe.key(), kind, native.cache_key()], fill)

    directory = entry("native", build)
    if (directory / _REFUSAL).exists():
        raise native.UnsupportedOperatorError((directory / _REFUSAL).read_text("utf-8"))
    return native.NativeBackend(directory, functools.partial(entry, "native tile", build_tile))


def _tensorrt(recipe: _Recipe | _Composition) -> Backend:
    from bwe.runtime import cuda, tensorrt

    def build(directory: Path) -> None:
        from bwe.targets.tensorrt import build_engine

        (directory / _PLAN).write_bytes(build_engine(recipe.graph(), None).plan)

    with closing(cuda.Device()) as device:  # without a GPU, this says so before minutes are spent on an engine
        key = [*recipe.key(), "tensorrt", tensorrt.cache_key(device)]
        return tensorrt.TensorRTBackend(cache.entry(key, build) / _PLAN)


def _content(path: Path) -> bytes:
    """An ONNX file, with the weights that it keeps in other files."""
    content = path.read_bytes()
    if _EXTERNAL_DATA not in content:  # only a graph that names such a file pays for importing onnx
        return content
    from bwe.export.reading import read_model

    return read_model(path).SerializeToString()


@functools.cache
def _package_digest() -> str:
    """Identifies all the installed code and data, so that no upgrade or edit meets a stale entry."""
    return cache.digest(cache.checksums(_PACKAGE, _MOST_BYTES_READ).encode())
