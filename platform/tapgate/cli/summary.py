"""The report that ends a sync or a load."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from tapgate.cli.text import counted, one_line, paragraphs, section, table
from tapgate.core.report import RunReport, StreamReport

_CHANGES_SHOWN = 10
_SAMPLES_SHOWN = 30
_WOULD = {"written": "would load", "trimmed": "would trim", "kept aside": "would keep aside"}

# Heading, count, and whether the column is shown when all its counts are zero.
_COUNTS: list[tuple[str, Callable[[StreamReport], int], bool]] = [
    ("read", lambda stream: stream.read, True),
    ("written", lambda stream: stream.written, True),
    ("superseded", lambda stream: stream.superseded, False),
    ("trimmed", lambda stream: stream.trimmed, False),
    ("cancelled", lambda stream: stream.cancelled, False),
    ("kept aside", lambda stream: stream.kept_aside, True),
    ("schema changes", lambda stream: len(stream.changes), True),
]


def summary(report: RunReport, label: str, dataset: str, in_project: bool = True) -> str:
    streams = list(report.streams.values())
    sections = [
        [one_line(f"{report.source} -> {label}, dataset {dataset} ({report.seconds:.1f} s)")],
        _counts(streams, {}) if streams else ["No streams were loaded."],
        _changes(streams, _CHANGES_SHOWN),
        violations(streams),
        list(_bad_records(report, dataset, in_project)),
    ]
    return paragraphs(sections)


def dry_run_summary(report: RunReport, label: str, dataset: str) -> str:
    streams = list(report.streams.values())
    samples = (
        one_line(f"  {stream.stream}{f' {sample.key}' if sample.key else ''}: {sample.message}")
        for stream in streams
        for found in stream.samples.values()
        for sample in found
    )
    sections = [
        [one_line(f"Dry run of {report.source} -> {label}, dataset {dataset} ({report.seconds:.1f} s)")],
        _counts(streams, _WOULD) if streams else ["No streams were read."],
        _changes(streams, most=None),
        violations(streams),
        ["For example", *islice(samples, _SAMPLES_SHOWN)] if any(stream.samples for stream in streams) else [],
        [f"{counted(report.unreadable_lines, 'line')} of no stream would be kept aside."]
        * bool(report.unreadable_lines),
        ["Nothing was committed."],
    ]
    return paragraphs(sections)


def _counts(streams: Sequence[StreamReport], headings: Mapping[str, str]) -> list[str]:
    shown = [(headings.get(name, name), count) for name, count, always in _COUNTS if always or any(map(count, streams))]
    named = [
        (name, part)
        for stream in streams
        for name, part in [(stream.stream, stream), *((f"  -> {routed.table}", routed) for routed in stream.routed)]
    ]
    rows = [[name, *(f"{count(part):,}" for _, count in shown), f"{part.seconds:.1f} s"] for name, part in named]
    return table([["stream", *(heading for heading, _ in shown), "time"], *rows])


def _changes(streams: Sequence[StreamReport], most: int | None) -> list[str]:
    changes = [f"{stream.stream}: {change}" for stream in streams for change in stream.changes]
    rest = [f"and {len(changes) - most:,} more"] if most and len(changes) > most else []
    return section("Schema changes", [*changes[:most], *rest])


def violations(streams: Sequence[StreamReport]) -> list[str]:
    rows = [
        [stream.stream, breach.field or "(record)", ": ".join(filter(None, breach[1:])), f"{count:,}"]
        for stream in streams
        for breach, count in stream.breaches.most_common()
    ]
    lines = table([["stream", "field", "broke", "times"], *rows], left=(0, 1, 2)) if rows else []
    return section("Contract violations", lines)


def _bad_records(report: RunReport, dataset: str, in_project: bool) -> Iterator[str]:
    if report.unreadable_lines:
        yield f"{counted(report.unreadable_lines, 'line')} of no stream (malformed or past a limit) kept aside."
    if report.stopped:
        yield "The contract stopped the run: tables and state are as they were before it."
    if bad := report.unreadable_lines + sum(stream.bad for stream in report.streams.values()) or int(report.stopped):
        place = [] if in_project else ["--to", "URL", "--dataset", dataset]
        yield f"{counted(bad, 'bad record')} stored. To see {'it' if bad == 1 else 'them'}, and why:"
        yield "  " + one_line(shlex.join(["tapgate", "bad-records", "list", report.source, *place]))
