"""Compiling a model's C interface into a WebAssembly module that imports nothing."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from bwe.errors import BweError
from bwe.runtime.native import zig_command
from bwe.targets.c.interface import Interface, array_text
from bwe.targets.c.library import link
from bwe.targets.c.memory import ALIGNMENT
from bwe.targets.c.source import TEMPLATES as C_TEMPLATES
from bwe.targets.c.target import WASM

TEMPLATES = Path(__file__).with_name("templates")
_STACK_BYTES = 1 << 16  # kernels keep no arrays there, and the default is 16 MiB for every stream


def compiler() -> list[str]:
    if not (zig := zig_command()):
        raise BweError("WebAssembly is built with Zig, which the extra `cc` installs: pip install ziglang")
    return [
        *zig,
        "-target",
        "wasm32-wasi",
        "-mexec-model=reactor",
        *WASM.flags,
        f"-Wl,-z,stack-size={_STACK_BYTES}",
        "-s",
    ]


def build_binary(interface: Interface) -> bytes:
    texts = {
        f"{interface.prefix}.h": interface.header(),
        "programs.h": interface.fill(C_TEMPLATES / "programs.h"),
        "model.c": interface.code(),
        "packed.c": array_text("packed_weights", packed(interface.source.weights)),
        "exports.c": interface.fill(TEMPLATES / "exports.c"),
    }
    return link(compiler(), texts)


def packed(weights: bytes) -> bytes:
    """Each line of the weights as a 1 and its FP16 form where that is exact, or as a 0 and itself.

    WebAssembly has no instruction that widens FP16, so that is done once, at the start.
    """
    lines = np.frombuffer(weights, "<f4").reshape(-1, ALIGNMENT // 4)
    with np.errstate(all="ignore"):
        halves = lines.astype("<f2")
        exact = (np.isfinite(lines) & (halves.astype("<f4").view("<u4") == lines.view("<u4"))).all(axis=1)
    return b"".join(
        b"\1" + half.tobytes() if narrow else b"\0" + line.tobytes()
        for line, half, narrow in zip(lines, halves, exact, strict=True)
    )
