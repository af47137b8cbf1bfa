"""Adoption: a graph that already streams, with cache inputs and outputs of its own, becomes a step graph."""

from bwe.export.adoption.driver import Adopted, Wishes, adopt
from bwe.export.adoption.pairing import pair_caches

__all__ = ["Adopted", "Wishes", "adopt", "pair_caches"]
