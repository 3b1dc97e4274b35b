"""The `transforms` setting as users write it."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from tapgate.core.errors import ConfigError
from tapgate.core.settings import METADATA, Condition, Kind, LoadSettings, StreamSettings, Transform, metadata_name
from tapgate.project.config.environment import Environment
from tapgate.project.config.setting_types import TEXT, in_any_case, matching, takes
from tapgate.project.config.validation import Section, Text, as_written, key_error, nearest

_COUNTED = {"HASH-SKIP-FIRST": Kind.HASH, "MASK-STRING-SKIP-ENDS": Kind.MASK_STRING}
_UNCOUNTED = [kind.value for kind in Kind if kind is not Kind.MASK_STRING]
_SPELLINGS = [*_UNCOUNTED, *(f"{name}-n" for name in _COUNTED)]
_ONLY_FOR = {"key": Kind.HASH, "to": Kind.RENAME, "value": Kind.SET, "origin": Kind.SET}


def _key(given: Any) -> str | Literal[False] | None:
    if given is None or given is False:
        return given
    if isinstance(text := as_written(given), str) and text:
        return text
    raise ValueError('must be a secret such as "${HASH_KEY}", or false for a plain SHA-256')


_Type = Annotated[Text, takes({"enum": _UNCOUNTED}, in_any_case(_UNCOUNTED), in_any_case(_COUNTED, "[-_][1-9][0-9]*"))]
_Key = Annotated[Any, PlainValidator(_key), takes(TEXT, {"enum": [False, None]})]
_Origin = Annotated[Text | None, takes({"enum": list(METADATA)}, matching(r"header\..+"))]


class _ConditionOptions(Section):
    field: Text = Field(description="The dotted field to test.")
    equals: Any = Field(default=None, description="The value that it must have.")
    matches: Text | None = Field(
        default=None, description="In place of `equals`: a regular expression to search it for."
    )

    @model_validator(mode="after")
    def _one_test(self) -> Self:
        if ("equals" in self.model_fields_set) == (self.matches is not None):
            raise key_error("field", "needs either `equals` or `matches` beside it.")
        try:
            re.compile(self.matches or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise key_error("matches", f"is not a regular expression: {error}. Correct it.") from None
        return self


class TransformOptions(Section):
    field: Text = Field(description="The dotted field to change.")
    type: _Type = Field(
        description="`SET-NULL`, `MASK-HIDDEN`, `MASK-NUMBER`, `MASK-DATE`, `MASK-STRING-SKIP-ENDS-n`, `HASH`, "
        "`HASH-SKIP-FIRST-n`, `RENAME`, `DROP`, `PARSE-JSON` or `SET`."
    )
    when: list[_ConditionOptions] | None = Field(
        default=None, description="A list of conditions, all of which must hold. Default: always."
    )
    key: _Key = Field(
        default=None,
        repr=False,
        description="For `HASH`, which needs it: the secret of an HMAC, or `false` for a plain SHA-256.",
    )
    to: Text | None = Field(default=None, description="For `RENAME`: the field's new name.")
    value: Any = Field(default=None, description="For `SET`: a constant.")
    origin: _Origin = Field(
        default=None,
        alias="from",
        description="For `SET`: `stream`, `time_extracted` or `version`; from Kafka also `topic`, `partition`, "
        "`offset`, `timestamp`, `key` or `header.NAME`.",
    )

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        kind, _ = self._kind()
        for name in self.model_fields_set & _ONLY_FOR.keys():
            if _ONLY_FOR[name] is not kind:
                raise key_error("from" if name == "origin" else name, f"is only for {_ONLY_FOR[name]}. Remove it.")
        if kind is Kind.HASH and self.key is None:
            raise key_error(
                "type",
                'HASH needs `key`, or a phone number or an address is found by guessing. Set `key: "${HASH_KEY}"`, or '
                "`key: false` for the plain SHA-256 that other systems join on. A table that holds plain hashes "
                "needs `key: false`, or a sync with --full-refresh once it has a key.",
            )
        if kind is Kind.RENAME and not self.to:
            raise key_error("type", "RENAME needs `to`, the field's new name.")
        if kind is Kind.SET and ("value" in self.model_fields_set) == bool(self.origin):
            raise key_error("type", "SET needs either `value` or `from`.")
        if self.origin and metadata_name(self.origin) not in METADATA:
            raise key_error("from", f"is nothing that a message carries. {nearest(self.origin, METADATA)}")
        return self

    def _kind(self) -> tuple[Kind, int]:
        spelt = self.type.upper().replace("_", "-")
        stem, _, count = spelt.rpartition("-")
        if stem in _COUNTED and re.fullmatch("[1-9][0-9]{0,5}", count):
            return _COUNTED[stem], int(count)
        if spelt in _SPELLINGS:
            return Kind(spelt), 0
        raise key_error("type", f"is not a transform. Choose from: {', '.join(_SPELLINGS)}, with a number for n.")

    def resolved(self) -> Transform:
        kind, clear = self._kind()
        when = (Condition(c.field, c.equals, re.compile(c.matches) if c.matches else None) for c in self.when or ())
        key = self.key or None
        return Transform(self.field, kind, tuple(when), clear, key, self.to or "", self.value, self.origin)


def with_keys_filled(settings: LoadSettings, environment: Environment, where: str) -> LoadSettings:
    """Fill in each HASH `key` that is a variable, which is read only when a run starts."""
    keys = {mask.key: environment.fill(mask.key, where) for mask in settings.transforms if mask.key}
    if not all(keys.values()):
        raise ConfigError(f"{where}: the `key` of a HASH is empty. Set its variable.")

    def filled(own: StreamSettings) -> StreamSettings:
        return replace(own, transforms=tuple(replace(mask, key=keys.get(mask.key or "")) for mask in own.transforms))

    return settings.changed(filled)
