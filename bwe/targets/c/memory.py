"""Where buffers live: weights and states in the order of their use, and scratch shared by lifetime."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence

from bwe.targets.c.expression import Buffer, Role, View
from bwe.targets.c.lower import Program, SignalBuffer

ALIGNMENT = 64
_COUNTER_BYTES = 4

Lives = dict[Buffer, tuple[int, int]]  # the first and last call that uses each buffer


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def lives_of(calls: Iterable[Sequence[View]]) -> Lives:
    lives: Lives = {}
    for time, accesses in enumerate(calls):
        for root in (view.buffer.root()[0] for view in accesses):
            lives[root] = lives.get(root, (time,))[0], time
    return lives


class Memory:
    """Offsets in the weights `w` and in the memory `m`, which holds ring counters, then states, then scratch.

    Weights and states lie in the order of their use, which suits the prefetcher.
    """

    def __init__(self, lives: Lives, signals: Sequence[SignalBuffer] = ()) -> None:
        self.signals = {signal.buffer: index for index, signal in enumerate(signals)}
        self.periods = sorted({buffer.ring[0] for buffer in lives if buffer.ring})
        self.offsets: dict[Buffer, int] = {}
        self.size, weight_bytes = aligned(len(self.periods) * _COUNTER_BYTES), 0
        contents: dict[bytes, int] = {}
        for buffer in lives:
            if buffer.data is not None:
                content = buffer.data.tobytes().ljust(aligned(buffer.nbytes), b"\0")
                if content not in contents:
                    contents[content] = weight_bytes
                    weight_bytes += len(content)
                self.offsets[buffer] = contents[content]
            elif buffer.role is Role.STATE:
                self.offsets[buffer] = self.size
                self.size += aligned(buffer.nbytes)
        self.weights, self.state_bytes = b"".join(contents), self.size
        self._share_scratch({buffer: life for buffer, life in lives.items() if buffer.role is Role.SCRATCH})

    def _share_scratch(self, lives: Mapping[Buffer, tuple[int, int]]) -> None:
        """First fit, shortest lives first: the busiest buffers then share the same few cache lines."""
        busy: dict[int, list[tuple[int, int]]] = {}  # the byte ranges in use at each time
        for buffer in sorted(lives, key=lambda buffer: lives[buffer][1] - lives[buffer][0]):
            times = range(lives[buffer][0], lives[buffer][1] + 1)
            offset, size = self.state_bytes, aligned(buffer.nbytes)
            for start, end in sorted({taken for time in times for taken in busy.get(time, ())}):
                if start >= offset + size:
                    break
                offset = max(offset, end)
            for time in times:
                busy.setdefault(time, []).append((offset, offset + size))
            self.offsets[buffer] = offset
            self.size = max(self.size, offset + size)

    def address(self, view: View, base: str = "m") -> str:
        """In C, where `base` names the memory."""
        root, offset = view.buffer.root()
        offset += view.offset * view.buffer.dtype.itemsize
        if root.role is Role.SIGNAL:
            return f"(void *)((unsigned char *)io[{self.signals[root]}] + {offset})"
        offset += self.offsets[root]
        if root.role is Role.CONSTANT:
            return f"(const void *)(w + {offset})"
        turn = f" + (size_t)TURN({self.periods.index(root.ring[0])}) * {root.ring[1]}" if root.ring else ""
        return f"(void *)({base} + {offset}{turn})"

    def for_program(self, old: Program, new: Program) -> Memory | None:
        """The same places for the states and signals of another lowering of the graph, if it lays them out alike."""

        def layouts(program: Program) -> dict[str, object]:
            return {name: (x.offset, x.strides, x.buffer.dtype, x.buffer.ring) for name, x in program.states.items()}

        if layouts(old) != layouts(new):
            return None
        moved, renamed = copy.copy(self), {x.buffer: new.states[name].buffer for name, x in old.states.items()}
        moved.offsets = {renamed.get(buffer, buffer): offset for buffer, offset in self.offsets.items()}
        moved.signals = {signal.buffer: index for index, signal in enumerate(new.inputs + new.outputs)}
        return moved

    def turns(self) -> list[str]:
        """The statements that move every ring on by a hop."""
        return [f"TURN({ring}) = (TURN({ring}) + 1) % {hops};" for ring, hops in enumerate(self.periods)]
