"""A user's `SchemaRetriever`."""

from pathlib import Path

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.schema_retriever import KafkaMessage, SchemaRetriever
from tapgate.processes.user_code import described, import_instance
from tapgate.schema.values import dump_json
from tapgate.sources.kafka.config import Side
from tapgate.sources.kafka.forms import Undecodable


class OwnRetriever:
    def __init__(self, name: str, folder: Path, where: str) -> None:
        self.name, self._where = name, where
        try:
            found = import_instance("retriever", name, folder)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
        if not isinstance(found, SchemaRetriever):
            raise ConfigError(f"{where}: {name} is no SchemaRetriever. Give it `key_schema` and `value_schema`.")
        self._asks = {"key": found.key_schema, "value": found.value_schema}

    def schema_text(self, side: Side, message: KafkaMessage) -> str | None:
        try:
            schema = self._asks[side](message)
            if isinstance(schema, str) and not schema.isalpha():  # a bare word is one of Avro's primitives
                return schema
            return None if schema is None else dump_json(schema)
        except LookupError as error:
            raise Undecodable(f"has no schema: {self.name} raised {type(error).__name__}") from None
        except (Exception, SystemExit) as error:
            raise SourceError(
                f"{self._where}: {self.name} failed on the {side} at offset {message.offset} of {message.topic}, "
                f"partition {message.partition}: {described(error)}. Mend it, or have it raise "
                "LookupError to keep such a message aside."
            ) from None
