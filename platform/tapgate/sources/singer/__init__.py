"""A Singer tap as a child process."""

from tapgate.sources.singer.split import SplitTap
from tapgate.sources.singer.tap import Tap, TapRun

__all__ = ["SplitTap", "Tap", "TapRun"]
