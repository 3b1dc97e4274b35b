"""Check a document against a model, in errors that give the line and never the value."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from tapgate.core.errors import ConfigError
from tapgate.core.user_input import did_you_mean
from tapgate.project.config.document import Document
from tapgate.project.config.setting_types import TEXT
from tapgate.schema.values import Number, printable

_EXPECTED = {
    "missing": "is required. Add it",
    "model_type": "must be a mapping of keys to values",
    "dict_type": "must be a mapping of keys to values",
    "list_type": "must be a list, such as [a, b]",
    "string_type": "must be text. Put quotes around it",
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
}


def as_written(given: Any) -> Any:
    """Take a name such as `2024`, or a version such as `3.10`, as text even without quotes."""
    return str(given) if type(given) in (int, Number) else given


Text = Annotated[str, BeforeValidator(as_written), Field(min_length=1), WithJsonSchema(TEXT)]


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the sentence that follows "there is no such thing"."""
    valid = list(choices)
    return f"{did_you_mean(word, valid, 0.5)}Choose from: {', '.join(valid)}."


def key_error(key: str, message: str) -> PydanticCustomError:
    """Make an error that a model raises about one of its keys, so that it gets that key's line."""
    return PydanticCustomError("key", "{message}", {"key": printable(key), "message": printable(message)})


class Section(BaseModel):
    """A mapping with fixed keys."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True, hide_input_in_errors=True)

    @classmethod
    def spelt_out(cls, given: Any) -> Any:
        """Turn the section's short forms into its mapping."""
        return given

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        given = {} if given is None else cls.spelt_out(given)
        if not isinstance(given, dict):
            return given
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in keys:
                raise key_error(key, f"unknown key. {nearest(key, keys)}")
        return given


SectionT = TypeVar("SectionT", bound=Section)


def validate(model: type[SectionT], document: Document) -> SectionT:
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        problems = [_describe(details, document) for details in error.errors(include_input=False)]
    raise ConfigError("\n".join(problems))


def _describe(problem: ErrorDetails, document: Document) -> str:
    place = tuple(part for part in problem["loc"] if part != "[key]")
    if problem["type"] == "key":
        place = (*place, problem["ctx"]["key"])
    message = problem["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    message = _EXPECTED.get(problem["type"], message)
    return f"{document.where(place)}: {message.removesuffix('.')}."
