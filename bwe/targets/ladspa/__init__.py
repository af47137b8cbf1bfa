"""A step graph as a LADSPA plugin, for FFmpeg, GStreamer, PipeWire and other audio hosts."""

from bwe.targets.ladspa.plugin import Plugin, check_plugin, write_plugin

__all__ = ["Plugin", "check_plugin", "write_plugin"]
