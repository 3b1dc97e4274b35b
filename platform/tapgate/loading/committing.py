"""Turning what the streams have sealed into a load, and the commit's counts into their reports."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Literal

from msgspec.structs import replace

from tapgate.loading.pending import Pending
from tapgate.loading.staging import Staging
from tapgate.loading.stream import StreamLoader
from tapgate.model.load import OUR_COLUMNS, TableLoad, Tally, Written, staged_schema
from tapgate.model.report import Breach, Column, StreamReport
from tapgate.model.stored import Table
from tapgate.schema.types import Struct, describe
from tapgate.schema.union import changes


class Moment(Enum):
    CHECKPOINT = auto()  # also the last commit of a run whose source failed
    TOO_MANY_BAD = auto()  # the end of a run that `max_bad` fails
    SUCCESS = auto()


def table_load(loader: StreamLoader, moment: Moment, staging: Staging) -> TableLoad | None:
    """None where there is no table to touch."""
    sealed, stored = loader.sealed, loader.stored
    table = sealed.table
    if loader.held and (moment is not Moment.SUCCESS or not loader.spoke):
        table, sealed = stored, Pending()
    elif table is None or not (table.row.fields or table.loaded):
        table = stored  # nothing has given it a shape; a swap still empties the stored one
    if table is None or not loader.gate.table_allowed:
        return None

    swap: Literal["rows", "table"] | None = None
    if loader.held and moment is Moment.SUCCESS and loader.spoke:
        swap = "table" if loader.rebuild else "rows"
    activation = table.pending if moment is Moment.SUCCESS and loader.activates else None
    if moment is Moment.SUCCESS:
        table = replace(table, settled=True)
    if activation:
        table = replace(table, active_version=activation.version, pending=None)
    return TableLoad(
        table,
        stored,
        staging.rows(sealed.rows, staged_schema(table.row)),
        merge=bool(table.key_columns) and loader.plan.settings.write != "append",
        hard_deletes=loader.plan.settings.deletes == "hard",
        keeps_missing=loader.plan.keeps_missing,
        has_deletes=sealed.has_deletes,
        has_partial_rows=sealed.has_partial_rows,
        swap=swap,
        keyed_from=sealed.keyed_from,
        activation=activation,
    )


def tally(loader: StreamLoader, moment: Moment, redact: Callable[[str], str]) -> Tally:
    sealed = loader.sealed
    is_cancelled = loader.held and moment is not Moment.SUCCESS
    return Tally(
        read=sealed.read,
        kept_aside=sealed.kept_aside,
        trimmed=sealed.trimmed,
        cancelled=sum(parcel.num_rows for parcel in sealed.rows) if is_cancelled else 0,
        breaches=[(redact(field), reason, keyword, n) for (field, reason, keyword), n in sealed.breaches.items()],
        failure=loader.report.failure,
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


def settle(loader: StreamLoader, counted: Tally, part: TableLoad | None, written: Written | None) -> None:
    """After the commit."""
    if part and written:
        counted = replace(counted, written=written.written, superseded=written.superseded)
        loader.report.table_rows = written.table_rows
        loader.report.seconds = written.seconds  # earlier commits fall within its reading time
        loader.stored = part.table
        loader.shape.provisional = frozenset()
    add_to_report(loader.report, counted)
    loader.sealed = Pending()


def describe_table(report: StreamReport, table: Table) -> None:
    not_null = table.key_columns if table.keys_required else []
    report.table = table.name
    report.columns = [
        Column(field.name, describe(field.type), field.name not in not_null, field.description)
        for field in (*table.row.fields, *OUR_COLUMNS)
    ]


def schema_changes(before: Table | None, after: Table) -> list[str]:
    if before is None:
        count = len(after.row.fields)
        return [f"created with {count} column{'s' * (count != 1)}", *_variants(after.row)]
    return [str(change) for change in changes(before.row, after.row)]


def _variants(row: Struct) -> list[str]:
    return [f"added {field.name} {describe(field.type)}" for field in row.fields if field.variant]
