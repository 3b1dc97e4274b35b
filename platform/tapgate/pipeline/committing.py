"""A load's bad records and tallies, and the commit's counts in the streams' reports."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy

import pyarrow as pa
from msgspec.structs import replace

from tapgate.core.bad_records import STAGED_BAD_RECORDS, UNDONE
from tapgate.core.layout import layout_of
from tapgate.core.load import OUR_COLUMNS, Load, Tally, Written
from tapgate.core.report import Breach, Column, Sample, StreamReport
from tapgate.core.stored import StoredSource, Table
from tapgate.pipeline.parts import Moment, Part
from tapgate.pipeline.pending import Pending, add_samples
from tapgate.pipeline.staging import StagedBatch, Staging
from tapgate.pipeline.stream import StreamLoader
from tapgate.schema.evolve import changes
from tapgate.schema.types import Struct, describe


def bad_records(loader: StreamLoader, moment: Moment, staging: Staging) -> Iterator[StagedBatch]:
    # A snapshot that may have no table is not swapped in either, and the next run brings another.
    is_refused = loader.plan.settings.replaces and not loader.gate.table_allowed
    if not loader.held or (moment is Moment.SUCCESS and not is_refused):
        yield from loader.sealed.bad_records
        return
    for batch in staging.rows(loader.sealed.bad_records, STAGED_BAD_RECORDS).batches():
        yield staging.keep(batch.set_column(batch.schema.names.index(UNDONE), UNDONE, pa.repeat(True, len(batch))))


def rehearsed(load: Load) -> dict[str, Written]:
    """In place of a commit's counts. Only the destination can tell which records a later one would replace."""
    return {rows.id: Written(rows.count) for rows in load.streams}


def tallies(loaders: Iterable[StreamLoader], moment: Moment, redact: Callable[[str], str]) -> dict[str, Tally]:
    """By stream."""
    by_stream = defaultdict(list)
    for loader in loaders:
        by_stream[loader.plan.id].append(loader)
    return {stream: tally(family, moment, redact) for stream, family in by_stream.items()}


def tally(loaders: Sequence[StreamLoader], moment: Moment, redact: Callable[[str], str]) -> Tally:
    """Of one stream."""
    sealed, head = Pending(), loaders[0].head
    for loader in loaders:
        sealed.absorb(loader.sealed)
    is_cancelled = head.held and moment is not Moment.SUCCESS
    return Tally(
        read=sealed.read,
        kept_aside=sealed.kept_aside,
        trimmed=sealed.trimmed,
        cancelled=sum(staged.num_rows for staged in sealed.rows) if is_cancelled else 0,
        breaches=[(redact(field), reason, keyword, n) for (field, reason, keyword), n in sealed.breaches.items()],
        failure=head.report.failure,
    )


def add_to_report(report: StreamReport, counted: Tally) -> None:
    report.read += counted.read
    report.written += counted.written
    report.superseded += counted.superseded
    report.kept_aside += counted.kept_aside
    report.trimmed += counted.trimmed
    report.cancelled += counted.cancelled
    report.failure = counted.failure
    for field, reason, keyword, count in counted.breaches:
        report.breaches[Breach(field, reason, keyword)] += count


def settle(loader: StreamLoader, counted: Tally, part: Part | None, written: Written | None) -> None:
    """After the commit."""
    if part and written:
        counted = replace(counted, written=written.written, superseded=written.superseded)
        loader.report.table_rows = written.table_rows
        loader.report.seconds = written.seconds  # earlier commits fall within its reading time
        loader.stored, loader.has_committed = part.table, True
        loader.shape.provisional = frozenset()
    add_to_report(loader.report, counted)
    add_samples(loader.report.samples, loader.sealed.samples)
    loader.sealed = Pending()


def finish_report(loader: StreamLoader, stored: StoredSource, redact: Callable[[str], str]) -> StreamReport:
    """Of a stream, with all its tables. `stored` is as the run found it."""
    for each in loader.family:
        table = each.routed.stored if each.routed else each.stored
        if table and (each.stored or each.has_committed):
            before = stored.tables.get(table.stream)
            describe_table(each.report, table)
            each.report.changes = _schema_changes(before if before and before.name == table.name else None, table)
    report = loader.report
    if loader.routed and report.table:
        report.routed = [copy(report)]
    for branch in (each.report for each in loader.branches.values()):
        _add_branch(report, branch)
    report.seconds += loader.reading_seconds
    report.warnings = [redact(warning) for warning in report.warnings]
    report.samples = {
        breach._replace(field=redact(breach.field)): [Sample(key and redact(key), redact(text)) for key, text in found]
        for breach, found in report.samples.items()
    }
    return report


def _add_branch(report: StreamReport, branch: StreamReport) -> None:
    for name in ("read", "written", "superseded", "kept_aside", "trimmed", "cancelled", "seconds"):
        setattr(report, name, getattr(report, name) + getattr(branch, name))
    report.breaches.update(branch.breaches)
    add_samples(report.samples, branch.samples)
    report.changes += [f"{branch.table}: {change}" for change in branch.changes]
    report.routed += [branch] if branch.table and (branch.read or branch.table_rows is not None) else []


def describe_table(report: StreamReport, table: Table) -> None:
    not_null = table.key_columns if table.keys_required else []
    report.table = table.name
    report.columns = [
        Column(field.name, describe(field.type), field.name not in not_null, field.description)
        for field in (*layout_of(table).columns, *OUR_COLUMNS)
    ]


def _schema_changes(before: Table | None, after: Table) -> list[str]:
    old, found = _stored_columns(before) if before else {}, []
    for name, row in _stored_columns(after).items():
        place = "" if name == after.name else f"{name}: "
        if name in old:
            found += [f"{place}{change}" for change in changes(old[name], row)]
            continue
        found.append(f"{place}created with {len(row.fields)} column{'s' * (len(row.fields) != 1)}")
        found += [f"{place}added {field.name} {describe(field.type)}" for field in row.fields if field.variant]
    return found


def _stored_columns(table: Table) -> dict[str, Struct]:
    layout = layout_of(table)
    places = {table.name: layout.places} | {child.name: child.places for child in layout.children}
    return {name: Struct(tuple(place.column for place in each)) for name, each in places.items()}
