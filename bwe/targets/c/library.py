"""Compiling a step graph into the shared library that the native backend loads."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from bwe.contract import Contract
from bwe.runtime import native
from bwe.store.cache import digest
from bwe.targets.c.batch import generate_tile
from bwe.targets.c.source import GeneratedC, generate
from bwe.targets.c.target import Target

INCLUDE = Path(__file__).with_name("include")
# The code is vectorised already, its copies are too short to repay a call, and its scratch memory changes type.
FLAGS = ["-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-tree-vectorize", "-fno-builtin-memcpy"]
FLAGS += ["-fno-strict-aliasing"]
_ENTRY = """
void bwe_step(void *const *call) { run_hop(call[0], call[1], call + 2); }

typedef struct {
  void *const *call;
  const float *samples;
  size_t count;
  float limit;
} guarded_call;

int bwe_step_guarded(const guarded_call *g) {
  int32x4 sound = {-1, -1, -1, -1};
  size_t i = 0;
  for (; i + 4 <= g->count; i += 4) sound &= abs_4(load_float_4(g->samples + i)) <= g->limit;
  for (; i < g->count; i++) sound &= splat_4(fabsf(g->samples[i])) <= g->limit;
  if (!(sound[0] & sound[1] & sound[2] & sound[3])) return 0;
  bwe_step(g->call);
  return 1;
}

void bwe_step_each(const void *weights, void *const *streams, size_t count, size_t pointers) {
  for (; count; count--, streams += pointers) run_hop(weights, streams[0], streams + 1);
}
"""
_TILE_ENTRY = """
void bwe_step_tiles(const void *weights, void *scratch, void *const *streams, size_t count) {
  for (; count; count--, streams += TILE * POINTERS) run_tile(weights, scratch, streams);
}
"""


def build_library(graph: onnx.ModelProto, directory: Path) -> None:
    """Fill `directory` with what `NativeBackend` loads: code for this processor, weights, and a description."""
    contract = Contract.of(graph)
    source = generate(graph, native_target())
    description = {
        "contract": contract.to_json(),
        "state_bytes": source.memory.state_bytes,
        "memory_bytes": source.memory.size,
        "inputs": [[port.name, port.shape, port.buffer.dtype.name] for port in source.inputs],
        "outputs": [[port.name, port.shape, port.buffer.dtype.name] for port in source.outputs],
    }
    _write(directory, source.text + _ENTRY, source.weights, description | _marks(source))


def build_tile_library(graph: onnx.ModelProto, directory: Path) -> None:
    """The same for the code that advances several of that library's streams at once."""
    source = generate(graph, native_target())
    tile = generate_tile(source)
    description = {"streams": tile.streams, "scratch_bytes": tile.scratch_bytes}
    _write(directory, tile.text + _TILE_ENTRY, tile.weights, description | _marks(source))


def _marks(source: GeneratedC) -> dict[str, Any]:
    """Two libraries agree on where a stream's state lies if their `layout` is equal."""
    return {"version": native.VERSION, "layout": digest(source.text.encode())}


def _write(directory: Path, text: str, weights: bytes, description: Mapping[str, Any]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / native.LIBRARY).write_bytes(link_shared({"model.c": text}))
    (directory / native.WEIGHTS).write_bytes(weights)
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
