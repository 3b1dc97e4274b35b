"""The `transforms` setting as users write it."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from tapgate.model.errors import ConfigError
from tapgate.model.settings import LoadSettings, StreamSettings
from tapgate.model.transforms import METADATA, Condition, Kind, Transform, metadata_name
from tapgate.project.environment import Environment
from tapgate.project.validation import Section, Text, as_written, key_error, nearest

_COUNTED = {"HASH-SKIP-FIRST": Kind.HASH, "MASK-STRING-SKIP-ENDS": Kind.MASK_STRING}
_SPELLINGS = [*(kind.value for kind in Kind if kind is not Kind.MASK_STRING), *(f"{name}-n" for name in _COUNTED)]
_ONLY_FOR = {"key": Kind.HASH, "to": Kind.RENAME, "value": Kind.SET, "origin": Kind.SET}


def _key(given: Any) -> str | Literal[False] | None:
    if given is None or given is False:
        return given
    if isinstance(text := as_written(given), str) and text:
        return text
    raise ValueError('must be a secret such as "${HASH_KEY}", or false for a plain SHA-256')


class _ConditionOptions(Section):
    field: Text
    equals: Any = None
    matches: Text | None = None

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
    field: Text
    type: Text
    when: list[_ConditionOptions] | None = None
    key: Annotated[Any, PlainValidator(_key), Field(repr=False)] = None
    to: Text | None = None
    value: Any = None
    origin: Annotated[Text | None, Field(alias="from")] = None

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
    """A HASH's `key` may be a variable, which is read only when a run starts."""
    keys = {each.key: environment.fill(each.key, where) for each in settings.transforms if each.key}
    if not all(keys.values()):
        raise ConfigError(f"{where}: the `key` of a HASH is empty. Set its variable.")

    def filled(own: StreamSettings) -> StreamSettings:
        return replace(own, transforms=tuple(replace(each, key=keys.get(each.key or "")) for each in own.transforms))

    streams = {name: filled(own) for name, own in settings.streams.items()}
    return replace(settings, defaults=filled(settings.defaults), streams=streams)
