"""Dagster IO managers."""

from tapgate.resources.duckdb import DuckDBIOManager

__all__ = ["DuckDBIOManager"]
