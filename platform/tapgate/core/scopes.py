"""The part of a stream that a read has covered in full."""

from dataclasses import dataclass

from tapgate.core.ranges import Range


@dataclass(frozen=True)
class WholeStream:
    """All its rows, as under `write: replace` or in a full refresh."""


@dataclass(frozen=True)
class Version:
    """The rows that came with this version of the table, which retires the earlier versions."""

    number: int


Scope = WholeStream | Version | Range
