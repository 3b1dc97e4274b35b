"""Loading settings as users write them, and how they resolve."""

import re
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from tapgate.model.errors import ConfigError
from tapgate.model.settings import (
    MAX_DEPTH,
    Checkpoint,
    Contract,
    Limits,
    LoadSettings,
    MaxBad,
    Mode,
    Nesting,
    Partitioning,
    Replication,
    StreamSettings,
    Write,
)
from tapgate.programs.user_code import OBJECT_NAME
from tapgate.project.document import Document
from tapgate.project.duration import Lookback, Window
from tapgate.project.route_options import RouteOptions
from tapgate.project.transform_options import TransformOptions
from tapgate.project.validation import Section, Text, key_error, nearest, validate
from tapgate.schema.types import parse_type
from tapgate.schema.values import Number
from tapgate.transforms.lineage import joined

_DLT_MODES = {"discard_value": Mode.TRIM, "discard_row": Mode.DISCARD, "freeze": Mode.RAISE}


def _mode(given: Any) -> Mode:
    if isinstance(given, str) and (given in _DLT_MODES or given in list(Mode)):
        return _DLT_MODES.get(given) or Mode(given)
    raise ValueError(f"is not a contract mode. {nearest(str(given), Mode)}")


def _max_bad(given: Any) -> MaxBad | None:
    if given is None or given == "none":
        return None
    if re.fullmatch(r"[0-9]+", str(given)):
        return MaxBad(Decimal(given))
    if (share := re.fullmatch(r"([0-9]*\.?[0-9]+) ?%", str(given))) and Decimal(share[1]) <= 100:
        return MaxBad(Decimal(share[1]), percent=True)
    raise ValueError("must be a count such as 10, a percentage up to 100 such as 0.5%, or none")


def _validators(given: Any) -> tuple[str, ...]:
    names = [] if given is None or given == "none" else [given] if isinstance(given, str) else given
    if not isinstance(names, list) or not all(OBJECT_NAME.fullmatch(str(name)) for name in names):
        raise ValueError('must list functions as "module:function", such as ["checks:has_total"] for checks.py')
    return tuple(dict.fromkeys(names))


def _partitioning(given: Any) -> Partitioning | Literal[False] | None:
    if given is None:
        return None
    if given == "none":
        return False  # unlike None, this overrides the source's
    if isinstance(given, str) and (call := re.fullmatch(r"(hour|day|month|year)\( *(.+?) *\)", given, re.IGNORECASE)):
        return Partitioning(call[2], call[1].lower())
    if isinstance(given, str) and given and not re.fullmatch(r"\w+\(.*\)", given):
        return Partitioning(given)
    raise ValueError("must be a timestamp or date field, hour(FIELD), day(FIELD), month(FIELD), year(FIELD) or none")


def _at_most_four(names: list[str]) -> list[str]:
    if len(names) > 4:
        raise ValueError("takes four fields at most. Keep those that queries filter by most")
    return names


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("names a field twice. Keep one")
    return names


Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(lambda n: float(n.text) if isinstance(n, Number) else n)]
ModeName = Annotated[Mode, PlainValidator(_mode)]


