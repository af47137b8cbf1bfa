"""One scheduled loop nest as the text of a C function. Nothing but numbers and our own names goes into it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from bwe.targets.c.codelets import Codelet, Sum
from bwe.targets.c.expression import BOOL, DOUBLE, FLOAT, INT, PAIR, QUAD, REDUCTIONS, Expr
from bwe.targets.c.nest import Loop, Nest

_LINE_BYTES, _PREFETCH_BYTES = 64, 4096
_SUMS = "sums"  # the kind of a dot product's 32-bit accumulators
_SCALARS = {FLOAT: "float", BOOL: "float", INT: "int64_t", DOUBLE: "double"}
_SUFFIXES = {FLOAT: "1", BOOL: "1", INT: "i", DOUBLE: "d", _SUMS: "1"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_IDENTITIES = {"add": 0, "mul": 1, "max": -math.inf, "min": math.inf}
# Each round of a transposition. The first two stay within blocks of four lanes, where x86 shuffles fastest.
_SHUFFLES = [("even", "odd")] * 2 + [("even_blocks", "odd_blocks")] * 2
_STORAGE = {"float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t"}


def c_type(dtype: np.dtype) -> str:
    return _STORAGE.get(dtype.name, f"{dtype.name}_t")


def _element_type(dtype: np.dtype) -> str:
    return "float" if dtype == QUAD else "byte_pair" if dtype == PAIR else c_type(dtype)


def literal(value: float, kind: str) -> str:
    if kind == INT:
        return "INT64_MIN" if value <= -(2**63) else "INT64_MAX" if value >= 2**63 else f"INT64_C({int(value)})"
    if math.isfinite(value):
        return repr(float(value)) if kind == DOUBLE else f"{np.float32(value)!s}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def function_text(nest: Nest) -> str:
    """The parameter list and body. Equal texts can share one function."""
    return _Function(nest).text()


@dataclass(frozen=True)
class _Value:
    name: str
    kind: str
    width: int = 1

    @property
    def type(self) -> str:
        if self.kind == _SUMS:
            return f"int32x{self.width}"
        return f"f{self.width}" if self.width > 1 else _SCALARS[self.kind]


@dataclass(frozen=True)
class _Point:
    """Where in the tile an expression is evaluated, as vectors of `width` that run along `lanes`."""

    steps: Sequence[tuple[Loop, int]]
    lanes: Loop
    width: int
    known: dict[Expr, _Value] = field(default_factory=dict)

    def offset(self, slot: int) -> int:
        return sum(loop.strides[slot] * step for loop, step in self.steps)


class _Function:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.slots = {view: slot for slot, view in enumerate(nest.expr.views(), 1)}
        self.dtypes = [view.buffer.dtype for view in nest.accesses]
        self.pointers = [f"p{slot}" for slot in range(len(nest.accesses))]
        self.lines: list[str] = []
        self.depth = 1
        self.count = 0
        self.values: dict[str, _Value] = {}  # by their text, so that a tile loads and computes nothing twice

    def text(self) -> str:
        nest, reduction = self.nest, self.nest.expr.reduction()
        parameters = ", ".join(f"{self.pointer_type(slot)}restrict p{slot}" for slot in range(len(self.pointers)))
        with self.loops(nest.outer):
            if reduction is None:
                for point in self.tile():
                    self.store(point)
            elif nest.codelet:
                self.run_codelet(reduction, nest.codelet)
            elif nest.lanes.reduces:
                self.reduce_along(reduction)
            else:
                self.reduce_across(reduction)
        return "\n".join([f"({parameters}) {{", *self.lines, "}"])

    def pointer_type(self, slot: int) -> str:
        return f"{'const ' if slot else ''}{_element_type(self.dtypes[slot])} *"

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    @contextmanager
    def loops(self, loops: Sequence[Loop]) -> Iterator[None]:
        pointers, values = self.pointers.copy(), self.values.copy()
        for loop in loops:
            index = self.fresh("i")
            self.line(f"LOOP ({index}, {loop.size}) {{")
            self.depth += 1
            for slot, stride in enumerate(loop.strides):
                if stride:
                    name = self.fresh("q")
                    self.line(f"{self.pointer_type(slot)}{name} = {self.pointers[slot]} + {index} * {stride};")
                    self.pointers[slot] = name
        yield
        for _ in loops:
            self.depth -= 1
            self.line("}")
        if loops:
            self.pointers, self.values = pointers, values

    def let(self, text: str, kind: str, width: int) -> _Value:
        key = f"{width}{kind}{text}"
        if key not in self.values:
            self.values[key] = self.variable("v", text, kind, width)
        return self.values[key]

    def variable(self, prefix: str, text: str, kind: str, width: int) -> _Value:
        value = _Value(self.fresh(prefix), kind, width)
        self.line(f"{value.type} {value.name} = {text};")
        return value

    def widened(self, value: _Value, width: int) -> str:
        return value.name if value.width == width else self.let(f"splat_{width}({value.name})", FLOAT, width).name

    def call(self, op: str, args: Sequence[_Value], width: int) -> str:
        names, kind = [self.widened(arg, width) for arg in args], args[-1].kind
        if op == "dequantize":
            return "({} - {}) * {}".format(*names)
        if op in _INFIX and kind != INT:
            return f"{names[0]} {_INFIX[op]} {names[1]}"
        return f"{op}_{width if width > 1 else _SUFFIXES[kind]}({', '.join(names)})"

    def evaluate(self, expr: Expr, point: _Point) -> _Value:
        if expr not in point.known:
            assert expr.op not in REDUCTIONS
            point.known[expr] = self.compute(expr, [self.evaluate(arg, point) for arg in expr.args], point)
        return point.known[expr]

    def compute(self, expr: Expr, args: list[_Value], point: _Point) -> _Value:
        if expr.op == "literal":
            return _Value(literal(expr.value, expr.kind), expr.kind)
        if expr.view:
            slot = self.slots[expr.view]
            if not args and point.lanes is self.nest.lanes and self.nest.transposes(slot):
                return self.load_transposed(slot, expr.kind, point)
            index = f"{point.offset(slot)}" + "".join(f" + {arg.name} * {expr.value}" for arg in args)
            return self.load(slot, index, expr.kind, point)
        width = max(arg.width for arg in args)
        if expr.op != "cast":
            return self.let(self.call(expr.op, args, width), expr.kind, width)
        if _SCALARS[expr.kind] == _SCALARS[args[0].kind]:
            return replace(args[0], kind=expr.kind)
        return self.let(
            f"{'integer' if expr.kind == INT else f'({_SCALARS[expr.kind]})'}({args[0].name})", expr.kind, 1
        )

    def load(self, slot: int, index: str, kind: str, point: _Point) -> _Value:
        pointer, dtype, stride = self.pointers[slot], self.dtypes[slot], point.lanes.strides[slot]

        def element(at: str) -> str:
            convert = "widen" if dtype == np.float16 else "widen_pair" if dtype == PAIR else f"({_SCALARS[kind]})"
            return f"{convert}({pointer}[{at}])"

        if point.width == 1 or not stride:
            return self.let(element(index), kind, 1)
        if stride == 1:
            text = f"load_{_element_type(dtype)}_{point.width}({pointer} + {index})"
            return self.let(f"held_{point.width}({text})" if self.nest.shares(slot) else text, kind, point.width)
        if stride == -1:
            text = f"load_{_element_type(dtype)}_{point.width}({pointer} + {index} - {point.width - 1})"
            return self.let(f"reversed_{point.width}({text})", kind, point.width)
        elements = ", ".join(element(f"{index} + {lane * stride}") for lane in range(point.width))
        return self.let(f"{{{elements}}}", kind, point.width)

    def load_transposed(self, slot: int, kind: str, point: _Point) -> _Value:
        """Load a square block along its rows and turn it over; all the tile's rows then share the work."""
        rows, row = self.nest.rows, dict(point.steps)[self.nest.rows]
        starts = (point.offset(slot) - row + lane * point.lanes.strides[slot] for lane in range(point.width))
        block = [self.load(slot, str(start), kind, replace(point, lanes=rows)) for start in starts]
        for even, odd in _SHUFFLES[: point.width.bit_length() - 1]:
            block = self.deinterleave(even, block) + self.deinterleave(odd, block)
        return replace(block[row], kind=kind)

    def deinterleave(self, half: str, vectors: list[_Value]) -> list[_Value]:
        """One of the _SHUFFLES of each pair of vectors. An odd one out pairs with itself."""
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        return [self.let(self.call(half, pair, pair[0].width), FLOAT, pair[0].width) for pair in pairs]

    def store(self, point: _Point) -> None:
        value = self.evaluate(self.nest.expr, point)
        name, dtype = self.widened(value, point.width), self.dtypes[0]
        pointer, offset, stride = self.pointers[0], point.offset(0), point.lanes.strides[0]
        if point.width > 1 and stride == 1:
            self.line(f"store_{c_type(dtype)}_{point.width}({pointer} + {offset}, {name});")
            return
        for lane in range(point.width):
            element = f"{name}[{lane}]" if point.width > 1 else name
            convert = "narrow" if dtype == np.float16 else f"({c_type(dtype)})"
            if np.issubdtype(dtype, np.integer) and value.kind != INT:
                element = f"integer(round_1({element}))"
            self.line(f"{pointer}[{offset + lane * stride}] = {convert}({element});")

    def tile(self, tap: int = 0) -> list[_Point]:
        """The tile's outputs. The shorter side runs fastest, because its operands stay in registers."""
        nest = self.nest
        starts = [min(start, nest.lanes.size - nest.width) for start in range(0, nest.lanes.size, nest.width)]
        pairs = [(row, start) for row in range(nest.rows.size) for start in starts]
        if len(starts) > nest.rows.size:
            pairs.sort(key=lambda pair: pair[1])
        steps = [[(nest.taps, tap), (nest.rows, row), (nest.lanes, start)] for row, start in pairs]
        return [_Point(step, nest.lanes, nest.width) for step in steps]

    def accumulator(self, reduction: Expr, start: _Value | None = None) -> _Value:
        if _combiner(reduction) == "dot":
            return self.variable("s", "{0}", _SUMS, self.nest.width)
        start = start or _Value(literal(_IDENTITIES[_combiner(reduction)], reduction.kind), reduction.kind)
        return self.variable("s", self.widened(start, self.nest.width), reduction.kind, self.nest.width)

    def accumulate(self, reduction: Expr, total: _Value, point: _Point, skipped: int = 0) -> None:
        """Add the term at `point` to `total`, without its first `skipped` lanes."""
        op, body = _combiner(reduction), reduction.args[0]
        if body.dot:
            op, terms = body.dot, [self.evaluate(arg, point) for arg in body.args]
        elif op == "add" and body.op == "mul" and body.kind != INT and not skipped:
            op, terms = "fma", [self.evaluate(arg, point) for arg in body.args]
        else:
            terms = [self.evaluate(body, point)]
        if skipped and op in ("add", "mul"):
            arguments = f"{self.widened(terms[0], total.width)}, {skipped}, {_IDENTITIES[op]}"
            terms = [self.let(f"skip_{total.width}({arguments})", FLOAT, total.width)]
        self.line(f"{total.name} = {self.call(op, [total, *terms], total.width)};")

    def prefetch(self) -> None:
        """Weights lie in the order of their use, across kernels too, so what comes next is always just ahead."""
        for slot, view in enumerate(self.nest.accesses):
            step = self.nest.inner[-1].strides[slot] * view.buffer.dtype.itemsize if self.nest.inner else 0
            if view.buffer.data is not None and step >= _LINE_BYTES:
                for line in range(0, step, _LINE_BYTES):
                    self.line(f"prefetch({self.pointers[slot]}, {_PREFETCH_BYTES + line});")

    def add_runs(self, reduction: Expr, totals: Sequence[_Value]) -> None:
        """Sum the taps in 16 bits, and only then widen them."""
        width, runs = self.nest.width, []
        for point in self.tile():
            terms = [self.evaluate(arg, point) for arg in reduction.args[0].args]
            runs.append(self.variable("r", self.call("start_run", terms, width), _SUMS, width))
        for tap in range(1, self.nest.taps.size):
            for run, point in zip(runs, self.tile(tap), strict=True):
                self.accumulate(reduction, run, point)
        for total, run in zip(totals, runs, strict=True):
            self.line(f"{total.name} = end_run_{width}({total.name}, {run.name});")
            if self.nest.inner:  # the runs fill the registers
                self.line(f"KEEP_IN_MEMORY({total.name});")

    def reduce_across(self, reduction: Expr) -> None:
        nest, points, op = self.nest, self.tile(), _combiner(reduction)
        starts = [self.evaluate(reduction.args[1], point) if reduction.args[1:] else None for point in points]
        chains = [[self.accumulator(reduction, start) for start in starts]]
        chains += [[self.accumulator(reduction) for _ in points] for _ in range(1, nest.chains)]
        with self.loops(nest.inner):
            self.prefetch()
            if reduction.args[0].dot == "dotr":
                self.add_runs(reduction, chains[0])
            else:
                for tap in range(nest.taps.size):
                    for total, point in zip(chains[tap % nest.chains], self.tile(tap), strict=True):
                        self.accumulate(reduction, total, point)
        for point, *totals in zip(points, *chains, strict=True):
            if op == "dot":
                totals = [self.let(self.call("dot_sum", [total], nest.width), FLOAT, nest.width) for total in totals]
            while len(totals) > 1:
                text = self.call("add" if op == "dot" else op, totals[:2], nest.width)
                totals = [*totals[2:], self.let(text, reduction.kind, nest.width)]
            point.known[reduction] = totals[0]
            self.store(point)

    def run_codelet(self, reduction: Expr, codelet: Codelet) -> None:
        nest, width = self.nest, self.nest.width

        @functools.cache
        def name(value: Sum | int) -> str:
            if isinstance(value, int):
                point = _Point([(nest.taps, value)], nest.lanes, width)
                return self.widened(self.evaluate(reduction.args[0], point), width)
            terms = (
                f"{'-' if factor < 0 else '+'} {name(term)}" + f" * {literal(abs(factor), FLOAT)}" * (abs(factor) != 1)
                for factor, term in value.terms
            )
            return self.let(" ".join(terms).removeprefix("+ ") or "{0}", FLOAT, width).name

        for row, total in codelet.items():
            point = _Point([(nest.rows, row)], nest.lanes, width)
            start = [self.widened(self.evaluate(arg, point), width) for arg in reduction.args[1:]]
            point.known[reduction] = self.let(" + ".join([name(total), *start]), FLOAT, width)
            self.store(point)

    def reduce_along(self, reduction: Expr) -> None:
        nest, op = self.nest, _combiner(reduction)
        rows, lanes, width = nest.rows, nest.lanes, nest.width
        totals = [self.accumulator(reduction) for _ in range(rows.size)]

        def add_vector(start: int, skipped: int = 0) -> None:
            for row, total in enumerate(totals):
                self.accumulate(reduction, total, _Point([(rows, row), (lanes, start)], lanes, width), skipped)

        whole, rest = divmod(lanes.size, width)
        with self.loops(nest.inner):
            with self.loops([lanes.blocks(whole, width)] if whole > 2 else []):
                for vector in range(1 if whole > 2 else whole):
                    add_vector(vector * width)
            if rest:
                add_vector(lanes.size - width, width - rest)

        # Each round halves the lanes that a row occupies and packs two vectors into one, until lane i is row i.
        for even, odd in _SHUFFLES[: width.bit_length() - 1]:
            halves = zip(self.deinterleave(even, totals), self.deinterleave(odd, totals), strict=True)
            totals = [self.let(self.call(op, pair, width), FLOAT, width) for pair in halves]
        for row in range(0, rows.size, nest.row_width):
            point = _Point([(rows, row)], rows, nest.row_width)
            text = f"load_float_{point.width}((const float *)&{totals[0].name})"
            result = self.let(text if point.width > 1 else f"{totals[0].name}[{row}]", reduction.kind, point.width)
            for start in reduction.args[1:]:
                result = self.let(self.call(op, [result, self.evaluate(start, point)], point.width), FLOAT, point.width)
            point.known[reduction] = result
            self.store(point)


def _combiner(reduction: Expr) -> str:
    return reduction.op.removeprefix("reduce_")
