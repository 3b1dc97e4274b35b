"""Tapgate: Singer taps as Dagster assets, under a data contract."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# `tapgate.assets` and `tapgate.resources` live in source roots of their own.
__path__ = extend_path(__path__, __name__)

__all__ = [
    "KafkaMessage",
    "RoutedRecord",
    "SchemaRetriever",
    "TableRouter",
    "TapgateError",
    "convert_files",
    "convert_schema",
    "read_records",
]

if TYPE_CHECKING:
    from tapgate.convert.conversion import convert_files, read_records
    from tapgate.convert.schema_files import convert_schema
    from tapgate.core.errors import TapgateError
    from tapgate.core.schema_retriever import KafkaMessage, SchemaRetriever
    from tapgate.core.settings import RoutedRecord, TableRouter
else:
    _HOMES = {
        "KafkaMessage": "core.schema_retriever",
        "RoutedRecord": "core.settings",
        "SchemaRetriever": "core.schema_retriever",
        "TableRouter": "core.settings",
        "TapgateError": "core.errors",
        "convert_files": "convert.conversion",
        "convert_schema": "convert.schema_files",
        "read_records": "convert.conversion",
    }

    def __getattr__(name: str) -> Any:
        """Imports on first use, as every command imports this package."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
