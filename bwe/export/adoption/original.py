"""The graph as its authors ship it, run hop by hop: it shows its shapes and axes, and a step graph must equal it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import deepcopy

import numpy as np
import onnx

from bwe.errors import BweError
from bwe.export.adoption.pairing import declared_dims, fed_inputs, free_axes
from bwe.graph.editable import Shape, declared
from bwe.graph.sessions import Values, literal_session, run_quietly


class CacheSizeError(BweError):
    """A cache does not keep its size, as state must."""


class Original:
    """`caches` holds each cache's output by its input, and `fixed` the inputs that have one value for good."""

    def __init__(self, model: onnx.ModelProto, caches: Mapping[str, str], fixed: Mapping[str, float]) -> None:
        self.caches, self.dims, self.dtypes = dict(caches), {}, {}
        for value in fed_inputs(model):
            if (dims := declared_dims(value)) is None:
                raise BweError(f"input {value.name!r} is not a tensor of known rank; export it with input shapes")
            self.dims[value.name], self.dtypes[value.name] = dims, declared(value)[0]
        for value in model.graph.output:  # a size that only the output states holds for the input too
            for old in (old for old, new in caches.items() if new == value.name and declared_dims(value)):
                sizes = zip(self.dims[old], declared_dims(value) or (), strict=True)
                self.dims[old] = tuple(
                    b if isinstance(a, str) and isinstance(b, int) and b > 1 else a for a, b in sizes
                )
        self.fixed = {name: np.full(self.shape(name), value, self.dtypes[name]) for name, value in fixed.items()}
        self.inputs = [name for name in self.dims if name not in caches and name not in fixed]
        self.outputs = [value.name for value in model.graph.output if value.name not in caches.values()]
        model = deepcopy(model)
        del model.graph.value_info[:]  # often those of the exporter's example
        for value in model.graph.output:
            value.ClearField("type")
        self._session = literal_session(model)

    def shape(self, name: str, sizes: Mapping[int, int] | None = None) -> Shape:
        """An input's shape, where a free axis that is not in `sizes` has length 1."""
        return tuple(x if isinstance(x, int) else (sizes or {}).get(axis, 1) for axis, x in enumerate(self.dims[name]))

    def noise(self, shapes: Mapping[str, Shape], hops: int, seed: int = 0) -> list[Values]:
        """Each hop's signals. Integers are 0 or 1, which any embedding table has."""
        rng = np.random.default_rng(seed)

        def draw(name: str) -> np.ndarray:
            dtype, shape = self.dtypes[name], shapes[name]
            return np.asarray(rng.normal(0, 0.25, shape) if dtype.kind == "f" else rng.integers(0, 2, shape), dtype)

        return [{name: draw(name) for name in self.inputs} for _ in range(hops)]

    def zeros(self, shapes: Mapping[str, Shape]) -> Values:
        return {name: np.zeros(shapes[name], self.dtypes[name]) for name in self.caches}

    def run(self, hops: Iterable[Values], shapes: Mapping[str, Shape]) -> list[Values]:
        """Each hop's signal outputs, from empty caches."""
        state, found = self.zeros(shapes), []
        for signals in hops:
            results = run_quietly(self._session, signals | self.fixed | state)
            state = {old: results[new] for old, new in self.caches.items()}
            found.append({name: results[name] for name in self.outputs})
        return found

    def result_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {name: np.shape(values) for name, values in self.run(self.noise(shapes, 1), shapes)[0].items()}

    def settled(self, signals: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shapes of the `signals` and of the caches that go with them, each of which must keep its size."""
        shapes = {**signals, **{name: self.shape(name) for name in self.caches}}
        for last in (False, True):
            results = run_quietly(self._session, self.noise(shapes, 1)[0] | self.fixed | self.zeros(shapes))
            made = {old: np.shape(results[new]) for old, new in self.caches.items()}
            if not (changed := [old for old in made if made[old] != shapes[old]]):
                break
            if last or not all(free_axes(self.dims[old]) for old in changed):
                old = changed[0]
                raise CacheSizeError(
                    f"the cache {old!r} goes in as {list(shapes[old])} and comes out as {list(made[old])}"
                )
            shapes |= made
        return shapes
