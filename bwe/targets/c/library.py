"""Compiling a step graph into the shared library that the native backend loads."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from bwe.contract import Contract
from bwe.runtime import native
from bwe.targets.c.source import generate
from bwe.targets.c.target import Target

INCLUDE = Path(__file__).with_name("include")
# The code is vectorised already, its copies are too short to repay a call, and its scratch memory changes type.
FLAGS = ["-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-tree-vectorize", "-fno-builtin-memcpy"]
FLAGS += ["-fno-strict-aliasing"]
_ENTRY = "\nvoid bwe_step(void *const *call) { run_hop(call[0], call[1], call + 2); }\n"


def build_library(graph: onnx.ModelProto, directory: Path) -> None:
    """Fill `directory` with what `NativeBackend` loads: code for this processor, weights, and a description."""
    contract = Contract.of(graph)
    source = generate(graph, native_target())
    directory.mkdir(parents=True, exist_ok=True)
    (directory / native.LIBRARY).write_bytes(link_shared({"model.c": source.text + _ENTRY}))
    (directory / native.WEIGHTS).write_bytes(source.weights)
    description = {
        "version": native.VERSION,
        "contract": contract.to_json(),
        "state_bytes": source.state_bytes,
        "memory_bytes": source.memory_bytes,
        "inputs": [[port.name, port.shape, port.buffer.dtype.name] for port in source.inputs],
        "outputs": [[port.name, port.shape, port.buffer.dtype.name] for port in source.outputs],
    }
    (directory / native.DESCRIPTION).write_text(json.dumps(description))


def native_target() -> Target:
    return Target.of(_run([*native.compiler_command(), "-dM", "-E", "-x", "c", "-"]).split())


def link_shared(texts: Mapping[str, str], *flags: str) -> bytes:
    """A shared library for `native_target()`."""
    return link([*native.compiler_command(), "-fPIC", "-shared", *flags], texts)


def link(compiler: Sequence[str], texts: Mapping[str, str]) -> bytes:
    """What `compiler` makes of C files and headers, which are given by name."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in texts.items():
            Path(scratch, name).write_text(text)
        sources, output = [str(Path(scratch, name)) for name in texts if name.endswith(".c")], Path(scratch, "linked")
        # Zig adds debugging information unless it is told not to.
        _run([*compiler, "-std=gnu11", "-g0", *FLAGS, "-I", str(INCLUDE), *sources, "-o", str(output), "-lm"])
        return output.read_bytes()


def _run(command: Sequence[str]) -> str:
    result = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise native.NoCompilerError(f"the C compiler {command[0]} failed: {reason.strip()}")
    return result.stdout