class ContractOptions(Section):
    tables: ModeName = Mode.EVOLVE
    columns: ModeName = Mode.EVOLVE
    types: ModeName = Mode.EVOLVE
    rules: ModeName = Mode.EVOLVE
    max_bad: Annotated[Any, PlainValidator(_max_bad)] = None
    validators: Annotated[Any, PlainValidator(_validators)] = ()

    @classmethod
    def spelt_out(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return dict.fromkeys(Contract().modes, _mode(given))
        if "data_type" in given and "types" in given:
            raise key_error("data_type", "is another spelling of `types`, which is set too. Keep one of the two.")
        return {"types" if key == "data_type" else key: value for key, value in given.items()}

    def over(self, base: Contract) -> Contract:
        return replace(base, **{key: getattr(self, key) for key in self.model_fields_set})


class SharedOptions(Section):
    """What may stand on a source and on a stream."""

    contract: ContractOptions | None = None
    write: Write | None = None
    keys: Annotated[list[Text], AfterValidator(_distinct)] | None = None
    deletes: Literal["soft", "hard"] | None = None
    missing_fields: Literal["clear", "keep"] | None = None
    numbers: Literal["double", "decimal"] | None = None
    nesting: Nesting | None = None
    cast: bool | None = None
    text_widths: bool | None = None
    columns: dict[str, Annotated[str, AfterValidator(parse_type)]] | None = None
    exclude: list[Text] | None = None
    not_hidden: list[Text] | None = None
    table: Text | None = None
    transforms: list[TransformOptions] | None = None
    route: RouteOptions | None = None
    partition_by: Annotated[Any, PlainValidator(_partitioning)] = None
    cluster_by: Annotated[list[Text], AfterValidator(_distinct), AfterValidator(_at_most_four)] | None = None

    def over(self, base: StreamSettings) -> StreamSettings:
        given = {key: getattr(self, key, None) for key in StreamSettings.__dataclass_fields__}
        given["contract"] = self.contract and self.contract.over(base.contract)
        given["columns"] = {**base.columns, **(self.columns or {})}
        given["exclude"] = list(dict.fromkeys([*base.exclude, *(self.exclude or ())]))
        given["not_hidden"] = [*base.not_hidden, *(self.not_hidden or ())]
        given["transforms"] = joined(base.transforms, [each.resolved() for each in self.transforms or ()])
        given["route"] = self.route and [each.resolved() for each in self.route]
        changes: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in given.items() if value is not None
        }
        return replace(base, **changes)


class StreamOptions(SharedOptions):
    replication: Annotated[Replication, BeforeValidator(lambda given: str(given).lower())] | None = None
    replication_key: Text | None = None
    lookback: Lookback = None
    freshness: Window = None


class CheckpointOptions(Section):
    rows: Count = Checkpoint.rows
    seconds: Seconds = Checkpoint.seconds


class LimitOptions(Section):
    message_bytes: Count = Limits.message_bytes
    depth: Annotated[Count, Field(le=MAX_DEPTH)] = Limits.depth
    columns: Count = Limits.columns
    tables: Count = Limits.tables


class BadRecordOptions(Section):
    retention_days: Annotated[Count, Field(le=100_000)] | None = None


class LoadOptions(SharedOptions):
    streams: dict[str, StreamOptions] | None = None
    checkpoint: CheckpointOptions | None = None
    limits: LimitOptions | None = None
    bad_records: BadRecordOptions | None = None
    buffer: Annotated[int, Field(ge=0)] = LoadSettings.buffer_megabytes

    def settings(self, run_contract: ContractOptions | None = None) -> LoadSettings:
        def for_run(settings: StreamSettings) -> StreamSettings:
            return replace(settings, contract=run_contract.over(settings.contract)) if run_contract else settings

        defaults = self.over(StreamSettings())
        return LoadSettings(
            defaults=for_run(defaults),
            streams={name: for_run(options.over(defaults)) for name, options in (self.streams or {}).items()},
            checkpoint=Checkpoint(**dict(self.checkpoint or {})),
            limits=Limits(**dict(self.limits or {})),
            retention_days=self.bad_records.retention_days if self.bad_records else None,
            buffer_megabytes=self.buffer,
        )


def parse_run_contract(parts: Iterable[str], origin: str) -> ContractOptions:
    """Reads `MODE` and `KEY=VALUE`, separated by commas. Later ones win."""
    given: dict[str, Any] = {}
    for part in filter(None, map(str.strip, ",".join(parts).split(","))):
        key, is_pair, value = part.partition("=")
        try:
            given |= ContractOptions.spelt_out({key.strip(): value.strip()} if is_pair else part)
        except ValueError as error:
            raise ConfigError(f"{origin}: `{part}` {error} Or give KEY=MODE, such as columns=evolve.") from None
    return validate(ContractOptions, Document(origin, given))
