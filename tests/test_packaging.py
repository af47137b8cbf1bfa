"""What a Jetson and Triton need of the package, which is developed on a newer Python."""

import ast
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_python_3_12_installs_and_parses_the_source():
    assert "3.12" in SpecifierSet(PROJECT["requires-python"])
    for path in (ROOT / "bwe").rglob("*.py"):
        ast.parse(path.read_bytes(), path, feature_version=(3, 12))


def test_numpy_1_may_stay():
    (numpy,) = [x for x in map(Requirement, PROJECT["dependencies"]) if x.name == "numpy"]
    assert "1.26.4" in numpy.specifier
