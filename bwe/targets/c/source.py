"""A step graph as C source and a block of weights: memory is planned, and each distinct kernel is written once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from bwe.graph.editable import Graph, unfixed
from bwe.runtime.native import UnsupportedOperatorError
from bwe.targets.c.emit import function_text
from bwe.targets.c.lower import Program, SignalBuffer, lower
from bwe.targets.c.memory import Memory, lives_of
from bwe.targets.c.schedule import schedule
from bwe.targets.c.target import CPUS, Target

TEMPLATES = Path(__file__).with_name("templates")
_CALLS_A_PART = 50  # a compiler takes more than linear time over one long function
_SIGNED_DOT = "dots_4("


@dataclass(frozen=True)
class GeneratedC:
    """`text` defines `static void run_hop(weights, memory, signals)`.

    `memory` is one stream's: `memory.state_bytes` that start as zeros, then scratch, aligned to ALIGNMENT.
    `signals` points to the inputs, then the outputs.
    """

    text: str
    graph: Graph
    target: Target
    program: Program
    memory: Memory

    @property
    def weights(self) -> bytes:
        return self.memory.weights

    @property
    def inputs(self) -> list[SignalBuffer]:
        return self.program.inputs

    @property
    def outputs(self) -> list[SignalBuffer]:
        return self.program.outputs


def generate(model: onnx.ModelProto, target: Target) -> GeneratedC:
    if names := unfixed(model):
        raise UnsupportedOperatorError(f"the C generator needs a fixed shape for {names[0]!r}")
    graph = Graph.from_proto(model)
    program = lower(graph, target)
    nests = [nest for kernel in program.kernels for nest in schedule(kernel, target)]
    memory = Memory(lives_of(nest.accesses for nest in nests), program.inputs + program.outputs)
    unit = Unit(target)
    calls = [unit.call(function_text(nest), map(memory.address, nest.accesses)) for nest in nests]
    parameters = {"w": "const unsigned char *", "m": "unsigned char *", "io": "void *const *"}
    return GeneratedC(unit.text("run_hop", parameters, calls + memory.turns()), graph, target, program, memory)


class Unit:
    """One C file: its kernels, and the function that calls them."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._names: dict[str, str] = {}  # by the function's text

    def _has_two_forms(self, function: str) -> bool:
        """Only some Arm processors have a dot-product instruction, so one library holds such a kernel both ways."""
        return self.target == CPUS["neon"] and _SIGNED_DOT in function

    def call(self, function: str, addresses: Iterable[str]) -> str:
        name = self._names.setdefault(function, f"kernel{len(self._names)}")
        return f"{f'CHOSEN({name})' if self._has_two_forms(function) else name}({', '.join(addresses)});"

    def text(self, name: str, parameters: dict[str, str], statements: Sequence[str], helpers: str = "") -> str:
        """`parameters` gives each one's type. `helpers` is C that the statements may call."""
        lines = [f"#define BWE_LANES {self.target.lanes}", '#include "bwe_kernels.h"', ""]
        lines += ["#define TURN(ring) ((uint32_t *)(void *)m)[ring]", helpers]
        lines += [f"KERNEL {kernel}{function}\n" for function, kernel in self._names.items()]
        if twice := list(filter(self._has_two_forms, self._names)):
            kernels = (f"KERNEL {self._names[text]}_sdot{text.replace(_SIGNED_DOT, 'sdot(')}\n" for text in twice)
            lines.append((TEMPLATES / "sdot.c").read_text("utf-8").replace("@kernels@", "\n".join(kernels)))
        declared = ", ".join(kind + parameter for parameter, kind in parameters.items())
        parts = range(0, len(statements), _CALLS_A_PART)
        for start in parts:
            lines += [f"KERNEL part{start}({declared}) {{", f"  {', '.join(f'(void){x}' for x in parameters)};"]
            lines += [*(f"  {statement}" for statement in statements[start : start + _CALLS_A_PART]), "}", ""]
        lines += [
            f"static void {name}({declared}) {{",
            "  float_flags flags = get_float_flags();",
            "  set_float_flags(flags | FLUSH_SUBNORMALS);",
            *(f"  part{start}({', '.join(parameters)});" for start in parts),
            "  set_float_flags(flags);",
            "}",
            "",
        ]
        return "\n".join(lines)
