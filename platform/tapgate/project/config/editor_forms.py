"""JSON Schema for settings whose validators take more than their type says. Only editors read it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from pydantic import GetJsonSchemaHandler, WithJsonSchema
from pydantic_core import CoreSchema

Form = dict[str, Any]

_EITHER_CASE = str.maketrans({"-": "[-_]"} | {letter: f"[{letter.upper()}{letter}]" for letter in ascii_lowercase})


def takes(*forms: Form) -> WithJsonSchema:
    """Give all the forms of a setting, in place of its type's."""
    return WithJsonSchema({"anyOf": list(forms)})


@dataclass(frozen=True)
class ShortForms:
    """Add forms to that of a setting's type, which the function is given."""

    forms: Callable[[Form], list[Form]]

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Form:
        full = handler(schema)
        return {"anyOf": [*self.forms(full), full]}


def matching(pattern: str) -> Form:
    return {"type": "string", "pattern": f"^({pattern})$"}


def in_any_case(words: Iterable[str], after: str = "") -> Form:
    """Match the words letter by letter, as a JSON Schema pattern takes no flags."""
    return matching(f"({'|'.join(words).lower().translate(_EITHER_CASE)}){after}")


def each_set(*keys: str) -> list[Any]:
    """List the conditions that a key is set, for `anyOf` or `oneOf`."""
    return [{"required": [key], "properties": {key: {"not": {"type": "null"}}}} for key in keys]


TEXT: Form = {"type": ["string", "number"], "minLength": 1}
