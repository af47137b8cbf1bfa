"""The CMake project: built as its users build it, and run against the native backend."""

import json
import re
from functools import partial

import numpy as np
import pytest

from benchmarks.footprint import qemu
from bwe.contract import Contract
from bwe.errors import BweError
from bwe.evaluate.bench import measure
from bwe.export.pipeline import step_graph
from bwe.runtime.model import Model
from bwe.runtime.native import NativeBackend
from bwe.store.sources import BUNDLED
from bwe.targets.c import build_library, write_project
from tests.targets import hosting
from tests.targets.c.graphs import Builder, assert_close, quantized, random_hops, run_native, speech_like

WARNINGS = "-Wall -Wextra -Wpedantic -Wshadow -Werror"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
ARM = qemu("cortex-a53")


def run(*command, status=0):
    return hosting.run(*command, status=status).stdout


def build(project, *options, compiler="gcc", flags=""):
    run(compiler, "--version")
    folder = project / f"build-{compiler}"
    choice = (
        f"--toolchain={project}/aarch64-linux-gnu.cmake" if "aarch64" in compiler else f"-DCMAKE_C_COMPILER={compiler}"
    )
    run("cmake", "-S", project, "-B", folder, choice, f"-DCMAKE_C_FLAGS={WARNINGS} {flags}", *options)
    run("cmake", "--build", folder)
    return folder


def check_example(command, model, folder, hops=30, decibels=100):
    """The example's files must hold the native backend's output, aligned and cut to the input's length."""
    inputs = {name: np.abs(x) if x.dtype == np.int32 else x / 20 for name, x in random_hops(model, hops + 4).items()}
    for name, values in inputs.items():
        values[hops:] = 0
        values[:hops].tofile(folder / name)
    ((name, expected),) = run_native(model, inputs, folder / "native").items()
    run(*command, *(folder / name for name in inputs), folder / "result")
    delay = Contract.of(model).outputs[name].delay
    wanted = expected.reshape(-1)[delay:][: hops * expected[0].size]
    assert_close(np.fromfile(folder / "result", wanted.dtype), wanted, decibels)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a project")
    write_project(speech_like("first"), directory)
    return directory


@pytest.fixture(scope="module")
def built(project):
    return build(project)


def test_example_equals_the_native_backend(built, tmp_path):
    check_example([built / "bwe_first_example"], speech_like(), tmp_path)


def test_example_keeps_a_partial_hop_and_replaces_no_file(built, tmp_path):
    np.ones(85, np.float32).tofile(tmp_path / "in")
    run(built / "bwe_first_example", tmp_path / "in", tmp_path / "out")
    assert len(np.fromfile(tmp_path / "out", np.float32)) == 170
    run(built / "bwe_first_example", tmp_path / "in", tmp_path / "in", status=1)
    assert (tmp_path / "in").stat().st_size == 340


def test_clang_builds_it_clean_under_sanitizers(project, tmp_path):
    check_example([build(project, compiler="clang", flags=SANITIZERS) / "bwe_first_example"], speech_like(), tmp_path)


def test_a_cortex_a53_gives_the_same_result_with_neon(project, tmp_path):
    folder = build(project, compiler="aarch64-linux-gnu-gcc")
    check_example([*ARM, folder / "bwe_first_example"], speech_like(), tmp_path)
    code = run("aarch64-linux-gnu-objdump", "-d", folder / "bwe_first" / "libbwe_first.a")
    assert len(re.findall(r"fmla\s+v\d+\.4s", code)) > 10 * len(re.findall(r"fmadd\s+s\d+", code)) + 100


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", pytest.param("clang", marks=pytest.mark.full)])
def test_one_arm_library_uses_dot_products_only_where_they_exist(compiler, tmp_path):
    write_project(quantized(), tmp_path)
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER_TARGET=aarch64-linux-gnu"] * (compiler == "clang")
    example = build(tmp_path, *cross, compiler=compiler) / "bwe_model_example"
    for cpu, has_dot in (("cortex-a53", False), ("cortex-a76", True)):
        (folder := tmp_path / cpu).mkdir()
        check_example([*qemu(cpu), "-d", "in_asm", "-D", folder / "log", example], quantized(), folder, decibels=90)
        assert bool(re.search(r"IN: kernel\d+_sdot", (folder / "log").read_text())) == has_dot


