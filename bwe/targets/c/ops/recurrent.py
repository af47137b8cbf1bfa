"""GRU, LSTM and RNN, unrolled over their steps. Every step calls the same few functions."""

from __future__ import annotations

from collections.abc import Callable

from bwe.targets.c.ops.arithmetic import ACTIVATIONS, clip
from bwe.targets.c.ops.operation import Operation, rule
from bwe.targets.c.ops.products import matmul
from bwe.targets.c.tensor import Tensor, concat

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class _Cell:
    """One direction of a layer. Its methods map (projected input, states) to the next states, each `[batch, size]`."""

    def __init__(self, node: Operation, direction: int) -> None:
        self.node, self.direction = node, direction
        self.recurrence = node[2][direction].move(0, 1)
        bias = node.optional(3)
        self.input_bias, self.bias = (bias[direction].split(0, 2)[half] if bias else None for half in (0, 1))
        defaults = _DEFAULT_ACTIVATIONS[node.op]
        given = [name.decode() for name in node.attribute("activations", [])]
        self.activations = given[direction * len(defaults) :][: len(defaults)] or defaults
        if unknown := set(self.activations) - set(ACTIVATIONS):
            raise node.refusal(f"with the activation {unknown.pop()}")

    def linear(self, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        y = matmul(x, weights, self.node.target)
        return y + bias if bias else y

    def activate(self, which: int, x: Tensor) -> Tensor:
        limit = self.node.attribute("clip")
        return ACTIVATIONS[self.activations[which]](x if limit is None else clip(x, -limit, limit))

    def rnn(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activate(0, self.linear(hidden, self.recurrence, self.bias) + x)]

    def gru(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        size = hidden.shape[1]

        def recurrent(state: Tensor, start: int, count: int) -> Tensor:
            bias = self.bias and self.bias.slice(0, start, count)
            return self.linear(state, self.recurrence.slice(1, start, count), bias)

        at_once = self.node.attribute("linear_before_reset", 0)
        linear = recurrent(hidden, 0, 3 * size if at_once else 2 * size)
        update, reset = self.activate(0, linear.slice(1, 0, 2 * size) + x.slice(1, 0, 2 * size)).stored().split(1, 2)
        memory = linear.slice(1, 2 * size, size) * reset if at_once else recurrent(reset * hidden, 2 * size, size)
        candidate = self.activate(1, memory + x.slice(1, 2 * size, size))
        return [candidate + update * (hidden - candidate)]

    def lstm(self, x: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        admit, emit, forget, candidate = (self.linear(hidden, self.recurrence, self.bias) + x).split(1, 4)
        peepholes = self.node.optional(7)
        peeps = peepholes[self.direction].split(0, 3) if peepholes else None

        def gate(value: Tensor, peep: int, state: Tensor) -> Tensor:
            return self.activate(0, value + peeps[peep] * state if peeps else value)

        cell = (gate(forget, 2, cell) * cell + gate(admit, 0, cell) * self.activate(1, candidate)).stored()
        return [gate(emit, 1, cell) * ACTIVATIONS[self.activations[2]](cell), cell]


def _stack(tensors: list[Tensor], axis: int) -> Tensor:
    return concat([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in tensors], axis)


@rule("RNN", "GRU", "LSTM")
def recurrent_layer(node: Operation) -> list[Tensor]:
    node.require(layout=0, input_forget=0, hidden_size=node[2].shape[2])
    x, mode = node[0].stored(), node.attribute("direction", "forward")
    steps, batch, _ = x.shape
    if node.optional(4) and (node.constant(4) != steps).any():
        raise node.refusal("with sequence lengths")
    zeros = Tensor.constant(0, x.kind).broadcast((node[2].shape[0], batch, node[2].shape[2]))
    initial = [node.optional(slot) or zeros for slot in ((5, 6) if node.op == "LSTM" else (5,))]
    sequences, finals = [], []
    for direction in range(node[2].shape[0]):
        cell = _Cell(node, direction)
        advance: Callable[..., list[Tensor]] = getattr(cell, node.op.lower())
        projected = cell.linear(x, node[1][direction].move(0, 1), cell.input_bias).copy(range(3))
        states, outputs = [state[direction].stored() for state in initial], {}
        for step in reversed(range(steps)) if direction or mode == "reverse" else range(steps):
            states = [state.stored() for state in advance(projected[step], *states)]
            outputs[step] = states[0]
        sequences.append(_stack([outputs[step] for step in range(steps)], 0))
        finals.append(states)
    return [_stack(sequences, 1), *(_stack(list(states), 0) for states in zip(*finals, strict=True))]
