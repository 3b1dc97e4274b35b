"""Read `contracts/<source>.yaml`. Users keep these files, so every later release must read version 1 as it is."""

import os
import re
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tapgate.core.errors import ConfigError
from tapgate.core.settings import AgreedTable, Contract, LoadSettings, Mode, StreamSettings
from tapgate.core.stored import is_routed_id, routed_id
from tapgate.core.user_input import did_you_mean
from tapgate.project.config.document import Document, Place, read_document
from tapgate.project.config.options import ContractOptions, LoadOptions, StreamOptions, under_contract
from tapgate.project.config.validation import Section, Text, as_written, nearest, validate
from tapgate.schema import types as t
from tapgate.schema.jsonschema.nodes import KINDS, UNDECLARED, SchemaError, parse_schema
from tapgate.schema.jsonschema.to_row import DECIMAL_FORMATS, TypeChoices, declared_row
from tapgate.schema.jsonschema.vocabulary import (
    APPLIES_TO,
    BOUNDS,
    OTHER_FORMATS,
    TIME_FORMATS,
    TYPING_FORMATS,
    allows,
    kind_of,
)
from tapgate.schema.names import Naming
from tapgate.schema.scalars import exact
from tapgate.schema.values import Number, excerpt, parse_json

VERSION = 1
FROZEN = Contract(Mode.DISCARD, Mode.DISCARD, Mode.DISCARD, Mode.DISCARD)


_COUNTS = [f"{end}{what}" for what in ("Length", "Items", "Properties", "Contains") for end in ("min", "max")]
_TEXTS = ("description", "title", "$comment", "$schema", "$id", "$anchor", "$ref", "contentEncoding")
_FLAGS = ("uniqueItems", "deprecated", "readOnly", "writeOnly", UNDECLARED)
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
_NAMED_SCHEMAS = ("properties", "dependentSchemas", "$defs", "definitions")
_LOGIC = ("allOf", "anyOf", "oneOf")
_NOT_CHECKED = ("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef")
_SCALARS = frozenset({"string", "number", "integer"})
_SIZED = "{type: number, format: 'decimal(12,2)'}"
_COLUMN_TYPES = {
    **dict.fromkeys(("text", "varchar", "str"), "`string`"),
    **dict.fromkeys(("float", "double"), "`number`"),
    **dict.fromkeys(("decimal", "numeric"), _SIZED),
    **dict.fromkeys(("timestamp", "datetime", "date-time"), "{type: string, format: date-time}"),
    **{name: f"{{type: string, format: {name}}}" for name in ("date", "time")},
    "bigint": "`integer`",
    "list": "`array`",
    "struct": "`object`",
    "json": "{} for the whole schema",
}
_INSTEAD = {"nullable": 'Add "null" to its `type`, as in [string, "null"].'}
_EXPONENT = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?[eE][0-9]+")


class _TableOptions(Section):
    stream: Text | None = None
    routed: bool = False
    keys: list[Text] | None = None
    contract: ContractOptions | None = None
    json_schema: Any = Field(alias="schema")  # pydantic has its own use for that name


class _ContractFileOptions(Section):
    version: int
    contract: ContractOptions | None = None
    tables: Annotated[dict[Text, _TableOptions], BeforeValidator(lambda given: {} if given is None else given)]


@dataclass(frozen=True)
class FileTable:
    name: str
    keys: tuple[str, ...] | None
    contract: ContractOptions | None
    schema: dict[str, Any]


