"""Run the benchmarks, and put their tables in the docs."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PAGES = {"outside": "own-models.md", "size": "c.md", "arm": "c.md"}  # of the sections that are not in performance.md


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument("--bbwe", help="as for benchmarks.paced")
    parser.add_argument("--bbwe-arm", help="the same program, cross-built for benchmarks.arm")
    parser.add_argument("--graphs", nargs="+", help="as for benchmarks.outside, which runs only with them")
    args = parser.parse_args()
    bbwe = ["--bbwe", args.bbwe] if args.bbwe else []
    avx2 = {"BWE_CFLAGS": "-march=x86-64-v3", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    sections: dict[str, tuple[list[str], dict[str, str]]] = {
        "fullband": (["benchmarks.hop", "fullband", "--peers", "onnxruntime", "openvino"], {}),
        "fullband-whole": (["benchmarks.whole", "fullband", "--seconds", "120"], {}),
        "paced": (["benchmarks.paced", *bbwe], {}),
        "paced-avx2": (["benchmarks.paced", *bbwe], avx2),
        "calls": (["benchmarks.calls"], {}),
        "batch": (["benchmarks.batch"], {}),
        "size": (["benchmarks.footprint"], {}),
        "arm": (["benchmarks.arm", *(["--bbwe", args.bbwe_arm] if args.bbwe_arm else [])], {}),
        "hop": (["benchmarks.hop"], {}),
        "avx2": (["benchmarks.hop", "--peers", "onnxruntime", "openvino", "int8", "--narrow"], avx2),
        "whole": (["benchmarks.whole"], {}),
        "web": (["benchmarks.web"], {}),
        "triton": (["benchmarks.triton"], {}),
        "commands": (["benchmarks.commands"], {}),
    }
    if args.graphs:
        sections["outside"] = (["benchmarks.outside", *args.graphs], {})
    if unknown := set(args.sections) - sections.keys():
        parser.error(f"cannot run {min(unknown)}; choose from {', '.join(sections)}, or outside with --graphs")
    for name in args.sections or sections:
        command, environment = sections[name]
        tables = subprocess.check_output([sys.executable, "-m", *command], env=os.environ | environment, text=True)
        print(tables, flush=True)
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        page = DOCS / PAGES.get(name, "performance.md")
        before, rest = page.read_text("utf-8").split(start)
        page.write_text(before + start + tables + end + rest.split(end)[1], "utf-8")


if __name__ == "__main__":
    main()
