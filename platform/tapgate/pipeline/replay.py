"""Sending kept bad records through today's contract."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow as pa

from tapgate.contracts.context import StreamPlan
from tapgate.core.bad_records import BAD_RECORDS_SCHEMA, BadRecordFilter, Violation
from tapgate.core.events import StreamSchema
from tapgate.core.load import EXTRACTED_AT, Load
from tapgate.core.report import ReplayReport, StreamReplay, StreamReport
from tapgate.pipeline import reports
from tapgate.pipeline.bad_records import Kept, read_again, transformed
from tapgate.pipeline.mask_history import MaskHistory
from tapgate.pipeline.parts import note_commit, parts_of, table_loads
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.staging import StagedBatch, Staging
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry
from tapgate.pipeline.stream_replay import StreamReplayer
from tapgate.pipeline.table import TableLoader
from tapgate.schema.values import parse_json
from tapgate.sources.base import Decoder

# Times as microseconds, as staged rows have them.
_AS_READ = BAD_RECORDS_SCHEMA.set(BAD_RECORDS_SCHEMA.names.index(EXTRACTED_AT), pa.field(EXTRACTED_AT, pa.int64()))


def replay(
    plan: RunPlan,
    which: BadRecordFilter,
    dry_run: bool = False,
    schemas: Mapping[str, dict[str, Any]] | None = None,
    decoder: Decoder | None = None,
) -> ReplayReport:
    """Rows and statuses are one commit. `schemas` are those of today's catalog, by stream."""
    with closing(Staging()) as staging:
        return _Replay(_without_swaps(replace(plan, dry_run=dry_run)), staging, schemas or {}, decoder).execute(which)


def _without_swaps(plan: RunPlan) -> RunPlan:
    streams = {stream: own.adding() for stream, own in plan.settings.streams.items()}
    settings = replace(plan.settings, defaults=plan.settings.defaults.adding(), streams=streams)
    plans: dict[str, StreamPlan] = {
        id: replace(old, settings=settings.of(id)) for id, old in plan.selected_streams.plans.items()
    }
    return replace(plan, settings=settings, selected_streams=replace(plan.selected_streams, plans=plans))


class _Replay:
    def __init__(
        self, plan: RunPlan, staging: Staging, schemas: Mapping[str, dict[str, Any]], decoder: Decoder | None
    ) -> None:
        self._decoder = decoder
        self._plan = plan
        self._staging = staging
        self._schemas = schemas
        history = MaskHistory(plan, plan.destination.read_source(plan.source))
        history.catch_up(staging)
        self._stored = history.stored
        self._registry = StreamRegistry(plan, self._stored, staging)
        self._report = ReplayReport(plan.source)
        self._replayers: dict[TableLoader, StreamReplayer] = {}

    def execute(self, which: BadRecordFilter) -> ReplayReport:
        if which.statuses and "kept" not in which.statuses:
            return self._report
        revised: list[StagedBatch] = []
        for batch in self._plan.destination.bad_records(self._plan.source, replace(which, statuses=["kept"])):
            if rows := list(self._revise(batch.cast(_AS_READ).to_pylist())):
                revised.append(self._staging.keep(pa.RecordBatch.from_pylist(rows, BAD_RECORDS_SCHEMA)))
        self._commit(revised)
        return self._report

    def _revise(self, records: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        by_table: dict[StreamReplayer, list[Kept]] = defaultdict(list)
        for stored in records:
            kept = read_again(stored, self._decoder)
            if kept.stream is None:
                self._report.unreadable_lines += 1
            elif not (stream := self._registry.stream_named(kept.stream)):
                self._leave(self._counts(kept.stream, StreamReport(kept.stream)), "its stream is not selected")
            elif isinstance(found := self._loader_of(stream, kept := transformed(kept, stream.transformer)), Violation):
                self._leave(self._counts(stream.id, stream.report), found.message)
            else:
                by_table[self._replayer(found)].append(kept)
        for replayer, its_records in by_table.items():
            yield from replayer.take(its_records)

    def _counts(self, stream: str, report: StreamReport) -> StreamReplay:
        return self._report.streams.setdefault(stream, StreamReplay(report))

    def _leave(self, counts: StreamReplay, cause: str) -> None:
        counts.tried += 1
        counts.left[cause] += 1

    def _loader_of(self, stream: StreamLoader, kept: Kept) -> TableLoader | Violation:
        if kept.record is None or not stream.route.is_by_record:
            return stream.main
        route, meant_for = stream.route, kept.stored["table_name"]
        if meant_for and (route.calls_python or kept.stored["action"] == "trimmed"):
            found = self._registry.branch(stream, meant_for)
        elif route.calls_python and not kept.is_routable:
            return Violation("tables", (), "its router may need its key and headers, which are not kept under masks")
        else:
            found = self._registry.table_for(stream, kept.as_record(), kept.schema or self._schema_of(stream))
        return found._replace(message="its route still gives it no table") if isinstance(found, Violation) else found

    def _schema_of(self, stream: StreamLoader) -> StreamSchema:
        """Give a router something in place of the schema that the record came under."""
        plan, tables = stream.plan, [branch.stored for branch in stream.branches.values() if branch.stored]
        keys = plan.settings.keys or plan.catalog_keys or next((table.keys for table in tables if table.keys), ())
        stored = (parse_json(table.rules[-1]) for table in tables if table.rules)
        return StreamSchema(plan.id, self._schemas.get(plan.id) or next(stored, {}), tuple(keys))

    def _replayer(self, loader: TableLoader) -> StreamReplayer:
        if loader not in self._replayers:
            stream = loader.stream
            counts, offered = self._counts(stream.id, stream.report), self._schemas.get(stream.id)
            self._replayers[loader] = StreamReplayer(loader, counts, self._plan.destination, offered)
        return self._replayers[loader]

    def _commit(self, revised: list[StagedBatch]) -> None:
        stored, redact, loaders = self._stored, self._plan.redact, list(self._replayers)
        for replayer in self._replayers.values():
            replayer.finish()
        sequences = range(stored.next_sequence, stored.next_sequence)
        parts = parts_of((loader for loader in loaders if loader.sealed.rows), sequences)
        homes = {loader.plan.id: loader.stream.home for loader in parts if loader.stream.home is not None}
        load = Load(
            self._plan.source,
            stored.revision,
            stored.state,
            msgspec.structs.replace(stored.facts, routed_to=stored.facts.routed_to | homes),
            stored.next_sequence,
            run_sequence=stored.next_sequence,
            tables=table_loads(parts.values(), self._staging),
            revised=self._staging.rows(revised, BAD_RECORDS_SCHEMA),
        )
        commits = bool(revised) and not self._plan.dry_run
        written = self._plan.destination.commit(load) if commits else reports.rehearsed(load)
        self._report.load_id = load.id if commits else None
        note_commit(parts.values(), load.tables)
        for loader in loaders:
            reports.record_commit(loader, parts.get(loader), written.get(loader.id), redact)
        for stream in {loader.stream for loader in loaders}:
            reports.finish_report(stream, stored, redact)