@dataclass(frozen=True)
class ContractFile:
    document: Document
    contract: ContractOptions | None
    tables: dict[str, FileTable]  # by stream

    def settings(
        self, options: LoadOptions, run_contract: ContractOptions | None = None, ids: Collection[str] = ()
    ) -> LoadSettings:
        shared = under_contract(self.contract, options.over(StreamSettings(contract=FROZEN)))
        plain = options.settings_over(shared, ids)
        streams = dict(plain.streams)
        for stream, table in self.tables.items():
            settings = shared if is_routed_id(stream) else plain.of(stream)
            if not is_routed_id(stream):
                self._refuse_contradiction(table, options.entries_of(stream, ids), settings.table)
            keys = settings.keys if table.keys is None else table.keys
            streams[stream] = replace(under_contract(table.contract, settings), keys=keys, table=table.name)
        agreed = {stream: AgreedTable(table.name, table.schema) for stream, table in self.tables.items()}
        return replace(plain, streams=streams, agreed=agreed).changed(partial(under_contract, run_contract))

    def _refuse_contradiction(self, table: FileTable, entries: list[StreamOptions], named: str | None) -> None:
        """Refuse settings that contradict the contract file.

        Either winning would leave the other saying what is not so.
        """
        keys = next((entry.keys for entry in reversed(entries) if entry.keys is not None), None)
        place = ("tables", table.name)
        if keys is not None and table.keys is not None and set(keys) != set(table.keys):
            raise self.document.error(
                (*place, "keys"),
                f"differs from the stream's `keys` setting, [{', '.join(keys)}]. Make them agree, or remove one.",
            )
        if named and Naming().distinct(named, ()) != Naming().distinct(table.name, ()):
            raise self.document.error(
                place, f"the `table` setting calls this table `{named}`. Make them agree, or remove that setting."
            )


def contract_path(folder: Path, source: str) -> Path:
    return folder / "contracts" / f"{source}.yaml"


def settings_under_contract(
    options: LoadOptions,
    folder: Path,
    source: str,
    run_contract: ContractOptions | None = None,
    ids: Collection[str] = (),
) -> LoadSettings:
    file = find_contract(folder, source)
    return file.settings(options, run_contract, ids) if file else options.settings(run_contract, ids)


def find_contract(folder: Path, source: str) -> ContractFile | None:
    """Read the source's contract file, or return None if it has none. One that cannot be read is never passed over."""
    path = contract_path(folder, source)
    if os.path.lexists(path):
        return parse_contract(read_document(path))
    if os.path.lexists(misnamed := path.with_suffix(".yml")):
        raise ConfigError(f"{misnamed}: would not be enforced under this name. Rename it to {path.name}.")
    return None


def parse_contract(document: Document) -> ContractFile:
    _check_version(document)
    options = validate(_ContractFileOptions, document)
    tables: dict[str, FileTable] = {}
    for name, table in options.tables.items():
        place, stream = ("tables", name), table.stream or name
        if table.routed and table.stream:
            raise document.error(
                (*place, "stream"), "does not go with `routed`, as `route` picks the streams. Remove one."
            )
        stream = routed_id(Naming().distinct(name, ())) if table.routed else stream
        if stream in tables:
            raise document.error(
                (*place, "stream"), f"`{stream}` already has the table `{tables[stream].name}`. Keep one of the two."
            )
        schema = checked_schema(table.json_schema, document, (*place, "schema"))
        keys = None if table.keys is None else tuple(dict.fromkeys(table.keys))
        fields = declared_row(parse_schema(schema).root, TypeChoices()).base_fields()
        for key in keys or ():
            if fields and key not in fields:
                raise document.error(
                    (*place, "keys"),
                    f"`{key}` is not among the table's `properties`. {did_you_mean(key, fields)}"
                    "Name a field as the source does, or declare it.",
                )
        tables[stream] = FileTable(name, keys, table.contract, schema)
    return ContractFile(document, options.contract, tables)


def _check_version(document: Document) -> None:
    """Check the format's version first, since a later format may have keys that this release does not know."""
    if not isinstance(document.data, dict) or "version" not in document.data:
        raise document.error(
            (), f"does not start with `version: {VERSION}`. Add that, or run `tapgate contract freeze`."
        )
    version = document.data["version"]
    if type(version) is int and version > VERSION:
        raise document.error(
            ("version",), f"this file is of version {version}, and this Tapgate reads up to {VERSION}. Upgrade Tapgate."
        )
    if type(version) is not int or version < 1:
        raise document.error(("version",), f"is the version of the file's format. Write `version: {VERSION}`.")


# Check the JSON Schema in a contract file. A tap's slip is skipped; here it would be a rule that never holds.


def checked_schema(given: Any, document: Document, place: Place) -> dict[str, Any]:
    """Check and return the schema of a table, with what YAML spells otherwise (a bare `null` as a type) made plain JSON
    Schema.
    """
    if not isinstance(given, dict):
        raise document.error(place, "must be a JSON Schema, such as {type: object, properties: {id: {type: integer}}}.")
    try:
        schema: dict[str, Any] = _SchemaChecker(document).schema(given, place)
        root = parse_schema(schema).root
        declared_row(root, TypeChoices())
    except SchemaError as error:
        raise document.error(place, f"cannot be used: {error}. Make the schema complete in itself.") from None
    if "object" not in root.kinds:
        raise document.error((*place, "type"), "a record is an object. Write `type: object`.")
    return schema