BATCH_PROGRAM = """#include <bwe_model_batch.h>
#include <math.h>
#include <stdlib.h>
enum { COUNT = 2 * BWE_MODEL_BATCH_TILE + 3, IN = BWE_MODEL_INPUT_SIZE, OUT = BWE_MODEL_OUTPUT_SIZE };
static char memory[2][COUNT][BWE_MODEL_BYTES], scratch[BWE_MODEL_BATCH_BYTES + 1];
static float in[COUNT * IN], out[COUNT * OUT], alone[OUT];
int main(void) {
  bwe_model *streams[2][COUNT], *active[COUNT];
  for (int i = 0; i < 2 * COUNT; i++) streams[i % 2][i / 2] = bwe_model_create(memory[i % 2][i / 2], BWE_MODEL_BYTES);
  double error = 0, power = 0;
  for (int hop = 0; hop < 20; hop++) {
    for (int i = 0; i < COUNT * IN; i++) in[i] = (float)(rand() % 200) / 100 - 1;
    for (int i = 0; i < COUNT * OUT; i++) out[i] = 77;
    for (int s = 0; s < COUNT; s++) active[s] = rand() % 8 ? streams[0][s] : NULL;
    bwe_model_step_batch(scratch + 1, active, COUNT, in, out);
    for (int s = 0; s < COUNT; s++) {
      if (active[s]) bwe_model_step(streams[1][s], in + s * IN, alone);
      for (int i = 0; i < OUT; i++) {
        error += pow(out[s * OUT + i] - (active[s] ? alone[i] : 77), 2);
        power += active[s] ? pow(alone[i], 2) : 0;
      }
    }
  }
  return !(error < 1e-9 * power);
}
"""


@pytest.mark.parametrize(
    ("graph", "compiler"),
    [
        (quantized, "aarch64-linux-gnu-gcc"),
        *(
            pytest.param(*pair, marks=pytest.mark.full)
            for pair in [
                (speech_like, "aarch64-linux-gnu-gcc"),
                (speech_like, "clang"),
                (quantized, "gcc"),
                (partial(quantized, past=400), "clang"),
            ]
        ),
    ],
)
def test_a_batch_equals_its_streams_and_leaves_idle_rows(graph, compiler, tmp_path):
    arm = "aarch64" in compiler
    write_project(graph(), tmp_path)
    (tmp_path / "app.c").write_text(BATCH_PROGRAM)
    with (tmp_path / "CMakeLists.txt").open("a") as file:
        file.write("add_executable(app app.c)\ntarget_link_libraries(app bwe::model_batch m)")
    folder = build(tmp_path, "-DBWE_BATCH=ON", "-DBWE_PROGRAMS=OFF", compiler=compiler, flags="" if arm else SANITIZERS)
    run(*qemu("cortex-a76") * arm, folder / "app")


def test_library_needs_only_libm_and_exports_only_prefixed_names(built):
    symbols = re.findall(r" ([A-Z]) (\S+)", run("nm", built / "bwe_first" / "libbwe_first.a"))
    assert {name for kind, name in symbols if kind != "U"} == {
        f"bwe_first_{name}" for name in ("create", "reset", "step", "step_int16", "process", "process_int16", "weights")
    }
    needed = {name for kind, name in symbols if kind == "U"}
    assert needed <= {"bwe_first_weights", "memset", "memcpy", "memmove", "sqrtf", "rintf", "_GLOBAL_OFFSET_TABLE_"}


