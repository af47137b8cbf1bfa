"""A step graph as WebAssembly, with an ES module, an AudioWorklet and a page to try it on."""

from bwe.targets.wasm.site import Site, check_site, write_site

__all__ = ["Site", "check_site", "write_site"]
