"""The step-graph contract: what a runtime must know to drive a graph one hop at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from bwe.errors import BweError, check_version

if TYPE_CHECKING:
    from onnx import ModelProto

METADATA_KEY = "bwe.stream"
IN_PLACE_KEY = "bwe.in_place"  # state outputs that may share their input's buffer, as a JSON list
TAILS_KEY = "bwe.tails"  # state outputs of which only the end is the next input, likewise
VERSION = 2
MAX_STEPS = 1 << 24  # of a hop or a delay
PRECISIONS = ("fp32", "fp16", "int8")
STATE_IN = "state_in_"
STATE_OUT = "state_out_"
SIDE_INFO, ADDED_DB = "side_info", "added_db"  # the inputs that callers may give by keyword
ADDED_DB_RANGE = (-100, 20)


def is_state(name: str) -> bool:
    return name.startswith((STATE_IN, STATE_OUT))


def state_names(key: int | str) -> tuple[str, str]:
    """The input and the output of one state."""
    return f"{STATE_IN}{key}", f"{STATE_OUT}{key}"


def next_state(name: str) -> str:
    """The output that becomes the state input `name` on the next hop."""
    return STATE_OUT + name.removeprefix(STATE_IN)


def state_pairs(names: Iterable[str]) -> dict[str, str]:
    """For each state input among `names`, its output."""
    return {name: next_state(name) for name in names if name.startswith(STATE_IN)}


@dataclass(frozen=True)
class Signal:
    """One input or output. `hop`, `delay` and `slack` count steps along `axis`, which is None if there is no time.

    Values lie in `range`, or are `lost` if they did not arrive. An input may be `slack` late or too long.
    """

    axis: int | None
    hop: int
    delay: int = 0
    rate: int | None = None
    range: Sequence[float] | None = None
    lost: int | None = None
    slack: int = 0


@dataclass(frozen=True)
class Member:
    """One of the models that a graph was composed of. `inputs` holds the rate of each of its own inputs."""

    name: str
    weights: str | None
    inputs: dict[str, int | None]


@dataclass(frozen=True)
class Contract:
    """The JSON in a step graph's `bwe.stream` metadata entry and in a plan's network name.

    `weights` identifies the trained weights of our own models; a guided encoder and its decoder share it.
    A model that `only_adds` gives its input back untouched, plus whatever that lacks.
    """

    inputs: dict[str, Signal]
    outputs: dict[str, Signal]
    name: str = "model"
    precision: str = "fp32"
    streams: int = 1
    weights: str | None = None
    only_adds: bool = False
    members: list[Member] = field(default_factory=list)

    def member(self) -> Member:
        """This model, as a graph that is composed of it records it."""
        return Member(self.name, self.weights, {name: signal.rate for name, signal in self.inputs.items()})

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Contract:
        try:
            fields = json.loads(text)
            check_version("this model", version := fields.pop("version"), VERSION)
            for side in ("inputs", "outputs"):
                if version == 1 and fields.get("weights") and SIDE_INFO in fields[side]:  # the name implied these
                    fields[side][SIDE_INFO] |= {"range": [0, 15], "lost": -1, "slack": 8}
                fields[side] = {name: Signal(**signal) for name, signal in fields[side].items()}
            contract = cls(**fields | {"members": [Member(**member) for member in fields.get("members", ())]})
            for signal in (*contract.inputs.values(), *contract.outputs.values()):
                numbers = signal.axis or 0, signal.hop, signal.delay, signal.rate or 0, signal.slack, contract.streams
                low, high = signal.range or (0, 0)
                whole = all(type(number) is int and 0 <= number <= MAX_STEPS for number in numbers)
                if not (whole and high - low >= 0 and (signal.axis is None or signal.hop)):
                    raise ValueError(signal)
            return contract
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BweError(
                f"the model's {METADATA_KEY} metadata is damaged; export it again with bwe-export"
            ) from error

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], name: str = "this") -> Contract:
        if METADATA_KEY not in metadata:
            raise BweError(f"{name} is an offline graph, which cannot stream; make a step graph of it with bwe-export")
        return cls.from_json(metadata[METADATA_KEY])

    @classmethod
    def of(cls, graph: ModelProto, name: str = "this") -> Contract:
        return cls.from_metadata({entry.key: entry.value for entry in graph.metadata_props}, name)
