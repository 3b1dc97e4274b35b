"""A stream's `route`, applied to its records."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from tapgate.core.bad_records import Violation
from tapgate.core.errors import ConfigError
from tapgate.core.events import Record, StreamSchema
from tapgate.core.load import DELETED_AT
from tapgate.core.settings import RoutedRecord, Rule
from tapgate.processes.user_code import described, import_instance, own_copy
from tapgate.schema.values import excerpt, printable
from tapgate.transforms.masks import text_of
from tapgate.transforms.records import splits, top_names

Router = Callable[[RoutedRecord], Any]
_MESSAGE_LENGTH = 1000


def import_router(name: str, folder: Path) -> Router:
    """A `TableRouter`, its class, or a plain function."""
    found = import_instance("router", name, folder)
    router: Router = found.table_for if hasattr(found, "table_for") else found
    if not callable(router):
        raise ConfigError(f"The router {name} has no method `table_for(record)`. Give it one, or name a function.")
    return router


class Route:
    """The rules that match one stream, up to the first that cannot pass a record on."""

    def __init__(self, stream: str, rules: Sequence[Rule]) -> None:
        self.rules: list[Rule] = []
        for rule in rules:
            found = rule.match.fullmatch(stream) if rule.match else None
            if rule.match and not found:
                continue
            pieces = (found.expand(piece) if found and not at % 2 else piece for at, piece in enumerate(rule.table))
            self.rules.append(Rule(None, tuple(pieces), rule.python))
            if not (rule.fields or rule.python):
                break
        self.fields = tuple(dict.fromkeys(field for rule in self.rules for field in rule.fields))
        self.calls_python = any(rule.python for rule in self.rules)
        self.is_by_record = bool(self.fields) or self.calls_python
        self.fixed = self.rules[0].table[0] if self.rules and not self.is_by_record else None

    def table_of(self, message: Record, schema: StreamSchema | None, routers: Mapping[str, Router]) -> str | Violation:
        """Else the first rule's cause for giving none."""
        causes = []
        for rule in self.rules:
            if rule.python is None:
                found = _filled(rule.table, message.record)
                if not isinstance(found, str) and _is_bare_delete(message.record, str(found.path[0])):
                    return found  # a later rule would take it to a table that its row may not be in
            else:
                try:
                    with redirect_stdout(sys.stderr):  # stdout is for state
                        answer = routers[rule.python](_for_router(message, schema))
                except (Exception, SystemExit) as error:
                    cause = f"the router {rule.python} raised {described(error)}"
                    return Violation("tables", (), printable(cause[:_MESSAGE_LENGTH]))
                found = answer if answer and isinstance(answer, str) else _no_name(rule.python, answer)
                if answer is not None:
                    return found
            if isinstance(found, str):
                return found
            causes.append(found)
        return causes[0]


def _is_bare_delete(record: dict[str, Any], field: str) -> bool:
    return record.get(DELETED_AT) not in (None, "") and record.keys().isdisjoint(top_names(field))


def _no_name(router: str, answer: Any) -> Violation:
    what = "no table" if answer is None or answer == "" else f"a {type(answer).__name__} in place of a table's name"
    return Violation("tables", (), f"the router {router} gave {what}")


def _filled(pieces: Sequence[str], record: dict[str, Any]) -> str | Violation:
    name = pieces[0]
    for field, text in zip(pieces[1::2], pieces[2::2], strict=True):
        value = _value_at(record, field)
        if value is None or value == "":
            return Violation("tables", (field,), "the field that picks the table is missing, null or empty")
        if isinstance(value, dict | list):
            return Violation("tables", (field,), f"{excerpt(value)} cannot be part of a table's name")
        name += text_of(value) + text
    return name


def _value_at(value: Any, field: str) -> Any:
    if type(value) is not dict:
        return None
    inner = (_value_at(value.get(name), rest) for name, rest in splits(field))
    return value[field] if field in value else next((found for found in inner if found is not None), None)


def _for_router(message: Record, schema: StreamSchema | None) -> RoutedRecord:
    value, around = own_copy(message.record), own_copy(message.message or {})
    origin = (schema and schema.origin) or {"value": schema and schema.schema}
    keys = {key: value.get(key) for key in schema.keys} if schema and schema.keys else None
    timestamp = None
    with suppress(TypeError, ValueError):
        timestamp = datetime.fromisoformat(around.get("timestamp"))
    return RoutedRecord(
        stream=message.stream,
        value=value,
        key=around.get("key", keys),
        value_schema=origin.get("value"),
        key_schema=origin.get("key"),
        headers=around.get("headers") or {},
        topic=around.get("topic"),
        partition=around.get("partition"),
        offset=around.get("offset"),
        timestamp=timestamp,
    )
