"""A Singer tap as a child process: its install, its secrets, its log and its end."""

from tapgate.sources.tap.tap import Tap, TapRun

__all__ = ["Tap", "TapRun"]
