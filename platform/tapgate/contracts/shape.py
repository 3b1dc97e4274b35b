"""A table's columns, keys and rules, and how far a SCHEMA or a record may change them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from tapgate.contracts.fitting import Finding, Found
from tapgate.contracts.paths import paths_spelt
from tapgate.contracts.rules import Rules, is_ours
from tapgate.model.errors import ConfigError, SourceError
from tapgate.model.load import DELETED_AT
from tapgate.model.settings import Limits, Mode, Replication, StreamSettings
from tapgate.model.stored import Table
from tapgate.schema import types as t
from tapgate.schema.from_json_schema import TypeChoices, declared_row
from tapgate.schema.json_schema import SchemaError, parse_schema
from tapgate.schema.names import Naming
from tapgate.schema.scalars import variant_for
from tapgate.schema.union import Growth, known_part, offer_at, union, walk, with_type
from tapgate.schema.values import Number, dump_json, parse_json


@dataclass(frozen=True)
class StreamPlan:
    """A stream's settings, with what its catalog entry adds."""

    id: str
    settings: StreamSettings
    catalog_keys: tuple[str, ...] = ()
    deselected: frozenset[t.FieldPath] = field(default_factory=frozenset)
    replication: Replication | None = None

    @property
    def keeps_missing(self) -> bool:
        default = "keep" if "log_based" in (self.replication, self.settings.replication) else "clear"
        return (self.settings.missing_fields or default) == "keep"


