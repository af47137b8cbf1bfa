"""Writes model repositories for Triton Inference Server."""

from bwe.targets.triton.repository import Served, check_repository, graph_streams, write_repository

__all__ = ["Served", "check_repository", "graph_streams", "write_repository"]
