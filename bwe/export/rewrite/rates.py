"""Inputs at different rates, such as audio beside its features, where the graph does not state the ratio."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import combinations

from bwe.errors import BweError
from bwe.export.rewrite.probing import stride_products, written_sizes
from bwe.export.rewrite.signals import Input
from bwe.export.rewrite.trace import Offline

_MOST_RUNS = 600
_LARGEST_RATIO = 4096
_EQUAL_STEPS = (16, 960)
_FRAMES = (12, 16)  # of the slower input, in a trial


def timings(
    offline: Offline, inputs: Sequence[Input], given: Mapping[str, Fraction]
) -> Iterator[tuple[Sequence[Input], Mapping[str, Fraction]]]:
    """The inputs' clocks and paces to try, likeliest first. One name may stand for axes of different lengths."""
    apart = [replace(spec, clock=spec.clock and f"{spec.name}:{spec.axis}") for spec in inputs]
    if given:
        paces = {next(spec.name for spec in inputs if spec.clock): Fraction(1), **given}
        claims = {(spec.clock, paces[spec.name]) for spec in inputs if spec.name in paces}
        split = {clock for clock, count in Counter(clock for clock, _ in claims).items() if count > 1}
        yield [own if spec.clock in split else spec for spec, own in zip(inputs, apart, strict=True)], given
        return
    guesses = ((apart, paces) for paces in _likely_paces(offline, inputs))
    is_shared = len({spec.clock for spec in inputs}) < len({spec.clock for spec in apart})
    if not any(_runs(offline, inputs, steps) for steps in _EQUAL_STEPS):
        yield from guesses  # first, since the search for a common length would be long and in vain
    elif is_shared:
        yield inputs, {}
    yield apart, {}
    yield from guesses  # unless they are used up


def guessed_rates(offline: Offline, inputs: Sequence[Input]) -> Iterator[str]:
    """For inputs that were taken to keep step: a note for each that the graph would take at half that rate as well."""
    first, *others = (spec for spec in inputs if spec.clock)
    for other in (spec for spec in others if spec.clock != first.clock):
        if _runs(offline, [replace(spec, hop=1 + (spec.clock != other.clock)) for spec in inputs], _FRAMES[0]):
            yield (
                f"{other.name!r} is assumed to go at the rate of {first.name!r}, as the graph takes others too; if it "
                f"does not, give --hop and --input-hop {other.name}=N"
            )


def _likely_paces(offline: Offline, inputs: Sequence[Input]) -> Iterator[dict[str, Fraction]]:
    """The other inputs' steps for each of the first's, at which the graph runs. The ratio is a number in the graph."""
    _, *others = (spec.name for spec in inputs if spec.clock)
    factors = [
        int(x.max())
        for x in offline.weights.values()
        if x.dtype.kind == "f" and 0 < x.size <= 4 and 1 < x.max() <= _LARGEST_RATIO
    ]
    numbers = {*written_sizes(offline), *factors, *stride_products(offline.nodes, upwards=True)}
    numbers |= {math.prod(factors), *stride_products(offline.nodes)}
    ratios = sorted((number for number in numbers if 1 < number <= _LARGEST_RATIO), reverse=True)
    groups = (group for count in range(len(others), 0, -1) for group in combinations(others, count))
    trials = ((group, pace) for group in groups for n in ratios for pace in (Fraction(1, n), Fraction(n)))
    for _, (group, pace) in zip(range(_MOST_RUNS), trials, strict=False):
        paced = [replace(spec, hop=pace.numerator if spec.name in group else pace.denominator) for spec in inputs]
        for extra in (0, 1):  # a centred STFT gives one more frame
            if all(_runs(offline, [replace(s, extra=extra * (s.hop == 1)) for s in paced], n) for n in _FRAMES):
                yield {name: pace if name in group else Fraction(1) for name in others}
                break


def _runs(offline: Offline, inputs: Sequence[Input], hops: int) -> bool:
    try:
        offline.run(inputs, hops, 1)
    except BweError:
        return False
    return True
