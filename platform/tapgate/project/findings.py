"""What discovery has found changed. It is stored in the destination as JSON, so field names never change."""

from typing import Literal

import msgspec

from tapgate.core.errors import DestinationError
from tapgate.destinations.base import Destination

_TOPIC = "drift"

# `reported` and `sync` let the change pass; `accepted` and `reverted` end a pause.
Outcome = Literal["reported", "sync", "paused", "accepted", "reverted"]


class DriftChange(msgspec.Struct, frozen=True):
    stream: str
    kind: str
    text: str
    consequence: str
    breaking: bool
    loses_key: bool


class DriftFinding(msgspec.Struct, frozen=True):
    id: str
    at: float  # seconds since 1970
    catalogs: tuple[str, str]  # the hashes of the accepted one and of the offered one
    outcome: Outcome
    changes: tuple[DriftChange, ...]

    @property
    def paused(self) -> bool:
        return self.outcome == "paused"

    def listed(self, most: int) -> list[str]:
        """Return a line for each of the first changes."""
        rest = len(self.changes) - most
        lines = [f"{change.stream}: {change.text}" for change in self.changes[:most]]
        return [*lines, f"and {rest:,} more"] if rest > 0 else lines

    def pause_reason(self, source: str) -> str:
        cause = "a key was lost" if any(change.loses_key for change in self.changes) else "`on_drift` is `pause`"
        return f"{source} is paused: its schema changed, and {cause} ({'; '.join(self.listed(3))}). {way_out(source)}"


def way_out(source: str) -> str:
    return (
        f"Scheduled runs skip until you accept the change: run `tapgate discover {source} --accept`, "
        f"or launch the job {source}_discover with `accept: true`."
    )


def findings(destination: Destination, source: str, newest: int = 1) -> list[DriftFinding]:
    """Read the stored findings, the newest first."""
    try:
        return [msgspec.json.decode(text, type=DriftFinding) for text in destination.notes(source, _TOPIC, newest)]
    except msgspec.DecodeError as error:
        raise DestinationError(
            f"{destination.label}: the drift history of {source} cannot be read ({error}). "
            "Upgrade Tapgate to the version that wrote it."
        ) from None


def last_finding(destination: Destination, source: str) -> DriftFinding | None:
    return next(iter(findings(destination, source)), None)


def add_finding(destination: Destination, source: str, finding: DriftFinding) -> None:
    destination.add_note(source, _TOPIC, msgspec.json.encode(finding).decode())


def pause_reason(destination: Destination, source: str) -> str | None:
    finding = last_finding(destination, source)
    return finding.pause_reason(source) if finding and finding.paused else None
