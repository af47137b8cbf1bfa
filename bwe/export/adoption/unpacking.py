"""Take caches apart into what each layer reads, and make histories of the parts that only shift.

Every element of a state or of a computed tensor gets a number, and the nodes that only move elements are run on those
numbers. That shows where each element that a layer reads came from, and where it goes, however the moves are written.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

import numpy as np

from bwe.graph.editable import Graph, Node
from bwe.graph.sessions import literal_session, run_quietly

# For each operator that only moves elements, the inputs that hold them. The others must be constants.
_FIRST = slice(1)
_MOVES = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), _FIRST),
    **dict.fromkeys(("Slice", "Split", "Gather", "GatherElements", "GatherND"), _FIRST),
    **dict.fromkeys(("ScatterND", "ScatterElements"), slice(0, 3, 2)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}
_MOST_ELEMENTS = 1 << 27  # that are numbered, at 4 bytes each
_MOST_PARTS = 64  # of a Concat; more are gathered


def unpack_caches(graph: Graph) -> None:
    """Replace the graph's states.

    Before:  window = Concat(Slice(cache), x);  h = Gather(cache);  cache_out = ScatterND(ScatterND(cache, ...), ...)
    After:   window = History(x), and h is a state of its own
    """
    moves = [node for node in graph.nodes if _is_move(graph, node)]
    made = dict.fromkeys(name for node in moves for name in node.outputs)
    read = (name for node in moves for name in node.inputs[_MOVES[node.op]])
    roots = [name for name in dict.fromkeys([*graph.states(), *read, *graph.states().values()]) if name not in made]
    if sum(np.prod(graph.shape(name)) for name in (*roots, *made)) <= _MOST_ELEMENTS:
        _Unpacking(graph, moves, roots).run()
    graph.recognise_histories()


def _is_move(graph: Graph, node: Node) -> bool:
    if node.op not in _MOVES or node.attrs.get("reduction", "none") != "none":
        return False
    others = list(node.inputs)
    del others[_MOVES[node.op]]
    return all(name in graph.constants for name in others if name)


def _numbered(graph: Graph, moves: list[Node], roots: list[str]) -> dict[str, np.ndarray]:
    """The elements of the `roots` numbered in order, and those of each move's result."""
    probe, numbers, start = Graph(graph.types), {}, 0
    probe.constants = graph.constants
    aliases = {name: probe.fresh(f"{name}/numbers") for name in roots}  # a constant may be an index elsewhere
    for name in roots:
        size = int(np.prod(graph.shape(name)))
        numbers[name] = np.arange(start, start + size, dtype=np.int32).reshape(graph.shape(name))
        probe.types[aliases[name]], start = (np.dtype(np.int32), graph.shape(name)), start + size
    if not moves:
        return numbers
    for node in moves:
        inputs, moved = list(node.inputs), _MOVES[node.op]
        inputs[moved] = [aliases.get(name, name) for name in inputs[moved]]
        probe.nodes.append(Node(node.op, inputs, node.outputs, node.attrs))
    probe.inputs = list(aliases.values())
    session = literal_session(probe.to_proto(), (name for node in moves for name in node.outputs))
    return numbers | run_quietly(session, {aliases[name]: values for name, values in numbers.items()})


def _along(numbers: np.ndarray, axis: int, start: int, end: int | None = None) -> np.ndarray:
    return numbers[(slice(None),) * axis + (slice(start, end),)]


