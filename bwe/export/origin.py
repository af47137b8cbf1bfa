"""Which model an exported file was made from, so that an export never replaces another model's files."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bwe.contract import Contract
from bwe.errors import BweError
from bwe.export.reading import read_model
from bwe.graph.report import is_step_graph, metadata
from bwe.runtime.tensorrt import plan_contract
from bwe.store import sources
from bwe.store.cache import digest

KEY = "bwe.origin"


@dataclass(frozen=True)
class Origin:
    """`place` is a bundled name, or a digest of the model's path from the output folder; `content` is one of the model.

    Both are None for a graph that `bwe-export` did not write.
    """

    name: str
    weights: str | None
    place: str | None = None
    content: str | None = None

    @classmethod
    def of(cls, graph: onnx.ModelProto) -> Origin:
        contract = Contract.of(graph)
        recorded = cls.from_json(metadata(graph)[KEY]) if KEY in metadata(graph) else cls("", None)
        return replace(recorded, name=contract.name, weights=contract.weights)

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Origin:
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError) as error:
            raise BweError(f"an earlier export's {KEY} record is damaged; choose another folder with -o") from error

    def check_replaces(self, other: Origin, path: Path) -> None:
        """Refuse unless `other`, which is at `path`, is this model: trained further in place, or moved unchanged."""
        if self.place and other.place:
            same = self.place == other.place or self.content == other.content
        else:
            same = self.name == other.name and (self.weights == other.weights or self.place in sources.BUNDLED)
        if not same:
            raise _taken(path)


def trace(models: Sequence[str], step: onnx.ModelProto, folder: Path) -> Origin:
    """The origin of `step`, the step graph of `models`, on its way into `folder`."""
    first, *others = origins = [_traced(model, Origin.of(step), folder) for model in models]
    if not others:
        return first
    place, content = (json.dumps([getattr(each, key) for each in origins]).encode() for key in ("place", "content"))
    return replace(first, place=digest(place), content=digest(content))


def _traced(model: str, known: Origin, folder: Path) -> Origin:
    source = sources.find(model)
    path = Path(os.path.relpath(Path(model).resolve(), folder.resolve()))
    # A step graph's own place was measured from its folder, and means nothing from another.
    if known.place in sources.BUNDLED or (known.place and path.parent == Path()):
        return known
    content = f"{source.weights} {source.variant}".encode() if source else read_model(model).SerializeToString()
    place = model if model in sources.BUNDLED else digest(os.fsencode(path))
    return replace(known, place=place, content=known.content or digest(content))


def check_files(origin: Origin, path: Path) -> None:
    """Refuse to write a step graph to `path` if that, or a plan of the same name, is another model's.

    A damaged file is nobody's, and is replaced.
    """
    graph, plan, owner = onnx.ModelProto(), path.with_suffix(".plan"), None
    with suppress(DecodeError):
        graph = onnx.load(path, load_external_data=False) if path.is_file() else graph
    if graph.graph.node and not is_step_graph(graph):
        raise _taken(path)
    with suppress(BweError):
        if is_step_graph(graph):
            owner = Origin.of(graph), path
        elif plan.is_file():
            contract = plan_contract(plan)
            owner = Origin(contract.name, contract.weights), plan
    if owner:
        origin.check_replaces(*owner)


def _taken(path: Path) -> BweError:
    return BweError(f"{path} holds another model; give this one a --name, choose another folder with -o, or delete it")
