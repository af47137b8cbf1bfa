"""The generator's intermediate form: expressions over strided views of buffers, and kernels that store them."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bwe.graph.editable import Shape

# The kinds of value that generated code computes with. A boolean is a float, 0 or 1, so that masks vectorise.
FLOAT, BOOL, INT, DOUBLE = "float", "bool", "int", "double"
DTYPES: dict[str, np.dtype] = {
    FLOAT: np.dtype(np.float32),
    BOOL: np.dtype(np.float32),
    INT: np.dtype(np.int64),
    DOUBLE: np.dtype(np.float64),
}
# Four 8-bit integers or two of 16, carried through float registers as bits until a dot-product instruction reads them.
QUAD = np.dtype("V4")
PAIR = np.dtype("V2")  # two 8-bit integers, which a load widens to 16 bits each
# A `dot` node's value is its place here: by the first operand's signed bytes, unsigned bytes or 16-bit words,
# or by unsigned bytes into the 16-bit sums of `bwe.graph.runs`.
DOTS = ("dots", "dotu", "dotw", "dotr")

REDUCTIONS = {"reduce_add", "reduce_mul", "reduce_max", "reduce_min", "reduce_dot"}
# Rough vector instructions an operation; those not listed take one.
_COSTS = {"load": 0, "literal": 0, "div": 5, "sqrt": 8, "exp": 12, "tanh": 20, "erf": 30, "log": 24, "sin": 16}
_COSTS |= {"cos": 16, "round": 4, "floor": 6, "where": 2}
# These exist for scalars only.
SCALAR_OPERATIONS = {"pow", "fmod", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"}
# Of ONNX's types, those that C has too.
STORABLE = {np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")}


def kind_of(dtype: np.dtype) -> str:
    """The kind that computes values of a NumPy type. Half precision is computed in single."""
    if dtype == np.bool_:
        return BOOL
    if np.issubdtype(dtype, np.integer):
        return INT
    return DOUBLE if dtype == np.float64 else FLOAT


class Role(enum.Enum):
    SCRATCH = "lives within one hop"
    STATE = "lives between hops"
    CONSTANT = "weights"
    SIGNAL = "an input or output that the caller owns"


@dataclass(eq=False)
class Buffer:
    """`size` elements of memory. With a `home`, they are part of another buffer, starting at a byte offset."""

    size: int
    dtype: np.dtype
    role: Role = Role.SCRATCH
    data: np.ndarray | None = None
    home: tuple[Buffer, int] | None = None
    # A ring's start moves on by `ring[1]` bytes every hop, and returns after `ring[0]` hops.
    ring: tuple[int, int] | None = None
    writers: list[Kernel] = field(default_factory=list, repr=False)
    # A constant's repacked copies, so that the many steps of a recurrent layer share one.
    copies: dict[object, Buffer] = field(default_factory=dict, repr=False)

    @staticmethod
    def holding(values: np.ndarray) -> Buffer:
        data = np.ascontiguousarray(values).reshape(-1)
        return Buffer(data.size, data.dtype, Role.CONSTANT, data)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def root(self) -> tuple[Buffer, int]:
        """The buffer that owns the memory, and the byte offset in it."""
        if self.home is None:
            return self, 0
        root, offset = self.home[0].root()
        return root, offset + self.home[1]


@dataclass(frozen=True)
class View:
    """An affine address, in elements. Inside a reduction, strides for the reduced axes follow the result's."""

    buffer: Buffer
    offset: int
    strides: Shape

    def array(self, shape: Shape) -> np.ndarray:
        """The values of a constant."""
        data = self.buffer.data
        assert data is not None
        strides = [stride * data.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(data[self.offset :], shape, strides, writeable=False)


@dataclass(frozen=True, eq=False)
class Expr:
    """One element's value.

    - `literal`: `value`.
    - `load`: the element of `view`. With an argument, that index times `value` is added to the address.
    - A reduction: `args[0]` combined over `extents`, starting from `args[1]` if there is one.
    - `dot`: one of the DOTS. For a run, `extents` holds how many of them it sums.
    - Anything else: the function of that name in the C headers.
    """

    op: str
    kind: str
    args: tuple[Expr, ...] = ()
    view: View | None = None
    value: float = 0
    extents: Shape = ()

    def nodes(self) -> Iterator[Expr]:
        """Every distinct node, parents first."""
        seen, stack = set(), [self]
        while stack:
            node = stack.pop()
            if node not in seen:
                seen.add(node)
                yield node
                stack.extend(reversed(node.args))

    def views(self) -> list[View]:
        return list(dict.fromkeys(node.view for node in self.nodes() if node.view))

    def reduction(self) -> Expr | None:
        """The reduction inside; an expression holds at most one."""
        return next((node for node in self.nodes() if node.op in REDUCTIONS), None)

    @property
    def dot(self) -> str | None:
        """Which of the DOTS this node is."""
        return DOTS[int(self.value)] if self.op == "dot" else None

    def cost(self) -> int:
        return sum(_COSTS.get(node.op, 1) for node in self.nodes())

    def mapped(self, change: Callable[[Expr, tuple[Expr, ...]], Expr]) -> Expr:
        """Each node becomes `change` of it and of its changed arguments. What was shared stays shared."""

        @functools.cache
        def rebuild(node: Expr) -> Expr:
            return change(node, tuple(map(rebuild, node.args)))

        return rebuild(self)

    def with_views(self, change: Callable[[View], View]) -> Expr:
        return self.mapped(lambda node, args: replace(node, args=args, view=node.view and change(node.view)))


_serials = itertools.count()


@dataclass(eq=False)
class Kernel:
    """One loop nest: `out[i] = expr(i)` for every index in `shape`. Kernels run in order of `serial`."""

    out: View
    shape: Shape
    expr: Expr
    serial: float = field(default_factory=lambda: next(_serials))

    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.expr.views()]