def test_benchmark_reports_like_bwe_bench_and_holds_a_budget(built, tmp_path):
    bench = [built / "bwe_first_bench", "--seconds", "0.05"]
    report = json.loads(run(*bench))
    assert (report["model"], report["hop_ms"]) == ("first", 5)
    assert 0 < report["paced"]["hops"] <= 11 < report["flat_out"]["hops"]
    assert report["paced"]["p50_ms"] <= report["paced"]["p99_ms"] <= report["paced"]["max_ms"]
    build_library(speech_like(), tmp_path)
    python = measure(Model(NativeBackend(tmp_path)), seconds=0.02).report
    for ours, theirs in [(report, python), *((report[name], python[name]) for name in ("flat_out", "paced"))]:
        assert ours.keys() == theirs.keys()
    missed = json.loads(run(*bench, "--budget-ms", "1e-6", status=3))
    assert missed["paced"]["misses"] == missed["paced"]["hops"]
    run(*bench, "--budget-ms", "soon", status=2)


def test_two_installed_models_link_into_one_program(built, tmp_path):
    builder = Builder()
    hostile = '*/ "; system("x"); @prefix@ ${x} \\\n#error'
    builder.output(builder.Neg(builder.input(1, 4, name=hostile)), "int é")
    write_project(builder.model("second */ ${"), tmp_path / "second")
    assert "system(" not in "".join(path.read_text() for path in (tmp_path / "second").rglob("*.*"))
    for folder in (built, build(tmp_path / "second", "-DBWE_PROGRAMS=OFF")):
        run("cmake", "--install", folder, "--prefix", tmp_path / "installed")
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.21)
        project(app C)
        find_package(bwe_first REQUIRED)
        find_package(bwe_second REQUIRED)
        add_executable(app app.c)
        target_link_libraries(app bwe::first bwe::second)""")
    (tmp_path / "app.c").write_text("""#include <bwe_first.h>
        #include <bwe_second.h>
        static char a[BWE_FIRST_BYTES + 1], b[BWE_SECOND_BYTES];
        int main(void) {
          float in[BWE_FIRST_INPUT_SIZE] = {2}, out[BWE_FIRST_OUTPUT_SIZE];
          if (bwe_first_create(a, BWE_FIRST_BYTES - 1)) return 1;
          bwe_first_step(bwe_first_create(a + 1, BWE_FIRST_BYTES), in, out);
          bwe_second_step(bwe_second_create(b, sizeof b), in, out);
          volatile float tiny = 1e-38f;
          return out[0] != -2 || tiny / 4 == 0; /* subnormals work again after a hop */
        }
        """)
    run(build(tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path}/installed") / "app")


def test_a_file_of_the_user_is_never_replaced(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    with pytest.raises(BweError, match=r"CMakeLists\.txt was not written by bwe-export"):
        write_project(speech_like(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["project(mine)"]
    for _ in range(2):
        assert write_project(speech_like(), tmp_path / "own").header.exists()


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in BUNDLED if not name.endswith(("_4k", "_2k"))])
@pytest.mark.parametrize("compiler", ["gcc", "clang", "aarch64-linux-gnu-gcc"])
def test_bundled_models(name, compiler, tmp_path):
    model, arm = step_graph(name), "aarch64" in compiler
    write_project(model, tmp_path)
    folder = build(tmp_path, compiler=compiler, flags=SANITIZERS if compiler == "gcc" else "")
    check_example([*ARM * arm, folder / f"bwe_{name}_example"], model, tmp_path, hops=8, decibels=80)


@pytest.mark.full
@pytest.mark.parametrize(("name", "decibels"), [("ubgan_blind", 60), ("streamwsr_8k", 35)])
def test_bundled_int8_models_on_both_kinds_of_arm(name, decibels, tmp_path):
    """A sum in another order can move a value to the next 8-bit code, so the limits are near INT8's own error."""
    model = step_graph(name, "int8")
    write_project(model, tmp_path)
    example = build(tmp_path, compiler="aarch64-linux-gnu-gcc") / f"bwe_{name}_example"
    for cpu in ("cortex-a53", "cortex-a76"):
        (tmp_path / cpu).mkdir()
        check_example([*qemu(cpu), example], model, tmp_path / cpu, hops=8, decibels=decibels)
