"""A Tapgate project as Dagster definitions."""

from tapgate.assets.definitions import load_definitions

__all__ = ["load_definitions"]
