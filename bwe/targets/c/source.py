"""A step graph as C source and a block of weights: memory is planned, and each distinct kernel is written once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from bwe.graph.editable import Graph, unfixed
from bwe.runtime.native import UnsupportedOperatorError
from bwe.targets.c.emit import function_text
from bwe.targets.c.expression import Buffer, Role, View
from bwe.targets.c.lower import Program, SignalBuffer, lower
from bwe.targets.c.schedule import Nest, schedule
from bwe.targets.c.target import Target

ALIGNMENT = 64
_CALLS_A_PART = 50  # a compiler takes more than linear time over one long function
_COUNTER_BYTES = 4


@dataclass(frozen=True)
class GeneratedC:
    """`text` defines `static void run_hop(weights, memory, signals)`.

    `memory` is one stream's: `state_bytes` that start as zeros, then scratch, aligned to ALIGNMENT.
    `signals` points to the inputs, then the outputs.
    """

    text: str
    weights: bytes
    state_bytes: int
    memory_bytes: int
    inputs: list[SignalBuffer]
    outputs: list[SignalBuffer]


def generate(model: onnx.ModelProto, target: Target) -> GeneratedC:
    if names := unfixed(model):
        raise UnsupportedOperatorError(f"the C generator needs a fixed shape for {names[0]!r}")
    program = lower(Graph.from_proto(model), target)
    nests = [nest for kernel in program.kernels for nest in schedule(kernel, target)]
    memory = _Memory(program, nests)
    functions: dict[str, str] = {}
    calls = []
    for nest in nests:
        name = functions.setdefault(function_text(nest), f"kernel{len(functions)}")
        calls.append(f"  {name}({', '.join(map(memory.address, nest.accesses))});")

    parameters = "const unsigned char *w, unsigned char *m, void *const *io"
    lines = [f"#define BWE_LANES {target.lanes}", '#include "bwe_kernels.h"', ""]
    lines += ["#define TURN(ring) ((uint32_t *)(void *)m)[ring]", ""]
    lines += [f"KERNEL {name}{text}\n" for text, name in functions.items()]
    parts = range(0, len(calls), _CALLS_A_PART)
    for start in parts:
        lines += [f"KERNEL part{start}({parameters}) {{", "  (void)w, (void)m, (void)io;"]
        lines += [*calls[start : start + _CALLS_A_PART], "}", ""]
    lines += [
        f"static void run_hop({parameters}) {{",
        "  float_flags flags = get_float_flags();",
        "  set_float_flags(flags | FLUSH_SUBNORMALS);",
        *(f"  part{start}(w, m, io);" for start in parts),
        *(f"  TURN({ring}) = (TURN({ring}) + 1) % {hops};" for ring, hops in enumerate(memory.periods)),
        "  set_float_flags(flags);",
        "}",
        "",
    ]
    weights = b"".join(memory.weights)
    return GeneratedC("\n".join(lines), weights, memory.state_bytes, memory.size, program.inputs, program.outputs)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class _Memory:
    """Where every buffer lives. Weights and states lie in the order of their use, which suits the prefetcher."""

    def __init__(self, program: Program, nests: Sequence[Nest]) -> None:
        self.slots = {port.buffer: slot for slot, port in enumerate(program.inputs + program.outputs)}
        lives: dict[Buffer, tuple[int, int]] = {}
        for time, nest in enumerate(nests):
            for root in (view.buffer.root()[0] for view in nest.accesses):
                lives[root] = lives.get(root, (time,))[0], time
        self.periods = sorted({buffer.ring[0] for buffer in lives if buffer.ring})
        self.offsets: dict[Buffer, int] = {}
        self.weights: dict[bytes, int] = {}
        self.size, weight_bytes = _aligned(len(self.periods) * _COUNTER_BYTES), 0
        for buffer in lives:
            if buffer.data is not None:
                content = buffer.data.tobytes().ljust(_aligned(buffer.nbytes), b"\0")
                if content not in self.weights:
                    self.weights[content] = weight_bytes
                    weight_bytes += len(content)
                self.offsets[buffer] = self.weights[content]
            elif buffer.role is Role.STATE:
                self.offsets[buffer] = self.size
                self.size += _aligned(buffer.nbytes)
        self.state_bytes = self.size
        self._share_scratch({buffer: life for buffer, life in lives.items() if buffer.role is Role.SCRATCH})

    def _share_scratch(self, lives: dict[Buffer, tuple[int, int]]) -> None:
        """First fit, shortest lives first: the busiest buffers then share the same few cache lines."""
        busy: dict[int, list[tuple[int, int]]] = {}  # the byte ranges in use at each time
        for buffer in sorted(lives, key=lambda buffer: lives[buffer][1] - lives[buffer][0]):
            times = range(lives[buffer][0], lives[buffer][1] + 1)
            offset, size = self.state_bytes, _aligned(buffer.nbytes)
            for start, end in sorted({taken for time in times for taken in busy.get(time, ())}):
                if start >= offset + size:
                    break
                offset = max(offset, end)
            for time in times:
                busy.setdefault(time, []).append((offset, offset + size))
            self.offsets[buffer] = offset
            self.size = max(self.size, offset + size)

    def address(self, view: View) -> str:
        root, offset = view.buffer.root()
        offset += view.offset * view.buffer.dtype.itemsize
        if root.role is Role.SIGNAL:
            return f"(void *)((unsigned char *)io[{self.slots[root]}] + {offset})"
        offset += self.offsets[root]
        if root.role is Role.CONSTANT:
            return f"(const void *)(w + {offset})"
        turn = f" + (size_t)TURN({self.periods.index(root.ring[0])}) * {root.ring[1]}" if root.ring else ""
        return f"(void *)(m + {offset}{turn})"
