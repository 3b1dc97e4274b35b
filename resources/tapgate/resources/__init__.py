"""Dagster IO managers."""

from tapgate.resources.io_managers import (
    BigQueryIOManager,
    DuckDBIOManager,
    FilesIOManager,
    PostgresIOManager,
    SnowflakeIOManager,
)

__all__ = ["BigQueryIOManager", "DuckDBIOManager", "FilesIOManager", "PostgresIOManager", "SnowflakeIOManager"]