class Shape:
    def __init__(
        self, plan: StreamPlan, table: Table, naming: Naming, limits: Limits, warn: Callable[[str], None], rebuild: bool
    ) -> None:
        self.plan = plan
        self.excluded = plan.deselected | {path for name in plan.settings.exclude for path in paths_spelt(name)}
        self.declared: t.Struct | None = None
        # Integer columns inferred in this load; a fraction still makes them double.
        self.provisional: frozenset[t.FieldPath] = frozenset()
        self._warn = warn
        self._frozen = table.settled and plan.settings.contract.columns is not Mode.EVOLVE
        self._rules_frozen = plan.settings.contract.rules is not Mode.EVOLVE
        self._known_row = table.row
        earlier_names = {(path, each.variant): each.name for path, _, each in walk(table.row)} if rebuild else {}
        self._growth = Growth(naming, limits.columns, earlier_names)
        if rebuild:
            table = Table(table.name, table.stream, rules=table.rules, settled=table.settled)
        self.table = replace(table, contract={what: mode.value for what, mode in plan.settings.contract.modes.items()})
        self.rules = [self._rules(parse_json(text)) for text in table.rules] if self._rules_frozen else []
        if plan.settings.keys is not None:
            self._take_keys(plan.settings.keys)
        for path, column, each in walk(self.table.row):
            chosen = plan.settings.columns.get(".".join(path))
            if chosen and each.variant is None and not _can_grow_into(each.type, chosen):
                warn(
                    f"{column} stays {t.describe(each.type)}, though `columns` says {t.describe(chosen)}: "
                    "a column is retyped only by --full-refresh"
                )

    @property
    def keys(self) -> tuple[str, ...]:
        return self.table.keys or ()

    def declare(self, schema: dict[str, Any], keys: tuple[str, ...]) -> None:
        settings = self.plan.settings
        keys = settings.keys if settings.keys is not None else keys or self.plan.catalog_keys
        choices = TypeChoices(
            keys, settings.numbers == "decimal", settings.text_widths, settings.columns, self.excluded | {(DELETED_AT,)}
        )
        try:
            rules = self._rules(schema)
            declared = declared_row(rules.root, choices)
        except SchemaError as error:
            raise SourceError(
                f"Stream {self.plan.id!r}: its SCHEMA cannot be used: {error}. Have the tap send a schema that is "
                "complete in itself."
            ) from None
        if keys or declared.fields or self.table.keys is not None:
            self._take_keys(keys)
        self.declared = declared if declared.fields else None

        text = dump_json(schema)
        if not self._rules_frozen:
            self.rules, self.table = [rules], replace(self.table, rules=(text,))
        elif parse_json(text) not in map(parse_json, self.table.rules):
            self.rules, self.table = [*self.rules, rules], replace(self.table, rules=(*self.table.rules, text))

        offered = declared.fields
        if self._frozen:
            known = known_part(declared, self._known_row).base_fields()
            allowed = (each if self._is_exempt((each.source,)) else known.get(each.source) for each in offered)
            offered = tuple(each for each in allowed if each)
        if len(offered) > self._growth.max_fields:
            self._warn(f"its SCHEMA has {len(offered):,} fields; those past `limits.columns` get no column")
            offered = tuple(sorted(offered, key=lambda each: each.source not in keys))
        self.table = replace(self.table, row=union(self.table.row, t.Struct(offered), self._growth))

    def _rules(self, schema: Any) -> Rules:
        parsed = parse_schema(schema)
        for rule in parsed.ignored:
            self._warn(f"{rule} in its schema is not checked")
        as_text = [path for path, type_ in self.plan.settings.columns.items() if isinstance(type_, t.Text)]
        return Rules(parsed.root, self.plan.settings.cast, self.excluded, as_text)

    def _take_keys(self, keys: tuple[str, ...]) -> None:
        stream, table = self.plan.id, self.table
        if dropped := [key for key in keys if (key,) in self.excluded or key == DELETED_AT]:
            raise ConfigError(f"Stream {stream!r}: the key {dropped[0]!r} is excluded. Load it, or set other `keys`.")
        if not keys and self.plan.settings.write == "merge":
            raise ConfigError(
                f"Stream {stream!r} has no keys to merge by. Set `keys`, or `write: append` or `replace`."
            )
        if table.keys is not None and set(table.keys) == set(keys):
            return
        if table.keys is not None and table.loaded:
            raise SourceError(
                f"Stream {stream!r}: its keys changed from {dump_json(table.keys)} to {dump_json(keys)}, but the table "
                f"{table.name} holds rows stored by the old keys. Set `keys: {dump_json(table.keys)}` on the stream to "
                "keep them, rebuild the table with `tapgate sync --full-refresh`, or name a new `table`."
            )
        self.table = replace(table, keys=keys, keys_required=not table.loaded)
        self.provisional -= {(key,) for key in keys}

    def _is_exempt(self, path: t.FieldPath) -> bool:
        return is_ours(path) or (len(path) == 1 and path[0] in self.keys)

    def may_add(self, path: t.FieldPath) -> bool:
        return not self._frozen or self._is_exempt(path) or (path, None) in self._growth.earlier_names

    def may_vary(self, path: t.FieldPath) -> bool:
        is_key = len(path) == 1 and path[0] in self.keys
        return not is_key and (self.plan.settings.contract.types is Mode.EVOLVE or is_ours(path))

    def grown(
        self, row: t.Struct, provisional: frozenset[t.FieldPath], findings: Sequence[Finding]
    ) -> tuple[t.Struct, frozenset[t.FieldPath]]:
        """The row type after the changes that these findings ask for and the contract allows."""
        provisional -= {finding.field_path for finding in findings if finding.what is Found.BIG_INTEGER}
        added: dict[t.FieldPath, dict[tuple[str, str | None], t.Field]] = {}
        for finding in findings:
            path, value = finding.field_path, finding.value
            if finding.what is Found.TOO_WIDE and isinstance(finding.column, t.Text):
                return with_type(row, path, replace(finding.column, width=len(value))), provisional
            if finding.what is Found.MISFIT and path in provisional and type(value) is Number:
                return with_type(row, path, self._inferred(path, value)), provisional - {path}
            if finding.what is Found.MISFIT and self.may_vary(path):
                new = t.Field(path[-1], t.VARIANT_TYPES[variant := variant_for(value)], variant=variant)
            elif finding.what is Found.UNKNOWN and self.may_add(path):
                new = t.Field(path[-1], self.plan.settings.columns.get(".".join(path)) or self._inferred(path, value))
            else:
                continue
            added.setdefault(path[:-1], {}).setdefault((new.source, new.variant), new)
        for parent, fields in added.items():
            row = union(row, offer_at(row, parent, tuple(fields.values())), self._growth)
            inferred = {(*parent, new.source) for new in fields.values() if not new.variant and new.type == t.Integer()}
            provisional |= {path for path in inferred if self._may_turn_double(path)}
        return row, provisional

    def _may_turn_double(self, path: t.FieldPath) -> bool:
        return ".".join(path) not in self.plan.settings.columns and not (len(path) == 1 and path[0] in self.keys)

    def _inferred(self, path: t.FieldPath, value: Any) -> t.Type:
        exact = self.plan.settings.numbers == "decimal" or (len(path) == 1 and path[0] in self.keys)
        if type(value) is Number:
            return t.Numeric(t.MAX_PRECISION, t.DEFAULT_SCALE) if exact else t.Double()
        return t.VARIANT_TYPES[variant_for(value)]


def _can_grow_into(column: t.Type, chosen: t.Type) -> bool:
    if isinstance(column, t.Numeric) and isinstance(chosen, t.Numeric):
        return column.scale == chosen.scale
    return type(column) is type(chosen)
