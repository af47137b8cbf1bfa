"""The rates and the hop at which models can run as one graph, worked out from their contracts alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral

from bwe.contract import Contract, Signal
from bwe.errors import BweError
from bwe.runtime.ports import main_signal

RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)
HOPS_MS = (10, 20, 30, 40, 60)


def ends(contract: Contract) -> tuple[Signal, Signal]:
    """A model's first input and first output that run in time."""
    return contract.inputs[main_signal(contract.inputs)], contract.outputs[main_signal(contract.outputs)]


@dataclass(frozen=True)
class Route:
    """Models in sequence between two rates. `hop` counts input samples; an encoder has no `output_rate`."""

    contracts: tuple[Contract, ...]
    input_rate: int
    output_rate: int | None
    hop: int

    @classmethod
    def plan(
        cls, contracts: Sequence[Contract], input_rate: int | None, output_rate: int | None, hop: int | None
    ) -> Route:
        """The defaults are the models' own rates and the shortest hop. A refusal names the nearest that works."""
        for index, contract in enumerate(contracts, 1):
            source, result = ends(contract)
            if not source.rate:
                raise BweError(f"{contract.name} has no known rate; if it takes audio, export it with --input-rate")
            if not result.rate and (output_rate or index < len(contracts)):
                raise BweError(f"{contract.name} gives no audio, so no model or output rate can follow it")
        input_rate = _rate("input", input_rate, ends(contracts[0])[0].rate)
        route = cls(tuple(contracts), input_rate or 0, _rate("output", output_rate, ends(contracts[-1])[1].rate), 0)
        hops = route._hops()
        if hop is not None and not (isinstance(hop, Integral) and hop in hops):
            raise BweError(
                f"{'+'.join(contract.name for contract in contracts)} cannot take a hop of {hop!r} samples at "
                f"{input_rate} Hz; {_choices(hop, hops)} "
                f"({', '.join(f'{1000 * each / route.input_rate:g}' for each in hops)} ms)"
            )
        return cls(route.contracts, route.input_rate, route.output_rate, int(hop or hops[0]))

    @property
    def seconds(self) -> Fraction:
        return Fraction(self.hop, self.input_rate)

    @property
    def resamples(self) -> bool:
        """Whether either rate is not the models' own."""
        return (self.input_rate, self.output_rate) != (
            ends(self.contracts[0])[0].rate,
            ends(self.contracts[-1])[1].rate,
        )

    @property
    def is_one_model(self) -> bool:
        return len(self.contracts) == 1 and not self.resamples

    def model_hops(self) -> list[int]:
        """The hop at each model's input."""
        return [int(self.seconds * (ends(contract)[0].rate or 0)) for contract in self.contracts]

    def name(self) -> str:
        """The models' names, then whatever differs from the defaults."""
        rates = f"_{self.input_rate}" + f"to{self.output_rate}" * bool(self.output_rate)
        hop = f"_hop{self.hop}" * (self.hop != self._hops()[0])
        return "+".join(contract.name for contract in self.contracts) + rates * self.resamples + hop

    def _hops(self) -> list[int]:
        """Those that are whole samples at both rates, and whole hops of every model."""
        spans = [Fraction(source.hop, source.rate or 0) for source, _ in map(ends, self.contracts)]
        spans += [Fraction(1, rate) for rate in (self.input_rate, self.output_rate) if rate]
        least = Fraction(math.lcm(*(x.numerator for x in spans)), math.gcd(*(x.denominator for x in spans)))
        found = {seconds for ms in HOPS_MS if (seconds := Fraction(ms, 1000)) % least == 0}
        if self.is_one_model or not found:
            found.add(least)
        return [int(seconds * self.input_rate) for seconds in sorted(found)]


def _rate(side: str, asked: int | None, own: int | None) -> int | None:
    if asked is None:
        return own
    rates = sorted({*RATES, own or RATES[0]})
    if not (isinstance(asked, Integral) and asked in rates):
        raise BweError(f"the {side} rate cannot be {asked!r} Hz; {_choices(asked, rates)}")
    return int(asked)


def _choices(asked: object, valid: Sequence[int]) -> str:
    listed = ", ".join(map(str, valid))
    if not isinstance(asked, Integral):
        return f"give one of the whole numbers {listed}"
    return f"the nearest that works is {min(valid, key=lambda value: abs(value - int(asked)))}, of {listed}"
