"""Builds TensorRT engines from step graphs."""

from bwe.targets.tensorrt.builder import Engine, build_engine

__all__ = ["Engine", "build_engine"]
