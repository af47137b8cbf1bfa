"""Our WebAssembly against ONNX Runtime Web on the same step graphs, a hop at a time, in Node.js."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.timing import print_machine, print_table, speech
from bwe.contract import Contract
from bwe.export.pipeline import step_graph
from bwe.graph.editable import declared
from bwe.targets.wasm import write_site

CASES = ["fullband:fp32", "ubgan_blind:fp32", "ubgan_blind:int8"]
PEER, PEER_BINARY = "onnxruntime-web", "dist/ort-wasm-simd-threaded.wasm"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="MODEL:PRECISION")
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each case")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "package.json").write_text('{"type": "module"}')
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", PEER], cwd=folder, check=True)
        shutil.copy(Path(__file__).with_suffix(".js"), folder)
        for case in args.cases:
            graph = step_graph(*case.split(":"))
            contract, site = Contract.of(graph), write_site(graph, folder)
            (folder / "step.onnx").write_bytes(graph.SerializeToString())
            speech(contract.inputs["audio"].rate, 2).tofile(folder / "speech")
            types = {value.name: declared(value) for value in graph.graph.input}
            inputs = json.dumps([[name, dtype.name, shape] for name, (dtype, shape) in types.items()])
            command = ["node", "web.js", site.module.stem, inputs, str(args.seconds)]
            result = json.loads(subprocess.check_output(command, cwd=folder))
            times = (f"{result[name]:.0f}" for name in ("ours", "silence", "theirs"))
            ratio, size = result["theirs"] / result["ours"], site.binary.stat().st_size / 1000
            label = f"`{contract.name}`, {contract.precision.upper()}"
            rows.append([label, f"{size:.0f}", *times, f"{ratio:.1f}x", f"{result['snr']:.0f}"])
        peer_mb = (folder / "node_modules" / PEER / PEER_BINARY).stat().st_size / 1e6
    print_machine("ziglang")
    print(f"Node.js {result['node']}, ONNX Runtime Web {result['version']} ({peer_mb:.1f} MB without a model).\n")
    header = [
        "Model",
        "`.wasm`, kB",
        "Ours, µs",
        "After a long silence, µs",
        "ONNX Runtime Web, µs",
        "Ratio",
        "Agreement, dB",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
