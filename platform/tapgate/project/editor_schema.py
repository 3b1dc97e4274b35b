"""Build `tapgate.schema.json` from the settings models."""

from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from tapgate.project.config.file import ProjectOptions

FILE = Path(__file__).with_name("tapgate.schema.json")


def editor_schema() -> JsonSchemaValue:
    schema = ProjectOptions.model_json_schema(schema_generator=_EditorSchemaGenerator)
    # Draft 7 is the one that editors know best.
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "tapgate.yaml", **schema}


class _EditorSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Leave out defaults that a user would write otherwise, such as a timedelta."""
        if isinstance(schema.get("default"), str | int | float):
            return super().default_schema(schema)
        return self.generate_inner(schema["schema"])

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """Refuse unknown keys and take an empty section, as `Section` does."""
        section = super().model_schema(schema) | {"additionalProperties": False}
        del section["title"]
        section.pop("description", None)  # the class's docstring, which is not for users
        if not section.keys() & {"required", "anyOf", "oneOf"}:
            section["type"] = ["object", "null"]
        return section
