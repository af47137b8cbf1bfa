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
from bwe.targets.c.nest import Nest
from bwe.targets.c.schedule import schedule
from bwe.targets.c.source import TEMPLATES, GeneratedC, Unit
from bwe.targets.c.tiling import InTurn, Move, Pack, Tile, Together, interleaved_streams, is_own

_CALLS_A_LOOP = 48  # over the streams: few enough that their code and weights stay cached for the next stream
_LARGE_BLOCK = 16384  # bytes of a stream's state; many streams' blocks of this size outgrow the last cache
_QUEUED_BYTES = 24  # of a `fetch_block`
_LINE_BYTES = 64
_PRODUCTS_A_FETCH = 12  # of vectors, which take about as long as main memory needs for a line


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
    def fetches_a_turn(self) -> int:
        """The lines that memory can give in a turn of its innermost loop, if this is a product for the whole tile."""
        work = self.work
        if not isinstance(work, Nest) or self.in_turn or not work.inner or work.lanes.reduces:
            return 0
        return math.ceil(work.taps.size * work.rows.size * work.lanes.size / work.width / _PRODUCTS_A_FETCH)

    @property
    def fetches(self) -> int:
        loops = (*self.work.outer, *self.work.inner) if isinstance(self.work, Nest) else ()
        return self.fetches_a_turn * math.prod(loop.size for loop in loops)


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
    facts = {"TILE": tile.streams, "POINTERS": 1 + len(own.signals), "QUEUE_OFFSET": writer.memory.size}
    helpers = "".join(f"#define {name} {value}\n" for name, value in facts.items())
    text = writer.unit.text("run_tile", parameters, statements, helpers + (TEMPLATES / "tile.c").read_text("utf-8"))
    queue_bytes = _LINE_BYTES + _QUEUED_BYTES * writer.longest_queue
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


@dataclass
class _Writer:
    tile: Tile
    own: Memory
    memory: Memory
    unit: Unit
    longest_queue: int = 0  # in blocks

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
            products = [index for index in range(start, end) if groups[index][0].fetches]
            if products and any(size >= _LARGE_BLOCK for call in group for _, size in call.blocks):
                fetching = groups[products[0] : end + 1]
                statements += [self.statement(each, fetching=False) for each in groups[start : products[0]]]
                statements += [*self.queued(fetching), *(self.statement(each, fetching=True) for each in fetching)]
                start = end + 1
        return statements + [self.statement(group, fetching=False) for group in groups[start:]]

    def queued(self, groups: Sequence[Sequence[_Call]]) -> list[str]:
        """The statements that fill the queue with the state of these groups, at the pace of their products."""
        states = [self.blocks(group) for group in groups]
        total = self.tile.streams * sum(size + _LINE_BYTES for blocks in states for _, size in blocks)
        step = min(_LINE_BYTES, math.ceil(total / sum(group[0].fetches for group in groups)))
        statements, count = [], 0
        for blocks in filter(None, states):
            place = f"QUEUE->blocks + s * {len(blocks)}"
            lines = [f"enqueue({place} + {i}, {at}, {size}, {step});" for i, (at, size) in enumerate(blocks, count)]
            statements.append(_for_each_stream(lines))
            count += self.tile.streams * len(blocks)
        self.longest_queue = max(self.longest_queue, count + 1)
        return [*statements, f"start_queue(QUEUE, {count});"]

    def blocks(self, calls: Sequence[_Call]) -> list[tuple[str, int]]:
        return list(dict.fromkeys((self.own.address(view), size) for call in calls for view, size in call.blocks))

    def statement(self, group: Sequence[_Call], fetching: bool) -> str:
        if not group[0].in_turn:
            return self.call(group[0], fetching)
        lines: list[str] = []
        for call in group:
            small = [] if fetching else [block for block in self.blocks([call]) if block[1] < _LARGE_BLOCK]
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
        if not (fetching and call.fetches_a_turn):
            return self.unit.call(function_text(work), addresses)
        outer, _, innermost = function_text(work).removeprefix("(").rpartition("LOOP (")
        text = f"(fetch_queue *queue, {outer}FETCHING_LOOP ({call.fetches_a_turn}, {innermost}"
        return self.unit.call(text, ["QUEUE", *addresses])
