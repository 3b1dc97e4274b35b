"""Read `contracts/<source>.yaml`. Users keep these files, so every later release must read version 1 as it is."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tapgate.core.errors import ConfigError
from tapgate.core.settings import AgreedTable, Contract, LoadSettings, Mode, StreamSettings
from tapgate.core.stored import is_routed_id, routed_id
from tapgate.core.user_input import did_you_mean
from tapgate.project.config.document import Document, read_document
from tapgate.project.config.options import ContractOptions, LoadOptions
from tapgate.project.config.validation import Section, Text, validate
from tapgate.project.contracts.schema import checked_schema
from tapgate.schema.jsonschema.nodes import parse_schema
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_row
from tapgate.schema.names import Naming

VERSION = 1
FROZEN = Contract(Mode.DISCARD, Mode.DISCARD, Mode.DISCARD, Mode.DISCARD)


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

    def settings(self, options: LoadOptions, run_contract: ContractOptions | None = None) -> LoadSettings:
        plain = options.settings()
        # The source's settings once more, this time over frozen modes.
        shared = _under(options.over(StreamSettings(contract=FROZEN)), self.contract)
        streams = {stream: own.over(shared) for stream, own in (options.streams or {}).items()}
        for stream, table in self.tables.items():
            settings = streams.get(stream, shared)
            self._refuse_contradiction(stream, table, options)
            keys = settings.keys if table.keys is None else table.keys
            streams[stream] = replace(_under(settings, table.contract), keys=keys, table=table.name)
        return replace(
            plain,
            defaults=_under(shared, run_contract),
            streams={stream: _under(settings, run_contract) for stream, settings in streams.items()},
            agreed={stream: AgreedTable(table.name, table.schema) for stream, table in self.tables.items()},
        )

    def _refuse_contradiction(self, stream: str, table: FileTable, options: LoadOptions) -> None:
        """Refuse settings that contradict the contract file.

        Either winning would leave the other saying what is not so.
        """
        own = (options.streams or {}).get(stream)
        place = ("tables", table.name)
        if own and own.keys is not None and table.keys is not None and set(own.keys) != set(table.keys):
            raise self.document.error(
                (*place, "keys"),
                f"differs from the stream's `keys` setting, [{', '.join(own.keys)}]. Make them agree, or remove one.",
            )
        named = not is_routed_id(stream) and ((own and own.table) or options.table)
        if named and Naming().distinct(named, ()) != Naming().distinct(table.name, ()):
            raise self.document.error(
                place, f"the `table` setting calls this table `{named}`. Make them agree, or remove that setting."
            )


def contract_path(folder: Path, source: str) -> Path:
    return folder / "contracts" / f"{source}.yaml"


def settings_under_contract(
    options: LoadOptions, folder: Path, source: str, run_contract: ContractOptions | None = None
) -> LoadSettings:
    file = find_contract(folder, source)
    return file.settings(options, run_contract) if file else options.settings(run_contract)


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


def _under(settings: StreamSettings, contract: ContractOptions | None) -> StreamSettings:
    return replace(settings, contract=contract.over(settings.contract)) if contract else settings
