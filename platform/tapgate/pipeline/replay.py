"""Sending kept bad records through today's contract."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow as pa

from tapgate.contracts.shape import StreamPlan
from tapgate.core.bad_records import BAD_RECORDS_SCHEMA, BadRecordFilter, Violation
from tapgate.core.load import EXTRACTED_AT, Load
from tapgate.core.report import ReplayReport, StreamReplay, StreamReport
from tapgate.pipeline import committing
from tapgate.pipeline.bad_records import Kept, read_again, transformed
from tapgate.pipeline.mask_history import MaskHistory
from tapgate.pipeline.parts import Moment, note_commit, parts_of, table_loads
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.staging import StagedBatch, Staging
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry
from tapgate.pipeline.stream_replay import StreamReplayer
from tapgate.schema.values import parse_json
from tapgate.singer.messages import Schema
from tapgate.sources.base import Decoder

# Times as microseconds, as the gate's rows have them.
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
    streams = {stream: each.adding() for stream, each in plan.settings.streams.items()}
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
        self._replayers: dict[StreamLoader, StreamReplayer] = {}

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
            elif not (loader := self._registry.loader(kept.stream)):
                self._leave(self._counts(kept.stream, StreamReport(kept.stream)), "its stream is not selected")
            elif isinstance(found := self._loader_of(loader, kept := transformed(kept, loader)), Violation):
                self._leave(self._counts(loader.plan.id, loader.report), found.message)
            else:
                by_table[self._replayer(found)].append(kept)
        for replayer, its_records in by_table.items():
            yield from replayer.take(its_records)

    def _counts(self, stream: str, report: StreamReport) -> StreamReplay:
        return self._report.streams.setdefault(stream, StreamReplay(report))

    def _leave(self, counts: StreamReplay, cause: str) -> None:
        counts.tried += 1
        counts.left[cause] += 1

    def _loader_of(self, loader: StreamLoader, kept: Kept) -> StreamLoader | Violation:
        if kept.record is None or not loader.route.is_by_record:
            return loader
        route, meant_for = loader.route, kept.stored["table_name"]
        if meant_for and (route.calls_python or kept.stored["action"] == "trimmed"):
            found = self._registry.branch(loader, meant_for)
        elif route.calls_python and not kept.is_routable:
            return Violation("tables", (), "its router may need its key and headers, which are not kept under masks")
        else:
            found = self._registry.destination_of(loader, kept.as_message(), kept.schema or self._schema_of(loader))
        return found._replace(message="its route still gives it no table") if isinstance(found, Violation) else found

    def _schema_of(self, loader: StreamLoader) -> Schema:
        """For a router, in place of the SCHEMA that the record came under."""
        plan, tables = loader.plan, [each.stored for each in loader.branches.values() if each.stored]
        keys = plan.settings.keys or plan.catalog_keys or next((each.keys for each in tables if each.keys), ())
        stored = (parse_json(each.rules[-1]) for each in tables if each.rules)
        return Schema(plan.id, self._schemas.get(plan.id) or next(stored, {}), tuple(keys))

    def _replayer(self, loader: StreamLoader) -> StreamReplayer:
        if loader not in self._replayers:
            stream = loader.plan.id
            counts, offered = self._counts(stream, loader.head.report), self._schemas.get(stream)
            self._replayers[loader] = StreamReplayer(loader, counts, self._plan.destination, offered)
        return self._replayers[loader]

    def _commit(self, revised: list[StagedBatch]) -> None:
        stored, redact, loaders = self._stored, self._plan.redact, list(self._replayers)
        for replayer in self._replayers.values():
            replayer.finish()
        sequences = range(stored.next_sequence, stored.next_sequence)
        parts = parts_of((loader for loader in loaders if loader.sealed.rows), Moment.CHECKPOINT, sequences)
        homes = {loader.plan.id: loader.head.home for loader in parts if loader.head.home is not None}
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
        written = self._plan.destination.commit(load) if commits else committing.rehearsed(load)
        self._report.load_id = load.id if commits else None
        note_commit(parts.values(), load.tables)
        for loader in loaders:
            tally = committing.tally([loader], Moment.CHECKPOINT, redact)
            committing.settle(loader, tally, parts.get(loader), written.get(loader.id))
        for head in {loader.head for loader in loaders}:
            committing.finish_report(head, stored, redact)
