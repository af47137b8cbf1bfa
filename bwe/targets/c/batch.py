"""The C that advances a tile of streams, with weights packed for that and scratch of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from bwe.targets.c.expression import Role, View
from bwe.targets.c.memory import Lives, Memory, lives_of
from bwe.targets.c.schedule import Nest, schedule
from bwe.targets.c.source import TEMPLATES, GeneratedC, Unit
from bwe.targets.c.tiling import InTurn, Move, Tile, is_own

_CALLS_A_LOOP = 16  # over the streams: few enough that their code and weights stay cached for the next stream


@dataclass(frozen=True)
class GeneratedTile:
    """`text` defines `static void run_tile(weights, scratch, streams)`.

    `streams` has POINTERS entries for each of TILE streams: its memory, as `run_hop` takes it, and then its signals.
    """

    text: str
    weights: bytes
    streams: int
    scratch_bytes: int


@dataclass(frozen=True)
class _Call:
    work: Nest | Move
    in_turn: bool = False

    @property
    def accesses(self) -> Sequence[View]:
        return self.work.accesses if isinstance(self.work, Nest) else (self.work.own, self.work.scratch)


def generate_tile(source: GeneratedC) -> GeneratedTile:
    """The states lie as in `source`, so a stream may take one hop in a tile and the next alone."""
    target, calls = source.target, []
    tile = Tile(source.program, source.memory, target)
    for step in tile.steps:
        works = [step] if isinstance(step, Move) else schedule(step.kernel, target)
        calls += [_Call(work, isinstance(step, InTurn)) for work in works]
    groups: list[list[_Call]] = []
    for in_turn, adjacent in groupby(calls, lambda call: call.in_turn):
        run, size = list(adjacent), _CALLS_A_LOOP if in_turn else 1
        groups += [run[start : start + size] for start in range(0, len(run), size)]
    writer = _Writer(tile, source.memory, Memory(_lives(tile, groups)), Unit(target))
    statements = [*map(writer.statement, groups), _for_each_stream(source.memory.turns())]
    parameters = {"w": "const unsigned char *", "t": "unsigned char *", "streams": "void *const *"}
    helpers = f"#define TILE {tile.streams}\n#define POINTERS {1 + len(source.memory.signals)}\n\n"
    helpers += (TEMPLATES / "tile.c").read_text("utf-8")
    text = writer.unit.text("run_tile", parameters, statements, helpers)
    return GeneratedTile(text, writer.memory.weights, tile.streams, writer.memory.size)


def _lives(tile: Tile, groups: Sequence[Sequence[_Call]]) -> Lives:
    """Of the tile's buffers. One that outlives a loop over the streams is busy throughout that loop.

    One that does not needs only a single stream's room, which all then use in turn, so it stays in the L1 cache.
    """
    lives = lives_of([view for view in call.accesses if not is_own(view)] for group in groups for call in group)
    bounds: list[tuple[int, int, bool]] = []  # of the group that each call is in
    for group in groups:
        bounds += [(len(bounds), len(bounds) + len(group) - 1, group[0].in_turn)] * len(group)
    for buffer, (first, last) in lives.items():
        if buffer.role is not Role.SCRATCH:
            continue
        if bounds[first] == bounds[last] and bounds[first][2] and not tile.interleaved:
            buffer.size //= tile.streams
            tile.pitch[buffer] = 0
        else:
            lives[buffer] = bounds[first][0], bounds[last][1]
    return lives


def _for_each_stream(statements: Sequence[str]) -> str:
    return "\n".join(["LOOP (s, TILE) {", "    STREAM(s);", *(f"    {line}" for line in statements), "  }"])


@dataclass(frozen=True)
class _Writer:
    tile: Tile
    own: Memory
    memory: Memory
    unit: Unit

    def address(self, view: View, in_turn: bool) -> str:
        if is_own(view):
            return self.own.address(view)
        pitch = self.tile.pitch.get(view.buffer.root()[0]) if in_turn else 0
        return self.memory.address(view, f"t + s * {pitch}" if pitch else "t")

    def statement(self, group: Sequence[_Call]) -> str:
        lines = []
        for call in group:
            addresses = [self.address(view, call.in_turn) for view in call.accesses]
            if isinstance(call.work, Nest):
                lines.append(self.unit.call(call.work, addresses))
            else:
                name = "interleave" if call.work.inwards else "deinterleave"
                lines.append(f"MOVE({name}, {', '.join(addresses)}, {call.work.count});")
        return _for_each_stream(lines) if group[0].in_turn else lines[0]
