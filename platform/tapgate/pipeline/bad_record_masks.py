"""Applying new masks and exclusions to the bad records that were kept before them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tapgate.core.bad_records import ROUTING, UNREAD
from tapgate.core.load import SEQUENCE
from tapgate.core.settings import Kind
from tapgate.schema.field_names import normalised
from tapgate.schema.values import dump_json, parse_json
from tapgate.transforms.lineage import FieldRule
from tapgate.transforms.records import Transformer

_REMOVED = "its details were removed when a field was hidden"
_PLACE = re.compile(r'[^"]*?\d(?=: )')  # a file's line or a message's offset, which comes before the cause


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
