"""What becomes of each kept record of one stream in a replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.contracts.records import Verdict
from tapgate.core.bad_records import UNDONE, violation_columns
from tapgate.core.events import StreamSchema
from tapgate.core.load import EXTRACTED_AT, SEQUENCE, VERSION
from tapgate.core.report import StreamReplay
from tapgate.destinations.base import Destination
from tapgate.pipeline.bad_records import Kept
from tapgate.pipeline.stored import read_rows_of
from tapgate.pipeline.table import Stamp, TableLoader
from tapgate.schema.arrow import TIMESTAMP, arrow_type
from tapgate.schema.values import parse_json
from tapgate.transforms.schemas import transformed_schema


class StreamReplayer:
    def __init__(
        self,
        loader: TableLoader,
        counts: StreamReplay,
        destination: Destination,
        offered: dict[str, Any] | None,
    ) -> None:
        self.loader = loader
        self.counts = counts
        self._destination = destination
        self._still_kept: dict[str, list[str]] = {}  # by key, the counts that hold its earlier records
        self._written_since: pa.Table | None = None
        shape, stored = loader.shape, loader.stored
        if stored and stored.rules and not shape.context.agreed:
            shape.declare(parse_json(stored.rules[-1]), stored.keys or ())
        self._offered = None if offered is None else transformed_schema(offered, loader.plan.settings.transforms)
        self._alternatives = len(stored.alternatives) if stored else 0
        if self._offered is not None and not loader.stream.route.is_by_record:
            shape.declare(self._offered, shape.keys, with_rules=not (shape.rules or self._alternatives))
        for number, text in enumerate(stored.alternatives if stored else ()):
            shape.declare_alternative(number, parse_json(text), shape.keys)
        self._decoded: dict[str, StreamSchema] = {}
        self._awaits_keys = bool(stored and stored.loaded and stored.keys is None and loader.records.merges)

    def take(self, records: Sequence[Kept]) -> Iterator[dict[str, Any]]:
        """Stages the rows, and gives the bad records that change."""
        if self.loader.is_branch:
            self._offer_fields_of([kept.record or {} for kept in records if not kept.schema])
        tried = []
        for kept in records:
            self.counts.tried += 1
            if cause := self._cannot_replay(kept):
                self.counts.left[cause] += 1
            else:
                tried.append((kept, self._judge(kept)))
        later = self._later_writes([verdict for _, verdict in tried], tried[0][0].stored[SEQUENCE]) if tried else {}
        for kept, verdict in tried:
            is_rewritten = later.get(self._key_of(verdict), 0) > kept.stored[SEQUENCE]
            if is_rewritten or self._was_in_a_later_range(kept, verdict) or self._was_truncated(kept):
                self.counts.superseded += 1
                yield kept.stored | {"status": "superseded"}
            elif (revised := kept.stored | self._apply(kept, verdict)) != kept.stored:
                yield revised
        self.loader.stage()

    def _offer_fields_of(self, records: Sequence[dict[str, Any]]) -> None:
        """The catalog describes all of a stream's tables at once, so each takes only the fields that it needs."""
        shape, names = self.loader.shape, {name for record in records for name in record}
        if self._offered is None or not names:
            return
        offered = dict(self._offered)
        if isinstance(properties := offered.get("properties"), dict) and not offered.get("required"):
            offered["properties"] = {name: own for name, own in properties.items() if name in names}
        shape.declare(offered, shape.keys, with_rules=not (shape.rules or self._alternatives))

    def _judge(self, kept: Kept) -> Verdict:
        if kept.schema and kept.schema.id is not None:
            numbered = replace(kept.schema, id=self._alternatives + len(self._decoded))
            self.loader.read_under(self._decoded.setdefault(kept.schema.text, numbered), kept.stored[SEQUENCE])
        else:
            self.loader.shape.read_under_best(kept.record or {})
        return self.loader.records.judge(kept.record or {}, with_key=True)

    def _was_in_a_later_range(self, kept: Kept, verdict: Verdict) -> bool:
        table, row = self.loader.shape.table, verdict.row or {}
        for within in table.ranges:
            column, low, high = within.ends(table.row)
            value = row.get(column.name) if within.since > kept.stored[SEQUENCE] else None
            if value is not None and (low is None or low <= value) and (high is None or value <= high):
                return True
        return False

    def _was_truncated(self, kept: Kept) -> bool:
        """An activation leaves the bad records of its own run, but in a log those of an earlier version are gone."""
        active = self.loader.shape.table.active_version
        if self.loader.plan.replication != "log_based" or active is None or kept.version is None:
            return False
        return kept.version < active

    def finish(self) -> None:
        self.loader.seal()
        self.loader.sealed.read = sum(staged.num_rows for staged in self.loader.sealed.rows)

    def _cannot_replay(self, kept: Kept) -> str | None:
        stored, table, merges = kept.stored, self.loader.stored, self.loader.records.merges
        if kept.record is None:
            return "its text was not kept whole" if stored["truncated"] else "it is still not a record"
        if self.loader.shape.context.starts_anew:
            # Were a replay to make the table, the next sync would keep its bookmark and never fill it.
            return "its table was dropped or renamed, and the next sync makes the new one"
        if self._awaits_keys:
            return "its table takes its keys at the next sync"
        if stored[UNDONE] and not merges:
            return "its run stored nothing, so the next sync sends it again"
        if stored["action"] == "trimmed" and not merges:
            return "its trimmed row is loaded, and no key tells which to replace"
        is_untracked = stored["stream"] is None or (merges and stored["key"] is None)
        if self.loader.is_branch and not (table and table.name == stored["table_name"]):
            # No load has looked after it, as it had no table or another.
            tables = filter(None, (loader.stored for loader in self.loader.stream.loaders))
            if stored[SEQUENCE] < max((other.removed_until for other in tables), default=0):
                return "it had no table when rows were removed, and may be one of them"
        if is_untracked and table and stored[SEQUENCE] < table.removed_until:
            return "it had no key when rows were removed, and may be one of them"
        if is_untracked and merges and table and table.loaded and not self._destination.capabilities.holds_rows:
            return "it had no key, and a Singer target cannot be asked whether a later record has that key"
        return None

    def _apply(self, kept: Kept, verdict: Verdict) -> dict[str, Any]:
        """The changes to its bad record."""
        loader, stored = self.loader, kept.stored
        changes: dict[str, Any] = {"stream": loader.plan.id, "table_name": loader.shape.table.name}
        changes["key"] = verdict.key or stored["key"]
        loader.count(verdict.violations, verdict.key)
        if verdict.action:
            changes |= violation_columns(verdict.violations)
            changes |= {"record": verdict.text, VERSION: kept.version, EXTRACTED_AT: kept.extracted_at}
        is_as_before = stored["action"] == "trimmed" and stored | changes == stored
        if verdict.row is not None and not (verdict.action and is_as_before):
            loader.add_row(verdict, Stamp(stored[SEQUENCE], kept.version, kept.extracted_at))
            self._supersede_earlier(verdict.key)
        if not verdict.action:
            self.counts.replayed += 1
            return changes | {"status": "replayed"}
        outcome = "trimmed" if verdict.action == "trimmed" else "refused"
        self._add(outcome, 1)
        if verdict.key and loader.records.merges:
            self._still_kept.setdefault(verdict.key, []).append(outcome)
        return changes | {"action": "trimmed"} if outcome == "trimmed" else changes

    def _supersede_earlier(self, key: str | None) -> None:
        """Only in the counts; the commit changes their status."""
        for outcome in self._still_kept.pop(key or "", ()):
            self._add(outcome, -1)
            self.counts.superseded += 1

    def _add(self, outcome: str, count: int) -> None:
        setattr(self.counts, outcome, getattr(self.counts, outcome) + count)

    def _later_writes(self, verdicts: Sequence[Verdict], after: int) -> dict[tuple[Any, ...], int]:
        """The sequence number of the stored row of each key. A write that knew a record's key has superseded it
        already, so this finds those whose key could not be read, or whose table did not merge then."""
        table = self.loader.stored
        keyed = [verdict.key_values for verdict in verdicts if verdict.key_values]
        if not (keyed and table and table.key_columns and self.loader.records.merges):
            return {}
        if not self._destination.capabilities.holds_rows:
            return {}
        names = table.key_columns
        types = {field.name: arrow_type(field.type) for field in table.row.fields}
        if self._written_since is None:
            is_routed = self.loader.routed is not None
            self._written_since = read_rows_of(self._destination, table, is_routed, [*names, SEQUENCE], after)
        rows = self._written_since
        for name in names:
            wanted = pa.array([values[name] for values in keyed], types[name])
            rows = rows.filter(pc.is_in(rows[name].cast(types[name]), wanted))
        rows = rows.sort_by(SEQUENCE)
        columns = (rows[name].cast(pa.int64() if types[name] == TIMESTAMP else types[name]) for name in names)
        keys = zip(*(column.to_pylist() for column in columns), strict=True)
        return dict(zip(keys, rows[SEQUENCE].to_pylist(), strict=True))

    def _key_of(self, verdict: Verdict) -> tuple[Any, ...]:
        names = self.loader.stored.key_columns if self.loader.stored else []
        return tuple(verdict.key_values.get(name) for name in names) if verdict.key_values else ()
