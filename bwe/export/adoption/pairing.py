"""Which output comes back as which input on the next hop."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import onnx

from bwe.contract import is_state
from bwe.errors import BweError

# A size, the name of a size that is not fixed, or None where even the rank is unknown.
Dims = tuple[int | str, ...] | None

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_DIRECTIONS = {
    *("in", "input", "inputs", "old", "prev", "previous", "past", "last", "init", "initial", "i"),
    *("out", "output", "outputs", "new", "next", "present", "updated", "final", "o", "n", "r"),
}
_CACHE_WORD = re.compile(r"(cache|state|hidden|mem|buf|hist|past|prev).*|[hc][nx]?")
_SIGNAL_WORD = re.compile(
    r"(audio|wav|pcm|sample|signal|spec|mag|mel|feat|frame|chunk|mic|mix|far|ref|real|imag).*|x|y"
)
_VIEWS = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather")
_RECURRENCES = ("RNN", "GRU", "LSTM")
_MOST_LISTED = 8


def declared_dims(value: onnx.ValueInfoProto) -> Dims:
    tensor = value.type.tensor_type
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim)
    return sizes if tensor.HasField("shape") else None


def free_axes(dims: Dims) -> list[int]:
    return [axis for axis, size in enumerate(dims or ()) if isinstance(size, str)]


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights among the inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def pair_caches(model: onnx.ModelProto, given: Mapping[str, str], signals: Collection[str] = ()) -> dict[str, str]:
    """Each cache's output by its input, or nothing for an offline graph. `signals` are known to be no caches.

    Beyond those `given`, a pair has one shape, and either one name but for words such as "out" and "new", or nodes
    that tie its ends together, or a cache's name and no rival of that shape. Any other possible pair is asked about.
    """
    pairs = _pairs(model, given, signals) if given or len(fed_inputs(model)) > 1 else {}
    for value in (*model.graph.input, *model.graph.output):
        if is_state(value.name) and value.name not in (*pairs, *pairs.values()):
            raise BweError(f"{value.name!r} is named as a state, but has no partner; give it one with --state IN=OUT")
    return pairs


def _pairs(model: onnx.ModelProto, given: Mapping[str, str], signals: Collection[str]) -> dict[str, str]:
    ends = _Ends(model)
    for side, names, known in (("input", given, ends.inputs), ("output", given.values(), ends.outputs)):
        if unknown := [name for name in names if name not in known]:
            raise BweError(f"the graph has no {side} {unknown[0]!r}; its {side}s are {', '.join(map(repr, known))}")
    for old, new in given.items():
        if not ends.fit(old, new):
            raise BweError(f"{ends.shown(new)} cannot come back as {ends.shown(old)}: their shapes or types differ")
    pairs = dict(given)

    def candidates(test: Callable[[str, str], bool]) -> list[tuple[str, str]]:
        olds = [name for name in ends.inputs if name not in pairs and name not in signals]
        news = [name for name in ends.outputs if name not in pairs.values() and name not in signals]
        return [(old, new) for old in olds for new in news if ends.fit(old, new) and test(old, new)]

    for test in (ends.named_alike, ends.tied, ends.named_as_cache):
        found = candidates(test)
        olds, news = ([pair[side] for pair in found] for side in (0, 1))
        pairs |= {old: new for old, new in found if olds.count(old) == news.count(new) == 1}
    streamed = [name for name, value in ends.inputs.items() if declared_dims(value) != ()] or list(ends.inputs)
    if pairs.keys() >= set(streamed) or set(pairs.values()) >= ends.outputs.keys():
        if not (guessed := [name for name in ends.inputs if name in pairs and name not in given]):
            raise BweError("every input or every output is named as a cache, so no signal is left; leave that one out")
        del pairs[min(guessed, key=_is_cache_name)]

    rest = [name for name in streamed if name not in pairs]
    main = min(rest, key=_is_cache_name, default=None)
    unsure = candidates(lambda old, new: old != main and (bool(pairs) or _is_cache_name(old) or ends.is_steady(old)))
    spare = len(ends.outputs) - len(set(pairs.values())) > 1
    has_time = signals or any(set(free_axes(declared_dims(ends.inputs[name]))) - {0} for name in rest)
    may_be_offline = has_time and not pairs and not any(_is_cache_name(x) and ends.is_steady(x) for x, _ in unsure)
    if unsure and spare and not may_be_offline:
        raise BweError(_question(ends, unsure))
    return {name: pairs[name] for name in ends.inputs if name in pairs}


def _question(ends: _Ends, unsure: list[tuple[str, str]]) -> str:
    olds = list(dict.fromkeys(old for old, _ in unsure))
    choices = [
        f"{ends.shown(name)} may come from {' or '.join(repr(new) for old, new in unsure if old == name)}"
        for name in olds[:_MOST_LISTED]
    ]
    more = f"; and so for {len(olds) - _MOST_LISTED} more" * (len(olds) > _MOST_LISTED)
    example = shlex.quote("=".join([pair for pair in unsure if pair[0] == olds[0]][-1]))
    return (
        f"the graph seems to have caches, but does not show how they pair: {'; '.join(choices)}{more}. Name each with "
        f"--state IN=OUT (states= in Python), such as --state {example}. Give an input that is no cache its "
        "--time-axis INPUT=AXIS."
    )


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name.removesuffix(":0"))]


def _stem(name: str) -> list[str]:
    """`h0`, `hn` and `h_out` give `h`; `past_key_values.3.key` and `present.3.key` give `3 key`."""
    name = re.sub(r"^([hc])[0nx]$", r"\1", name.removeprefix("past_key_values"))
    return [word for word in _words(name) if word not in _DIRECTIONS]


def _is_cache_name(name: str) -> bool:
    return any(map(_CACHE_WORD.fullmatch, _words(name)))


class _Ends:
    """A graph's inputs and outputs, and the evidence that two of them are the ends of one cache."""

    def __init__(self, model: onnx.ModelProto) -> None:
        if any(declared_dims(value) is None for value in model.graph.output):
            with suppress(onnx.shape_inference.InferenceError):  # which leaves those shapes open
                model = onnx.shape_inference.infer_shapes(model)
        self.inputs = {value.name: value for value in fed_inputs(model)}
        self.outputs = {value.name: value for value in model.graph.output}
        self._parents: dict[str, str] = {}
        joined, recurrent = [], []
        for node in model.graph.node:
            links = []
            if node.op_type in _VIEWS:
                links = [(node.input[0], name) for name in node.output]
            elif node.op_type in ("Concat", "ScatterND"):
                links = [(name, node.output[0]) for name in node.input[:: 1 if node.op_type == "Concat" else 2]]
                joined.append(node.output[0])
            elif node.op_type in _RECURRENCES:
                links = [pair for pair in zip(node.input[5:7], node.output[1:], strict=False) if all(pair)]
                recurrent += [final for _, final in links]
            for one, other in links:
                self._parents[self._group(other)] = self._group(one)
        self._joined, self._recurrent = set(map(self._group, joined)), set(map(self._group, recurrent))

    def _group(self, name: str) -> str:
        """One name for all the tensors that hold copies of each other's elements."""
        while (parent := self._parents.get(name, name)) != name:
            name = parent
        return name

    def shown(self, name: str) -> str:
        dims = declared_dims((self.outputs | self.inputs)[name])
        return repr(name) if dims is None else f"{name!r} [{', '.join(str(size or '?') for size in dims)}]"

    def fit(self, old: str, new: str) -> bool:
        values = self.inputs[old], self.outputs[new]
        if len({value.type.tensor_type.elem_type for value in values} - {0}) > 1:
            return False
        taken, made = map(declared_dims, values)
        if taken is None or made is None:
            return True
        sizes = zip(taken, made, strict=False)
        return len(taken) == len(made) and all(a == b or str in (type(a), type(b)) for a, b in sizes)

    def is_steady(self, old: str) -> bool:
        """Whether an input has no free axis that may be time."""
        return set(free_axes(declared_dims(self.inputs[old]))) <= {0}

    def named_alike(self, old: str, new: str) -> bool:
        stem = _stem(old)
        is_signal = all(word.isdigit() or _SIGNAL_WORD.fullmatch(word) for word in stem)
        return stem == _stem(new) and (_is_cache_name(old) or (self.is_steady(old) and not is_signal))

    def tied(self, old: str, new: str) -> bool:
        """They are a recurrence's first and last state, or are cut from what the same Concat or ScatterND joins."""
        group = self._group(old)
        return group == self._group(new) and (
            group in self._recurrent or (group in self._joined and self.is_steady(old))
        )

    def _is_settled(self, new: str) -> bool:
        return set(free_axes(declared_dims(self.outputs[new]))) <= {0}

    def named_as_cache(self, old: str, new: str) -> bool:
        return _is_cache_name(old) and (_is_cache_name(new) or (self.is_steady(old) and self._is_settled(new)))