class _SchemaChecker:
    def __init__(self, document: Document) -> None:
        self._error = document.error
        self._readers: dict[str, Callable[[Any, Place], Any]] = {
            "type": self._type,
            "format": self._format,
            "pattern": self._pattern,
            "enum": self._list,
            "required": self._names,
            "multipleOf": self._step,
            "patternProperties": self._by_pattern,
            "dependentRequired": lambda given, place: self._mapping(given, place, self._names),
            **dict.fromkeys(("const", "default", "examples"), lambda given, _: given),
            **dict.fromkeys(BOUNDS, self._number),
            **dict.fromkeys(_COUNTS, self._count),
            **dict.fromkeys((*_TEXTS, "contentMediaType"), self._text),
            **dict.fromkeys(_FLAGS, self._flag),
            **dict.fromkeys(_ONE_SCHEMA, self.schema),
            **dict.fromkeys((*_LOGIC, "prefixItems"), self._schemas),
            **dict.fromkeys(_NAMED_SCHEMAS, lambda given, place: self._mapping(given, place, self.schema)),
        }

    def schema(self, given: Any, place: Place) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            example = given if isinstance(given, str) and given in KINDS else "string"
            raise self._error(place, f"must be a schema, such as {{type: {example}}}, or {{}} for any value.")
        schema = {keyword: self._value(keyword, value, (*place, keyword)) for keyword, value in given.items()}
        self._check_kinds(schema, place)
        self._check_required(schema, place)
        return schema

    def _value(self, keyword: str, value: Any, place: Place) -> Any:
        if keyword in self._readers:
            return self._readers[keyword](value, place)
        if keyword.startswith("x-"):
            return value
        if keyword in _NOT_CHECKED:
            raise self._error(place, "is a keyword that Tapgate cannot check. Remove it.")
        if value is None and not did_you_mean(keyword, self._readers):
            advice = "If it is the rest of a text with a comma in it, put quotes around that text."
        else:
            advice = did_you_mean(keyword, self._readers) or "A field goes under `properties`; a note starts with `x-`."
        raise self._error(place, f"is not a JSON Schema keyword. {_INSTEAD.get(keyword, advice).strip()}")

    def _check_kinds(self, schema: dict[str, Any], place: Place) -> None:
        format_ = schema.get("format", "")
        is_decimal = format_.startswith("decimal(") or format_ in DECIMAL_FORMATS
        needs = _SCALARS if is_decimal else KINDS
        if format_ in TIME_FORMATS:
            needs = frozenset({"string"})
        if "type" not in schema:
            if needs != KINDS and place[-2] in ("properties", "items") and not schema.keys() & {*_LOGIC, "$ref"}:
                example = "number" if is_decimal else "string"
                raise self._error((*place, "format"), f"has no effect without a type. Add `type: {example}`.")
            return
        named = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        kinds = set(named)
        if "number" in kinds:
            kinds.add("integer")
        for keyword, wanted in (*APPLIES_TO.items(), ("format", needs)):
            if keyword in schema and kinds.isdisjoint(wanted):
                raise self._error(
                    (*place, keyword),
                    f"applies only to the type {' or '.join(sorted(wanted))}, so it would have no effect here. "
                    "Remove it, or change `type`.",
                )
        values: list[tuple[Place, Any]] = [
            ((*place, "enum", index), value) for index, value in enumerate(schema.get("enum", ()))
        ]
        if "const" in schema:
            values.append(((*place, "const"), schema["const"]))
        for at, value in values:
            if not allows(kinds, value):
                advice = "Put quotes around it" if "string" in kinds else "Spell it as JSON does"
                raise self._error(
                    at,
                    f"{excerpt(value)} is read as {kind_of(value)}, which `type` does not allow, so no value can "
                    f"equal it. {advice}, or change `type`.",
                )

    def _check_required(self, schema: dict[str, Any], place: Place) -> None:
        """Check the names under `required`, only where `properties` is all there is: in an alternative, the others may
        declare the field.
        """
        invites_others = schema.keys() & {*_LOGIC, "$ref", "patternProperties", "additionalProperties"}
        if "type" not in schema or "properties" not in schema or invites_others or set(place) & {*_LOGIC, "then"}:
            return
        for index, name in enumerate(schema.get("required", ())):
            if name not in schema["properties"]:
                raise self._error(
                    (*place, "required", index),
                    f"`{name}` is not among the `properties`. {did_you_mean(name, schema['properties'])}"
                    "Declare it there, or take it out of `required`.",
                )

    def _type(self, given: Any, place: Place) -> str | list[str]:
        if given is None:
            raise self._error(place, 'is empty. Name a type, or write "null" in quotes.')
        names = ["null" if name is None else name for name in self._list(_as_list(given), place)]
        for name in names:
            if not isinstance(name, str) or name not in KINDS:
                instead = _COLUMN_TYPES.get(str(name).lower().partition("(")[0])
                advice = f"Write {instead}." if instead else nearest(str(name), sorted(KINDS))
                raise self._error(place, f"`{name}` is not a JSON Schema type. {advice}")
        return names if isinstance(given, list) else names[0]

    def _format(self, given: Any, place: Place) -> str:
        name = self._text(given, place)
        if name.lower().startswith(("decimal", "numeric")):
            if not name.endswith(")"):
                raise self._error(place, f"needs its digits and scale, in quotes inside braces: {_SIZED}.")
            try:
                return t.describe(t.parse_type(name))
            except ValueError as error:
                raise self._error(place, f"{error}.") from None
        known = (*TYPING_FORMATS, *OTHER_FORMATS)
        if name not in known and not name.startswith("x-"):
            raise self._error(
                place,
                f"`{name}` is not a format. {did_you_mean(name.replace('timestamp', 'date-time'), known)}"
                "Those that choose a column's type are date-time, date, time and decimal(P,S); "
                "one of your own starts with `x-`.",
            )
        return name

    def _pattern(self, given: Any, place: Place) -> str:
        text = self._text(given, place)
        if "\b" in text:
            raise self._error(place, "in double quotes, YAML reads \\b as a backspace. Use single quotes.")
        try:
            with warnings.catch_warnings(action="ignore"):
                re.compile(text)
        except (re.error, OverflowError) as error:
            raise self._error(place, f"is not a regular expression that Python reads: {error}. Correct it.") from None
        return text

    def _by_pattern(self, given: Any, place: Place) -> dict[str, Any]:
        schemas = self._mapping(given, place, self.schema)
        return {self._pattern(text, (*place, text)): schema for text, schema in schemas.items()}

    def _text(self, given: Any, place: Place) -> str:
        text = as_written(given)
        if not isinstance(text, str):
            raise self._error(place, "must be text. Put quotes around it.")
        return text

    def _flag(self, given: Any, place: Place) -> bool:
        if not isinstance(given, bool):
            raise self._error(place, "must be true or false.")
        return given

    def _number(self, given: Any, place: Place) -> int | Number:
        number = parse_json(given) if isinstance(given, str) and _EXPONENT.fullmatch(given) else given
        if type(number) not in (int, Number) or not exact(number).is_finite():
            raise self._error(place, "must be a number in plain digits and without quotes, such as 1000 or 0.05.")
        assert isinstance(number, int | Number)
        return number

    def _step(self, given: Any, place: Place) -> int | Number:
        if exact(step := self._number(given, place)) <= 0:
            raise self._error(place, "must be above 0.")
        return step

    def _count(self, given: Any, place: Place) -> int:
        if type(given) is not int or given < 0:
            raise self._error(place, "must be a whole number, 0 or more.")
        return given

    def _list(self, given: Any, place: Place) -> list[Any]:
        if not isinstance(given, list) or not given:
            raise self._error(place, "must be a list of at least one, such as [a, b].")
        return given

    def _names(self, given: Any, place: Place) -> list[str]:
        if not isinstance(given, list):
            raise self._error(place, "must be a list of field names, beside `properties`, such as [id, email].")
        return [self._text(name, (*place, index)) for index, name in enumerate(given)]

    def _schemas(self, given: Any, place: Place) -> list[Any]:
        return [self.schema(part, (*place, index)) for index, part in enumerate(self._list(given, place))]

    def _mapping(self, given: Any, place: Place, read: Callable[[Any, Place], Any]) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise self._error(place, "must be a mapping, with the names indented below it.")
        return {name: read(value, (*place, name)) for name, value in given.items()}


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]
