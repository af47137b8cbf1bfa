"""What the generator needs to know of a processor."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Target:
    """These tune the code and never make it unportable: the headers hold plain C for every instruction used."""

    lanes: int  # floats in a vector register
    registers: int
    halves: bool  # one instruction widens FP16 to FP32, so weights may be stored narrow
    dot: str | None = None  # has 8-bit dot products, whose first operand is "signed" or "unsigned"
    flags: tuple[str, ...] = ()  # what a CMake project adds to enable the instructions
    words_from: int | None = None  # the uses of each 8-bit weight that repay widening it for 16-bit dot products
    nest_cycles: int = 30  # charged for each loop nest: a call, and code that has left the cache since the last hop
    rounded: bool = False  # for one layer: its weights were rounded to 8 bits, so its input needs no more than 16
    interleaved: bool = False  # streams fill the vectors, so no axis of a layer has to

    @property
    def words(self) -> bool:
        """Whether it has dot products of 16-bit words, as x86 and WebAssembly do."""
        return self.words_from is not None or self.lanes > 4

    @property
    def runs(self) -> bool:
        """Whether its quickest product of bytes gives 16-bit sums, as on x86 from AVX2 until VNNI."""
        return self.dot == "signed" and self.lanes > 4

    @staticmethod
    def of(macros: Collection[str]) -> Target:
        """The target that a compiler's predefined macros describe."""
        if "__AVX512F__" in macros:
            return Target(16, 32, True, "unsigned" if "__AVX512VNNI__" in macros else "signed")
        if "__AVX2__" in macros:
            plain = replace(CPUS["avx2"], halves="__F16C__" in macros, flags=())
            return replace(plain, dot="unsigned", words_from=None) if "__AVXVNNI__" in macros else plain
        if "__aarch64__" in macros:
            return CPUS["neon"]
        return Target(4, 16, False, "signed", words_from=1) if "__SSE2__" in macros else Target(4, 16, False)


CPUS = {
    "neon": Target(4, 32, True, "signed"),
    "avx2": Target(8, 16, True, "signed", ("-march=x86-64-v3",), words_from=2, nest_cycles=150),
    "avx512": Target(16, 32, True, "unsigned", ("-march=x86-64-v4", "-mavx512vnni")),
}
# An engine maps values to x86's 16 registers and keeps some for itself: 12 ran fastest in V8, of 10 to 16.
WASM = Target(4, 12, False, "signed", ("-msimd128",), words_from=1)
