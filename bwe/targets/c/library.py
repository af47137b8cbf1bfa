"""Compiling a step graph into the shared library that the native backend loads."""

from __future__ import annotations

import json
import subprocess
import tempfile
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
    macros = _compile("-dM", "-E", "-x", "c", "-").split()
    source = generate(graph, Target.of(macros))
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        code = Path(scratch, "model.c")
        code.write_text(source.text + _ENTRY)
        output = directory.absolute() / native.LIBRARY
        _compile("-std=gnu11", *FLAGS, "-fPIC", "-shared", "-I", str(INCLUDE), str(code), "-o", str(output), "-lm")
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


def _compile(*arguments: str) -> str:
    command = native.compiler_command()
    result = subprocess.run([*command, *arguments], input="", capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise native.NoCompilerError(f"the C compiler {command[0]} failed: {reason.strip()}")
    return result.stdout
