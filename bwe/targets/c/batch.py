"""The C that advances a tile of streams, with weights packed for that and scratch of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from bwe.runtime.native import SMALLEST_TILE
from bwe.targets.c.emit import function_text
from bwe.targets.c.expression import Role, View
from bwe.targets.c.lower import Program, lower
from bwe.targets.c.memory import Lives, Memory, lives_of
from bwe.targets.c.schedule import Nest, schedule
from bwe.targets.c.source import TEMPLATES, GeneratedC, Unit
from bwe.targets.c.tiling import InTurn, Move, Pack, Tile, Together, interleaved_streams, is_own

_CALLS_A_LOOP = 48  # over the streams: few enough that their code and weights stay cached for the next stream
_LARGE_BLOCK = 16384  # bytes of a stream's state; many streams' blocks of this size outgrow the last cache
_MOST_LARGE_BLOCKS = 8  # of a stream, that wait to be fetched
_LINE_BYTES = 64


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
    """`blocks` are the parts of a stream's state that it uses, each as its start and its bytes."""

    work: Nest | Move | Pack
    in_turn: bool = False
    blocks: Sequence[tuple[View, int]] = ()

    @property
    def accesses(self) -> Sequence[View]:
        if isinstance(self.work, Nest):
            return self.work.accesses
        return (self.work.own, self.work.scratch) if isinstance(self.work, Move) else (self.work.codes, self.work.quads)

    @property
    def turns(self) -> int:
        """Of the innermost loop, if this is a product for the whole tile."""
        if not isinstance(self.work, Nest) or self.in_turn or not self.work.inner or self.work.lanes.reduces:
            return 0
        return math.prod(loop.size for loop in (*self.work.outer, *self.work.inner))


def generate_tile(source: GeneratedC) -> GeneratedTile:
    """The states lie as in `source`, so a stream may take one hop in a tile and the next alone."""
    streams = interleaved_streams(source.program, source.memory, source.target)
    program, own = _lowered_for_tile(source, bool(streams))
    tile, calls = Tile(program, streams or SMALLEST_TILE, bool(streams)), []
    for step in tile.steps:
        if isinstance(step, Together | InTurn):
            blocks = step.blocks() if isinstance(step, InTurn) else []
            first, *others = (_Call(nest, isinstance(step, InTurn)) for nest in schedule(step.kernel, source.target))
            calls += [replace(first, blocks=blocks), *others]
        else:
            calls.append(_Call(step))
    groups: list[list[_Call]] = []
    for in_turn, adjacent in groupby(calls, lambda call: call.in_turn):
        run, size = list(adjacent), _CALLS_A_LOOP if in_turn else 1
        groups += [run[start : start + size] for start in range(0, len(run), size)]
    writer = _Writer(tile, own, Memory(_lives(tile, groups)), Unit(source.target))
    statements = [*writer.statements(groups), _for_each_stream(own.turns())]
    parameters = {"w": "const unsigned char *", "t": "unsigned char *", "streams": "void *const *"}
    facts = {"TILE": tile.streams, "POINTERS": 1 + len(own.signals), "BLOCKS": tile.streams * _MOST_LARGE_BLOCKS}
    facts["QUEUE_OFFSET"] = writer.memory.size
    helpers = "".join(f"#define {name} {value}\n" for name, value in facts.items())
    text = writer.unit.text("run_tile", parameters, statements, helpers + (TEMPLATES / "tile.c").read_text("utf-8"))
    queue_bytes = _LINE_BYTES + 16 * facts["BLOCKS"]
    return GeneratedTile(text, writer.memory.weights, tile.streams, writer.memory.size + queue_bytes)


def _lowered_for_tile(source: GeneratedC, interleaved: bool) -> tuple[Program, Memory]:
    """A tile uses every weight several times and may fill its vectors with streams, so it suits other algorithms."""
    target = replace(source.target, words_from=source.target.words_from and 1, interleaved=interleaved)
    program = lower(source.graph, target)
    memory = source.memory.for_program(source.program, program)
    return (program, memory) if memory else (source.program, source.memory)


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

    def statements(self, groups: Sequence[Sequence[_Call]]) -> list[str]:
        """Large states wait for memory and products for arithmetic, so products fetch the states that come next."""
        statements: list[str] = []
        start = 0
        for end, group in enumerate(groups):
            large = [block for call in group for block in call.blocks if block[1] >= _LARGE_BLOCK][:_MOST_LARGE_BLOCKS]
            if large and (turns := sum(earlier[0].turns for earlier in groups[start:end])):
                step = min(_LINE_BYTES, math.ceil(self.tile.streams * sum(size for _, size in large) / turns))
                queued = [f"enqueue(QUEUE, {self.own.address(view)}, {size});" for view, size in large]
                statements += [f"start_queue(QUEUE, {step});", _for_each_stream(queued)]
                statements += [self.statement(each, fetching=True) for each in groups[start : end + 1]]
                start = end + 1
        return statements + [self.statement(group, fetching=False) for group in groups[start:]]

    def statement(self, group: Sequence[_Call], fetching: bool) -> str:
        if not group[0].in_turn:
            return self.call(group[0], fetching)
        lines: list[str] = []
        for call in group:
            small = ((self.own.address(view), size) for view, size in call.blocks if size < _LARGE_BLOCK)
            fetches = (f"FETCH_FOR_NEXT_STREAM({address}, {size});" for address, size in small)
            lines += [*(line for line in fetches if line not in lines), self.call(call, fetching)]
        return _for_each_stream(lines)

    def call(self, call: _Call, fetching: bool) -> str:
        work, addresses = call.work, [self.address(view, call.in_turn) for view in call.accesses]
        if isinstance(work, Move):
            return f"MOVE({'interleave' if work.inwards else 'deinterleave'}, {', '.join(addresses)}, {work.count});"
        if isinstance(work, Pack):
            bits, count = 8 * work.codes.buffer.dtype.itemsize, work.quads.buffer.size // self.tile.streams
            return f"pack_{bits}({', '.join(addresses)}, {count});"
        if not (fetching and call.turns):
            return self.unit.call(function_text(work), addresses)
        outer, _, innermost = function_text(work).removeprefix("(").rpartition("LOOP (")
        return self.unit.call(f"(fetch_queue *queue, {outer}FETCHING_LOOP ({innermost}", ["QUEUE", *addresses])
