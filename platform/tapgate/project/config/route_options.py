"""The `route` setting as users write it."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tapgate.core.settings import Rule
from tapgate.processes.user_code import OBJECT_NAME
from tapgate.project.config.editor_forms import ShortForms
from tapgate.project.config.validation import Section, Text, key_error

_FIELD = re.compile(r"\{([^{}]+)\}")


class RuleOptions(Section):
    match: Text | None = Field(
        default=None, description="A regular expression on the stream's whole name. Default: every stream."
    )
    table: Text | None = Field(
        default=None,
        description="The table's name, in which `\\1` is a group of `match` and `{field}` a field's value.",
    )
    python: Text | None = Field(
        default=None, description="In place of `table`: a router of your own, as `module:object`."
    )

    @model_validator(mode="after")
    def _gives_a_table(self) -> Self:
        if (self.table is None) == (self.python is None):
            raise key_error("table" if self.table else "match", "needs either `table` or `python`, and not both.")
        if self.python and not OBJECT_NAME.fullmatch(self.python):
            raise key_error("python", 'must be "module:object", such as "routers:by_kind" for routers.py.')
        try:
            pattern = re.compile(self.match or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise key_error("match", f"is not a regular expression: {error}. Correct it.") from None
        if any(field != field.strip() for field in _FIELD.findall(self.table or "")):
            raise key_error("table", "has a space inside a field's braces. Write a field as {kind}.")
        for text in _FIELD.split(self.table or "")[::2]:
            if "{" in text or "}" in text:
                raise key_error("table", "has a brace with no field in it. Write a field as {kind}.")
            if not text.isprintable():
                raise key_error("table", r"holds a control character. Put \1 in single quotes.")
            try:
                pattern.sub(text, "")
            except (re.error, IndexError) as error:
                raise key_error("table", f"does not fit `match`: {error}. Correct one of them.") from None
        return self

    def resolved(self) -> Rule:
        pieces = tuple(_FIELD.split(self.table)) if self.table else ()
        return Rule(re.compile(self.match) if self.match else None, pieces, self.python)


def _listed(given: Any) -> Any:
    if given == "none":
        return []
    if isinstance(given, str):
        raise ValueError("must be a rule such as {table: NAME}, a list of rules, or `none`")
    return [given] if isinstance(given, dict) else given


RouteOptions = Annotated[
    list[RuleOptions], BeforeValidator(_listed), ShortForms(lambda rules: [{"enum": ["none"]}, rules["items"]])
]
