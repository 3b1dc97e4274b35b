"""Compare a discovered catalog with the last accepted one, and store what comes of it in the destination."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from tapgate.contracts.drift import compare, consequence
from tapgate.destinations.base import Destination
from tapgate.project.findings import DriftChange, DriftFinding, Outcome, add_finding, last_finding
from tapgate.project.outlines import outlines
from tapgate.project.source import Source
from tapgate.singer.catalog import Catalog

_ACCEPTED = "catalog"  # the topic of the notes that hold each accepted catalog


@dataclass(frozen=True)
class Review:
    finding: DriftFinding | None  # the source's latest, which may be an earlier discovery's
    is_current: bool  # the finding is about the catalog at hand


def review_catalog(
    source: Source, destination: Destination, offered: Catalog, cached: Catalog | None, accept: bool
) -> Review:
    """Compare a catalog with the accepted one.

    `cached` stands in for the accepted catalog of a source that has only been discovered by its syncs.
    """
    stored = next(iter(destination.notes(source.name, _ACCEPTED)), None)
    if stored is None:
        accepted = cached or offered
        destination.add_note(source.name, _ACCEPTED, accepted.to_json())
    else:
        accepted = Catalog.parse(stored, f"{destination.label}: the accepted catalog of {source.name}")
    hashes = (accepted.content_hash, offered.content_hash)
    changes = tuple(_changes(source, accepted, offered)) if hashes[0] != hashes[1] else ()
    finding = last_finding(destination, source.name)
    outcome = _outcome(source, changes, accept, was_paused=bool(finding and finding.paused))
    if outcome and not (
        finding and (finding.outcome, finding.changes) == (outcome, changes) and _same(finding, hashes)
    ):
        finding = DriftFinding(uuid.uuid4().hex, time.time(), hashes, outcome, changes)
        add_finding(destination, source.name, finding)
    # After the finding, so that a kill between the two loses no change.
    if outcome != "paused" and hashes[0] != hashes[1]:
        destination.add_note(source.name, _ACCEPTED, offered.to_json())
    return Review(finding, is_current=outcome is not None)


def stored_review(source: Source, destination: Destination) -> Review:
    """Review from what is stored. No tap runs, so only a pause is still current."""
    finding = last_finding(destination, source.name)
    return Review(finding, is_current=bool(finding and finding.paused))


def _same(finding: DriftFinding, hashes: tuple[str, str]) -> bool:
    """Say whether two findings are one event.

    A pause stays one event while streams that are not selected change around it.
    """
    return finding.paused or finding.catalogs == hashes


def _changes(source: Source, accepted: Catalog, offered: Catalog) -> Iterator[DriftChange]:
    # Both under today's settings, so that an edit of tapgate.yaml is not taken for the source's doing.
    settings = source.settings()
    before, after = (outlines(catalog, source.options.select, settings) for catalog in (accepted, offered))
    for drift in compare(before, after, settings):
        text = f"{drift.field} {drift.change}" if drift.field else drift.change
        yield DriftChange(drift.stream, drift.kind, text, consequence(drift, settings), drift.breaking, drift.loses_key)


def _outcome(source: Source, changes: tuple[DriftChange, ...], accept: bool, was_paused: bool) -> Outcome | None:
    if not changes:
        return "reverted" if was_paused else None
    if accept:
        return "accepted"
    if source.options.on_drift == "pause" or any(change.loses_key for change in changes):
        return "paused"
    is_additive = not any(change.breaking for change in changes)
    return "sync" if source.options.on_drift == "sync" and is_additive else "reported"
