"""One stream during a run: its messages go through the gate and are staged."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tapgate.contracts.gate import Gate, Verdict
from tapgate.contracts.paths import without
from tapgate.contracts.ranges import stored_range
from tapgate.contracts.shape import Ground, Shape, StreamPlan
from tapgate.contracts.validators import Validator
from tapgate.core.bad_records import BadRecord, Violation, bad_record_batch
from tapgate.core.load import DELETED_AT, EXTRACTED_AT, PRESENT, SEQUENCE, VERSION, staged_schema
from tapgate.core.report import Breach, Sample, StreamReport
from tapgate.core.routed import share_id
from tapgate.core.settings import Mode
from tapgate.core.stored import Activation, SyncedRange, Table
from tapgate.pipeline.pending import SAMPLES, Pending
from tapgate.pipeline.routed_table import RoutedTable
from tapgate.pipeline.staging import Staging
from tapgate.schema.arrow import conform
from tapgate.schema.scalars import MISFIT, read_timestamp
from tapgate.schema.values import dump_json, excerpt
from tapgate.singer.messages import ROUTING, Record, Schema, read_version
from tapgate.transforms.masks import fingerprint
from tapgate.transforms.records import Transformer
from tapgate.transforms.routes import Route
from tapgate.transforms.schemas import hashes_of_keys, transformed_keys, transformed_schema

_MOST_BREACHES = 1000  # kinds counted apart in one load; fields named by data would have no end
_UNREAD = (
    "a message past `limits` could not be read and its row would be deleted with the old ones. Raise the limit, or "
    "mend that record at the source"
)
_UNROUTED = (
    "a record got no table and its row would be deleted with the old ones. Mend the route or that record, or end "
    "`route` with a rule that takes the rest"
)


class ContractStop(Exception):
    def __init__(self, record: BadRecord) -> None:
        self.record = record


class StreamLoader:
    """Work gathers in `open`. A STATE moves it to `sealed`, and only that is ever committed.

    A stream that is routed by record has a branch for each of its tables, and keeps only what gets no table.
    """

    def __init__(
        self,
        plan: StreamPlan,
        table: Table,
        stored: Table | None,
        *,
        ground: Ground,
        validators: Sequence[Validator],
        first_sequence: int,
        staging: Staging,
        warn: Callable[[str], None],
        transformer: Transformer | None,
        routed: RoutedTable | None = None,
        head: "StreamLoader | None" = None,
    ) -> None:
        self.transformer = transformer
        self.id = share_id(table.name, plan.id) if routed else plan.id
        self.routed = routed
        self.home: str | None = None  # as in `SourceFacts.routed_to`
        self.route = Route(plan.id, () if head else plan.settings.route)
        self.head = head or self
        self.branches: dict[str, StreamLoader] = {}  # by table
        self.schemas: dict[int | None, Schema] = {}  # by number; None for the last plain one
        self.is_sorted = self.route.is_by_record  # its records differ in table or schema
        self.has_committed = False
        self.given_plan = plan
        self.plan = plan = _with_transformed_keys(plan)
        self.stored = stored
        self.rebuild = ground.rebuild
        self.report = StreamReport(plan.id, contract=plan.settings.contract)
        self.report.warnings = self.head.report.warnings
        self.open = Pending()
        self.sealed = Pending()
        self.seen = 0  # records, committed or not
        self.spoke = False  # the tap sent a SCHEMA or a record, so an empty table is its answer
        self._first_sequence = first_sequence
        self._sent_pending_version = False
        self._activations: list[int] = []
        self._lost_a_key: str | None = None  # why a row may be current though nothing will tell so
        self._staging = staging
        self._warn = warn
        self._started: float | None = None
        self.reading_seconds = 0.0
        self.shape = Shape(plan, table, ground, self.warn)
        self.gate = Gate(self.shape, validators, self.warn)
        self._note_new_keys(table, first_sequence)
        self.range: SyncedRange | None = None
        self._schema: Schema | None = None
        self._declared: dict[int, Schema] = {}
        self._rows: list[dict[str, Any]] = []
        self._bad: list[BadRecord] = []

    @property
    def family(self) -> list["StreamLoader"]:
        return [self, *self.branches.values()]

    def add_branch(self, branch: "StreamLoader") -> None:
        self.branches[branch.shape.table.name] = branch
        for version in self._activations:
            branch.activate(version)

    @property
    def held(self) -> bool:
        """Its rows are swapped in at the end, so nothing of it commits before."""
        return self.restarts or self.plan.range is not None

    @property
    def restarts(self) -> bool:
        return self.shape.ground.restarts or self.plan.settings.replaces

    @property
    def key_hash(self) -> str:
        """A fingerprint of how its keys are hashed; empty where they are not."""
        keys = next((each.shape.keys for each in self.family if each.shape.keys), ())
        hashes = hashes_of_keys(keys, self.plan.settings.transforms)
        return fingerprint(hashes) if hashes else ""

    def warn(self, message: str) -> None:
        if message not in self.report.warnings:
            self.report.warnings.append(message)
            self._warn(f"{self.plan.id}: {message}")

    def touch(self) -> None:
        now = time.monotonic()
        self._started = self._started or now
        self.reading_seconds = now - self._started

    def is_new(self, schema: Schema) -> bool:
        return schema != self.schemas.get(schema.number)

    def take_schema(self, schema: Schema, sequence: int) -> None:
        """Where records differ in table or schema, a table hears of a schema only with its first record."""
        self.schemas[schema.number] = schema
        self.is_sorted |= schema.number is not None
        self.spoke = True
        if not self.is_sorted:
            self.read_under(schema, sequence)

    def read_under(self, schema: Schema, sequence: int) -> None:
        if schema.number is not None and self._declared.get(schema.number) is schema:
            self.shape.read_under(schema.number)
        elif schema is not self._schema:
            self._declare(schema, sequence)
        self._schema = schema

    def _declare(self, schema: Schema, sequence: int) -> None:
        before = self.shape.table
        transforms = self.plan.settings.transforms
        keys = schema.keys if self.plan.settings.keys is None else ()
        declared = transformed_schema(schema.schema, transforms), transformed_keys(keys, transforms, self.plan.id)
        if schema.number is None:
            self.shape.declare(*declared)
        else:
            self.shape.declare_alternative(schema.number, *declared)
            self.shape.read_under(schema.number)
            self._declared[schema.number] = schema
        if self.plan.range:
            self.range = stored_range(self.plan.range, self.shape.table, self._first_sequence)
        self._note_new_keys(before, sequence)
        self._warn_of_repeats()

    def _warn_of_repeats(self) -> None:
        plan, stored = self.plan, self.stored
        if self.shape.keys or plan.settings.write or plan.settings.replaces:
            return
        keeps_old_rows = stored and stored.loaded and stored.active_version is None and not self.rebuild
        if plan.replication == "full_table":
            self.warn(
                "the tap sends all its rows each time and it has no keys, so every run appends them again. "
                "Set `write: replace` to keep one copy"
            )
        elif plan.replication is None and plan.lacks_bookmark and keeps_old_rows:
            self.warn(
                "it has no keys and no bookmark, so rows that are sent again are appended again. "
                "Set `write: replace` to keep one copy, or `write: append` if every row is new"
            )

    def _note_new_keys(self, before: Table, sequence: int) -> None:
        if before.loaded and before.keys is None and self.gate.merges:
            self.open.keyed_from = sequence

    def activate(self, version: int) -> None:
        if self.route.is_by_record:
            self._activations += [version] * (version not in self._activations[-1:])
            for branch in self.branches.values():
                branch.activate(version)
            return
        table = self.shape.table
        if version == table.active_version and self.plan.replication == "log_based":
            return  # a change log repeats it in each run, in case the last one ended before it was applied
        if table.active_version is not None and version < table.active_version:
            self.warn(f"ACTIVATE_VERSION {version} is ignored, as the later version {table.active_version} is active")
        elif not (table.pending and self._sent_pending_version and version < table.pending.version):
            self._sent_pending_version = True
            if not table.pending or table.pending.version != version:
                self.shape.table = replace(table, pending=Activation(version, self._first_sequence))

    @property
    def activates(self) -> bool:
        return self._sent_pending_version and not self.head._lost_a_key

    @property
    def removes_rows(self) -> bool:
        """Whether a good end of the run takes out the stored rows that did not come again."""
        return self.gate.table_allowed and (self.restarts or (self.activates and not self.shape.keys))

    def finish(self) -> None:
        for (field, kind), count in self.transformer.nulled.items() if self.transformer else ():
            self.warn(f"values of {field} that {kind} cannot handle became null: {count:,}")
        if self.held and self.stored and not self.head.spoke:
            self.warn("the tap sent no SCHEMA and no record of it, so its table is left as it was")
        if self._sent_pending_version and self.head._lost_a_key:
            self.warn(f"ACTIVATE_VERSION is not applied, as {self.head._lost_a_key}")

    def add_record(self, message: Record, sequence: int, refusal: Violation | None = None) -> None:
        self.head.spoke = True
        verdict = self._refused(message, refusal) if refusal else self.gate.sort(message.record)
        version, extracted_at = read_version(message.version), self._extracted_at(message.time_extracted)
        if version is None and message.version is not None:
            self.warn("a RECORD's version is no 64-bit integer; such records count as having none")
        if pending := self.shape.table.pending:
            self._sent_pending_version |= version == pending.version
        if verdict.action:
            details = (verdict.text, self.plan.id, self.table_name, verdict.key, version, extracted_at)
            self.add_bad(BadRecord(sequence, verdict.action, verdict.violations, *details))
        else:
            self.count(verdict.violations, verdict.key)
        self.add_row(verdict, sequence, version, extracted_at)

    @property
    def table_name(self) -> str | None:
        return None if self.route.is_by_record else self.shape.table.name

    def _refused(self, message: Record, cause: Violation) -> Verdict:
        stops = cause.reason == "tables" and self.plan.settings.contract.tables is Mode.RAISE
        violation = cause._replace(mode=Mode.RAISE) if stops else cause
        record = without(message.record, self.plan.deselected)
        if not (self._lost_a_key or record.get(DELETED_AT)) and self._may_have_row(record):
            self._lost_a_key = _UNROUTED
        if self.route.calls_python and message.message and ROUTING not in record:
            record = record | {ROUTING: self._seen_by_router(message)}
        return Verdict(None, [violation], "raised" if stops else "discarded", text=dump_json(record))

    def _seen_by_router(self, message: Record) -> dict[str, Any] | None:
        """None under masks and exclusions, which do not reach a message's key and headers."""
        if self.plan.settings.hides_values:
            return None
        schema = None if message.number is None else self.schemas.get(message.number)
        under = schema and {"schema": schema.schema, "keys": list(schema.keys), "origin": schema.origin}
        return {"message": message.message, "under": under}

    def _may_have_row(self, record: dict[str, Any]) -> bool:
        tables = (each.stored for each in self.branches.values())
        return any(table and table.keys and None not in map(record.get, table.keys) for table in tables)

    def add_row(self, verdict: Verdict, sequence: int, version: int | None, extracted_at: int | None) -> None:
        if (row := verdict.row) is not None:
            row[SEQUENCE], row[VERSION], row[EXTRACTED_AT] = sequence, version, extracted_at
            self.open.has_deletes |= DELETED_AT in row
            self.open.has_partial_rows |= PRESENT in row
            self._rows.append(row)

    def add_bad(self, record: BadRecord) -> None:
        if record.action == "raised":
            raise ContractStop(record)
        self.count(record.violations, record.key)
        self._bad.append(record)
        is_unread = record.violations[0].reason == "limit" and record.key is None
        if is_unread and any(each.shape.keys for each in self.family):
            self.head._lost_a_key = _UNREAD
        self.open.trimmed += record.action == "trimmed"
        self.open.kept_aside += record.action == "discarded"

    def count(self, violations: Iterable[Violation], key: str | None) -> None:
        breaches = self.open.breaches
        for breach, violation in {Breach(each.field, each.reason, each.keyword): each for each in violations}.items():
            known = breach in breaches or len(breaches) < _MOST_BREACHES
            counted = breach if known else Breach("(other fields)", breach.reason, breach.keyword)
            breaches[counted] += 1
            if breaches[counted] <= SAMPLES:
                self.open.samples.setdefault(counted, []).append(Sample(key, str(violation)))

    def _extracted_at(self, value: Any) -> int | None:
        micros = None if value in (None, "") else read_timestamp(value)
        if micros is MISFIT and not any(EXTRACTED_AT in warning for warning in self.report.warnings):
            self.warn(f"time_extracted holds {excerpt(value)}, which is no time; such rows get null for {EXTRACTED_AT}")
        return None if micros is MISFIT else micros

    def stage(self, proved: pa.Table | None, read: int) -> None:
        """Stages the fast path's rows with those that the plain path has gathered; `read` is the reader's count."""
        self.open.read += read
        batches = []
        if proved is not None and len(proved):
            self.head.spoke = True
            batches += proved.to_batches()
            table = self.shape.table
            self.shape.table = table if table.loaded else replace(table, loaded=True)
            self.open.has_partial_rows |= PRESENT in proved.schema.names
            if table.pending and not self._sent_pending_version:
                self._sent_pending_version = bool(pc.any(pc.equal(proved[VERSION], table.pending.version)).as_py())
        if self._rows:
            schema = staged_schema(self.shape.table.row)
            batches.append(pa.RecordBatch.from_struct_array(pa.array(self._rows, pa.struct(schema))))
            if len(batches) > 1 and not self.gate.merges:  # appended rows keep their order
                batches = [pa.concat_batches([conform(batch, schema) for batch in batches]).sort_by(SEQUENCE)]
        self.open.rows += map(self._staging.keep, batches)
        if self._bad:
            self.open.bad_records.append(self._staging.keep(bad_record_batch(self._bad)))
        self._rows, self._bad = [], []

    def seal(self) -> None:
        self.open.table = self.shape.table
        if self.routed and self.gate.table_allowed:
            self.routed.sealed = self.shape.table
            self.routed.keyed_from = self.routed.keyed_from or self.open.keyed_from
        self.sealed.absorb(self.open)
        self.open = Pending()


def _with_transformed_keys(plan: StreamPlan) -> StreamPlan:
    settings = plan.settings
    keys = transformed_keys(plan.catalog_keys if settings.keys is None else settings.keys, settings.transforms, plan.id)
    if settings.keys is None:
        return dataclasses.replace(plan, catalog_keys=keys)
    return dataclasses.replace(plan, settings=dataclasses.replace(settings, keys=keys))
