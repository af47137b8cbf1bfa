"""The C generator: any step graph as tuned C, for the native backend or as a CMake project."""

from bwe.targets.c.library import build_library, build_tile_library
from bwe.targets.c.project import Project, check_project, write_project
from bwe.targets.c.target import CPUS

__all__ = ["CPUS", "Project", "build_library", "build_tile_library", "check_project", "write_project"]