class _Unpacking:
    """Each number has a home: a tensor of the new graph that holds that element, and its place there."""

    def __init__(self, graph: Graph, moves: list[Node], roots: list[str]) -> None:
        self.graph, self.moves, self.old = graph, set(moves), graph.states()
        self.numbers = _numbered(graph, moves, roots)
        self.next = np.concatenate([self.numbers[name].ravel() for name in self.old.values()])
        self.homes: list[str] = []
        self.home, self.place = (np.full(sum(self.numbers[name].size for name in roots), -1, np.int32) for _ in "hp")
        self.kept: dict[bytes, list[str]] = defaultdict(list)  # the new graph's tensors, by a few of their numbers
        self.stale = dict.fromkeys(self.old)  # the old states, and what is moved out of them
        self.unwritten: list[tuple[str, np.ndarray, np.dtype]] = []
        for name in roots[len(self.old) :]:
            self.settle(name, self.numbers[name])

    def run(self) -> None:
        graph = self.graph
        for node in graph.drain():
            if node not in self.moves or not self.stale.keys() & node.inputs:
                node.inputs = [self.current(name) for name in node.inputs]
                graph.nodes.append(node)
                for name in self.numbers.keys() & node.outputs if node in self.moves else ():
                    self.kept[_key(self.numbers[name])].append(name)
                continue
            for name in node.outputs:
                if not self.make_history(name):
                    self.stale[name] = None
        graph.scope = "cache"
        for name in [name for name in graph.outputs if name in self.stale and name not in self.old.values()]:
            graph.nodes.append(Node("Identity", [self.current(name)], [name]))
        while self.unwritten:
            name, numbers, dtype = self.unwritten.pop()
            graph.nodes.append(Node("Identity", [self.build(self.next[numbers], dtype)], [name]))
        graph.inputs = [name for name in graph.inputs if name not in self.old]
        graph.outputs = [name for name in graph.outputs if name not in self.old.values()]
        graph.rename({name: graph.fresh("cache/next") for name in self.old.values()})
        graph.prune()

    def current(self, name: str) -> str:
        return self.build(self.numbers[name], self.graph.dtype(name)) if name in self.stale else name

    def settle(self, name: str, numbers: np.ndarray) -> None:
        """Make `name` the home of those of its elements that have none."""
        flat = numbers.ravel()
        places = np.flatnonzero(self.home[flat] < 0)
        self.home[flat[places]], self.place[flat[places]] = len(self.homes), places
        self.homes.append(name)
        self.numbers[name] = numbers
        self.kept[_key(numbers)].append(name)

    def make_history(self, name: str) -> bool:
        """Where a tensor is old steps and then new ones, and the old become its last, make it a history's window."""
        window = self.numbers[name]
        is_old = window < len(self.next)
        if is_old.all() or (self.home[window] >= 0).all():
            return False
        for axis, width in enumerate(window.shape):
            length = int(is_old.sum()) * width // window.size
            past, new = _along(window, axis, 0, length), _along(window, axis, length)
            if (
                length
                and past.max() < len(self.next) <= new.min()
                and np.array_equal(self.next[past], _along(window, axis, width - length))
            ):
                dtype = self.graph.dtype(name)
                self.graph.add_history(self.build(new, dtype), dtype, new.shape, axis, length)
                self.graph.nodes[-1].outputs[0] = name
                self.settle(name, window)
                return True
        return False

    def make_states(self, numbers: np.ndarray) -> None:
        """Give the homeless among `numbers` new states, shaped as the smallest old tensors that hold the most."""
        while (lacking := numbers[self.home[numbers] < 0]).size:
            wanted = np.zeros(len(self.next), bool)
            wanted[lacking] = True
            pure = [name for name in reversed(self.stale) if self.numbers[name].max(initial=0) < len(self.next)]
            best = max(
                pure, key=lambda name: (min(wanted[self.numbers[name]].sum(), lacking.size), -self.numbers[name].size)
            )
            part, dtype = self.numbers[best], self.graph.dtype(best)
            old, new = self.graph.add_state(dtype, part.shape)
            self.settle(old, part)
            self.unwritten.append((new, part, dtype))

    def build(self, numbers: np.ndarray, dtype: np.dtype) -> str:
        """A tensor of the new graph that holds these elements."""
        graph, numbers = self.graph, np.asarray(numbers)
        if not numbers.size:
            return graph.operand(np.zeros(numbers.shape, dtype))
        self.make_states(numbers.ravel())
        same = [
            name for name in self.kept[_key(numbers)] if np.array_equal(self.numbers[name].ravel(), numbers.ravel())
        ]
        if same:
            exact = [name for name in same if self.numbers[name].shape == numbers.shape]
            return exact[0] if exact else graph.add("Reshape", same[0], numbers.shape)
        homes = self.home[numbers]
        if homes.min() == homes.max():
            return self.cut(self.homes[homes.flat[0]], self.place[numbers])
        for axis, size in enumerate(homes.shape):
            slabs = np.moveaxis(homes, axis, 0).reshape(size, -1)
            edges = [0, *np.flatnonzero((slabs[1:] != slabs[:-1]).any(1)) + 1, size]
            if 2 < len(edges) <= _MOST_PARTS + 1:
                parts = [self.build(_along(numbers, axis, *bounds), dtype) for bounds in pairwise(edges)]
                return graph.add("Concat", *parts, axis=axis)
        used, which = np.unique(homes, return_inverse=True)
        starts = np.cumsum([0, *(self.numbers[self.homes[home]].size for home in used)])
        joined = graph.add("Concat", *(graph.add("Reshape", self.homes[home], [-1]) for home in used), axis=0)
        return graph.add("Gather", joined, starts[which].reshape(homes.shape) + self.place[numbers])

    def cut(self, source: str, places: np.ndarray) -> str:
        """The elements of `source` at these flat `places`: by a Slice and a Transpose if they form a box."""
        graph, shape = self.graph, self.numbers[source].shape or (1,)
        coordinates = np.unravel_index(places.ravel(), shape)
        starts, ends = [int(x.min()) for x in coordinates], [int(x.max()) + 1 for x in coordinates]
        # The axis that changes first is the innermost.
        order = sorted(range(len(shape)), key=lambda axis: -np.argmax(coordinates[axis] != coordinates[axis][0]))
        box = np.arange(np.prod(shape)).reshape(shape)[tuple(map(slice, starts, ends))]
        if self.numbers[source].ndim and np.array_equal(box.transpose(order).ravel(), places.ravel()):
            part = source if box.shape == shape else graph.add("Slice", source, starts, ends, range(len(shape)))
            if not np.array_equal(box.ravel(), places.ravel()):
                part = graph.add("Transpose", part, perm=order)
            return graph.add("Reshape", part, places.shape)
        return graph.add("Gather", graph.add("Reshape", source, [-1]), places.astype(np.int64))


def _key(numbers: np.ndarray) -> bytes:
    return numbers.ravel()[:: max(numbers.size // 4, 1)].tobytes()
