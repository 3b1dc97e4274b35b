"""What the destination cannot hold of a source's runs. It is stored as JSON, so field names never change."""

import time
from collections.abc import Collection

import msgspec

_MOST_CHARACTERS = 2000


class Failure(msgspec.Struct, frozen=True):
    at: float  # a later success of a stream ends it
    message: str

    @classmethod
    def of(cls, message: str) -> "Failure":
        """Keep both ends of a long message, as the next step comes last."""
        half = _MOST_CHARACTERS // 2
        return cls(time.time(), f"{message[:half]} ... {message[-half:]}" if len(message) > 2 * half else message)


class Verified(msgspec.Struct, frozen=True):
    at: float
    differences: int  # that were not repaired


class History(msgspec.Struct, omit_defaults=True):
    failures: dict[str, Failure] = {}  # by stream
    of_all: Failure | None = None  # of a run that broke off before it could tell its streams apart
    of_no_stream: Failure | None = None  # of a run whose streams all loaded
    verified: dict[str, Verified] = {}
    going: list[list[str] | None] = []  # the streams of each sync that is going; None for all

    def fail(self, streams: Collection[str] | None, failure: Failure) -> None:
        if streams is None:
            self.of_all = failure
        else:
            self.failures |= dict.fromkeys(streams, failure)

    def failure_since(self, stream: str, success: float | None) -> Failure | None:
        failures = [failure for failure in (self.failures.get(stream), self.of_all) if failure]
        return max((failure for failure in failures if failure.at > (success or 0)), key=lambda f: f.at, default=None)

    def is_going(self, stream: str) -> bool:
        return any(streams is None or stream in streams for streams in self.going)
