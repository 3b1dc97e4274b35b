"""What was stored before a mask or an exclusion came: bad records are masked now, and tables must be cleared."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from tapgate.core.bad_records import BAD_RECORDS_SCHEMA, ROUTING, UNREAD, BadRecordFilter
from tapgate.core.errors import ConfigError, DestinationError
from tapgate.core.load import SEQUENCE, Load
from tapgate.core.settings import Kind
from tapgate.core.stored import HiddenFields, HidingRule, StoredSource, Table, streams_of, tables_of
from tapgate.pipeline.hidden_fields import StoredColumn, all_tables_of, columns_of
from tapgate.pipeline.history import StoredColumnName
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.staging import Staging
from tapgate.pipeline.stream_registry import starts_anew
from tapgate.schema.field_names import FieldSet, normalised
from tapgate.schema.values import dump_json, parse_json
from tapgate.transforms.lineage import FieldRule, rules_of
from tapgate.transforms.masks import could_leave
from tapgate.transforms.records import Transformer

_MOST_LISTED = 10


_REMOVED = "its details were removed when a field was hidden"
_PLACE = re.compile(r'[^"]*?\d(?=: )')  # a file's line or a message's offset, which comes before the cause


# Applying new masks and exclusions to the bad records that were kept before them.


class NewRule(NamedTuple):
    rule: FieldRule
    before: int  # it holds for the records from this sequence number on
    was_masked: bool  # in another way, so the right value cannot be had from the stored one


def masked(stored: dict[str, Any], rules: Sequence[NewRule]) -> dict[str, Any] | None:
    """Return the bad record without what the rules of its stream hide, or None where it has none of that."""
    if not stored["record"]:
        return None
    record = _record_of(stored)
    if record is None:
        place = _PLACE.match(stored["message"] or "")
        message = f"{place[0]}: {_REMOVED}" if place else _REMOVED
        return stored | _without_details(stored, message) | {"record": "", "truncated": True}

    due = [new for new in rules if stored[SEQUENCE] < new.before]
    nulled = _transformer([new.rule for new in due if new.was_masked], as_null=True)(record, {})
    result = _transformer([new.rule for new in due if not new.was_masked], as_null=False)(nulled, {})
    if due and result.get(ROUTING):  # a message's key and headers, which masks do not reach
        result = result | {ROUTING: None}
    if result == record:
        return None
    changes = {"record": dump_json(result), "truncated": stored["truncated"] or nulled != record}
    key_names = parse_json(stored["key"] or "{}")
    if any((name,) in new.rule.stored_fields for new in due for name in key_names):
        changes["key"] = None
    return stored | _without_details(stored, _REMOVED) | changes


def _record_of(stored: dict[str, Any]) -> dict[str, Any] | None:
    """None for text that was kept as it came."""
    if stored["reason"] in UNREAD and stored["field"] is None:
        return None
    with suppress(ValueError, RecursionError):
        if isinstance(record := parse_json(stored["record"]), dict):
            return record
    return None


def _transformer(rules: Sequence[FieldRule], as_null: bool) -> Transformer:
    # Two rules may lead to one stored name, which must not be hashed twice.
    masks = {(normalised(mask.field), mask.kind, repr(mask.when)): mask for rule in rules for mask in rule.masks}
    steps = [replace(mask, kind=Kind.SET_NULL) if as_null else mask for mask in masks.values()]
    return Transformer(steps, [pattern for rule in rules for pattern in rule.exclude])


def _without_details(stored: dict[str, Any], message: str) -> dict[str, Any]:
    """A message or a trace may quote any value of its record."""
    violations = [violation | {"message": message} for violation in parse_json(stored["violations"] or "[]")]
    deciding = f"{stored['field']}: {message}" if stored["field"] else message
    return {"message": deciding, "violations": dump_json(violations), "trace": None}


# What was stored before a mask or an exclusion came: bad records are masked now, and tables must be cleared.


class MaskHistory:
    def __init__(self, plan: RunPlan, stored: StoredSource) -> None:
        self.stored = stored
        self.to_clear: list[StoredColumnName] = []  # in all versions of a history, by this run's refresh
        self._plan = plan
        self._awaiting_swap: dict[str, str] = {}  # by stream, what to say should this run not replace its rows

    def catch_up(self, staging: Staging) -> None:
        """Bring what is stored under today's settings, or raise `ConfigError` before anything is changed."""
        plan, stored = self._plan, self.stored
        if not plan.settings.hides_values or not (stored.revision or stored.next_sequence > 1):
            return
        counts = plan.destination.count_bad_records(plan.source, BadRecordFilter())
        streams = [*streams_of(stored), *(count.stream for count in counts if count.stream)]
        hidden = dict(stored.facts.hidden)
        new_rules: dict[str, list[NewRule]] = {}
        for stream in dict.fromkeys(streams):
            if rules := rules_of(plan.settings.of(stream)):
                memory = hidden.get(stream, HiddenFields())
                new = {
                    key: self._as_new(stream, key, rule) for key, rule in rules.items() if _is_new(rule, key, memory)
                }
                remembered = {key: HidingRule(added.rule.fingerprint, added.before) for key, added in new.items()}
                checked = self._checked(stream, rules, memory.rules | remembered)
                hidden[stream] = msgspec.structs.replace(memory, rules=checked)
                if new:
                    new_rules[stream] = list(new.values())
        masks = {stream: fields for stream, fields in stored.facts.masks.items() if stream not in hidden}
        self.stored = replace(stored, facts=msgspec.structs.replace(stored.facts, hidden=hidden, masks=masks))
        if not plan.dry_run and any(count.stream in new_rules or count.reason in UNREAD for count in counts):
            self._mask_bad_records(new_rules, staging)

    def rules_after(self, stream: str, is_swapped: bool) -> dict[str, HidingRule]:
        """Return what to remember once records of the stream are stored under today's settings."""
        known = self.stored.facts.hidden.get(stream, HiddenFields()).rules
        is_cleared = is_swapped and stream in self._awaiting_swap
        return {
            key: known[key] if key in known and not is_cleared else HidingRule(rule.fingerprint)
            for key, rule in rules_of(self._plan.settings.of(stream)).items()
        }

    def check_swapped(self, swapped: Collection[str]) -> None:
        for stream, message in self._awaiting_swap.items():
            if stream not in swapped:
                raise ConfigError(message)

    def _masked_since(self, stream: str) -> dict[str, int]:
        return self.stored.facts.masks.get(stream, {})

    def _as_new(self, stream: str, key: str, rule: FieldRule) -> NewRule:
        stored = self.stored
        since = self._masked_since(stream).get(rule.field)
        if since is None:
            was_masked = key in stored.facts.hidden.get(stream, HiddenFields()).rules and not rule.exclude
            return NewRule(rule, stored.next_sequence, was_masked)
        if self._had_gaps(stream, rule, since):
            return NewRule(rule, stored.next_sequence, was_masked=True)
        return NewRule(rule, since, was_masked=False)

    def _had_gaps(self, stream: str, rule: FieldRule, since: int) -> bool:
        """Tell whether values got past a mask of `SourceFacts.masks`, which does not say how it masked."""
        fields, destination = rule.stored_fields, self._plan.destination
        spelt = {mask.field for mask in rule.masks}
        is_searched = destination.capabilities.holds_rows and not all(mask.when for mask in rule.masks)
        for table in all_tables_of(self.stored, stream):
            for column in columns_of(self.stored, table):
                if is_searched and column.may_hold(fields):
                    values = column.values_of(fields, destination, range(since, self.stored.next_sequence))
                    if not all(any(could_leave(mask, value) for mask in rule.masks) for value in values):
                        return True
                elif column.path in fields and ".".join(column.path) not in spelt:
                    return True
        return False

    def _checked(self, stream: str, rules: dict[str, FieldRule], known: dict[str, HidingRule]) -> dict[str, HidingRule]:
        """Return `known`, less its doubts about tables that turn out to hold no clear value."""
        selected_streams, stored = self._plan.selected_streams, self.stored
        if stream in selected_streams.selected and stream not in selected_streams.plans:
            return known  # so that streams can be refreshed one at a time
        replaced = {table.name for table in self._replaced(stream)}
        checked, blocking = dict(known), {}
        for key, rule in rules.items():
            found = [
                (table, column)
                for table in all_tables_of(stored, stream)
                for column in self._with_clear_values(table, rule, known[key].clear_before)
            ]
            in_history = [(table, column) for table, column in found if self._keeps_history(stream)]
            if stuck := [column for table, column in in_history if not _can_be_cleared(table, column, rule)]:
                raise ConfigError(self._refusal(stream, {rule.field: stuck}, is_stuck=True))
            if not found:
                checked[key] = HidingRule(known[key].how)
            elif kept := [column for table, column in found if table.name not in replaced]:
                blocking[rule.field] = kept
            else:
                self._awaiting_swap[stream] = self._refusal(stream, {rule.field: [column for _, column in found]})
                self.to_clear += (StoredColumnName(stream, at.table, at.field.name) for _, at in in_history)
        if blocking:
            raise ConfigError(self._refusal(stream, blocking, is_left=bool(replaced) or self._is_left(stream)))
        return checked

    def _is_left(self, stream: str) -> bool:
        """Tell whether the stream's tables are no longer loaded, so that no refresh would clear them."""
        plan = self._plan
        is_deselected = bool(plan.selected_streams.plans) and stream not in plan.selected_streams.plans
        return is_deselected or starts_anew(self.stored, plan.settings, stream, plan.destination.naming)

    def _keeps_history(self, stream: str) -> bool:
        return self._plan.settings.of(stream).write == "history"

    def _replaced(self, stream: str) -> list[Table]:
        """List the tables whose rows this run is to replace."""
        plan, stored = self._plan, self.stored
        own = plan.selected_streams.plans.get(stream)
        restarts = (
            plan.selected_streams.refreshes(stream) or (own.settings if own else plan.settings.of(stream)).replaces
        )
        return tables_of(stored, stream) if restarts and not self._is_left(stream) else []

    def _with_clear_values(self, table: Table, rule: FieldRule, before: int) -> Iterator[StoredColumn]:
        capabilities, fields = self._plan.destination.capabilities, rule.stored_fields
        is_unsearchable = not capabilities.holds_rows
        goes_by_columns = is_unsearchable and before not in self._masked_since(table.stream).values()
        if before <= 1:
            return
        for column in columns_of(self.stored, table):
            can_search = capabilities.holds_rows and column.may_hold(fields)
            is_assumed = goes_by_columns and column.is_declared_with(fields)
            if is_assumed or (can_search and self._holds_values(table.stream, column, fields, before)):
                yield column

    def _holds_values(self, stream: str, column: StoredColumn, fields: FieldSet, before: int) -> bool:
        try:
            return any(True for _ in column.values_of(fields, self._plan.destination, range(before)))
        except DestinationError as error:
            if self._plan.selected_streams.refreshes(stream):
                return True
            raise DestinationError(
                f"{column.table}.{column.field.name} could not be searched for hidden values. If you dropped that "
                f"column, add it again or sync with --full-refresh. {error}"
            ) from None

    def _refusal(
        self,
        stream: str,
        columns_by_field: dict[str, list[StoredColumn]],
        is_left: bool = False,
        is_stuck: bool = False,
    ) -> str:
        plan, capabilities = self._plan, self._plan.destination.capabilities
        columns = sorted({f"{at.table}.{at.field.name}" for found in columns_by_field.values() for at in found})
        listed = ", ".join(columns[:_MOST_LISTED]) + (" and more" if len(columns) > _MOST_LISTED else "")
        refresh = "Sync it with --full-refresh, which reads all its rows again."
        if not plan.selected_streams.plans:
            refresh = "Load all its rows once with `write: replace`, or sync it with --full-refresh."
        by_hand = "set those values to null, or drop the table (of files, remove its folder)."
        if not capabilities.holds_rows:
            step = f"Clear them where the target stored them. Then, with its earlier `select` and table: {refresh}"
        elif is_left:
            step = f"This run no longer loads there, so {by_hand}"
        elif is_stuck or (self._keeps_history(stream) and not plan.selected_streams.plans):
            step = f"No refresh can clear just those in the earlier versions of a history, so {by_hand}"
        elif self._keeps_history(stream):
            step = f"{refresh} The history stays, with null there in all earlier versions."
        else:
            step = f"{refresh} If the source no longer has them all, {by_hand}"
        fields = ", ".join(f"`{field}`" for field in columns_by_field)
        return (
            f"Stream {stream!r}: values of {fields} that were stored before today's mask or exclusion are still in "
            f"{plan.destination.dataset}: {listed}. {step}"
        )

    def _mask_bad_records(self, new_rules: dict[str, list[NewRule]], staging: Staging) -> None:
        plan, stored, revised = self._plan, self.stored, []
        for batch in plan.destination.bad_records(plan.source, BadRecordFilter(reasons=() if new_rules else UNREAD)):
            changed = (masked(row, new_rules.get(row["stream"], ())) for row in batch.to_pylist())
            if rows := list(filter(None, changed)):
                revised.append(staging.keep(pa.RecordBatch.from_pylist(rows, BAD_RECORDS_SCHEMA)))
        if not revised:
            return
        kept = staging.rows(revised, BAD_RECORDS_SCHEMA)
        plan.destination.commit(
            Load(plan.source, stored.revision, stored.state, stored.facts, stored.next_sequence, revised=kept)
        )
        self.stored = replace(stored, revision=stored.revision + 1)
        plan.warn(f"Bad records from which newly hidden values, or unreadable text, were removed: {kept.count:,}.")


def _can_be_cleared(table: Table, column: StoredColumn, rule: FieldRule) -> bool:
    """Tell whether null in all versions would cost a history nothing but the hidden values."""
    is_plain = column.table == table.name and column.field.name not in table.key_columns
    return is_plain and rule.stored_fields.covers(column.path)


def _is_new(rule: FieldRule, key: str, memory: HiddenFields) -> bool:
    return key not in memory.rules or memory.rules[key].how != rule.fingerprint
