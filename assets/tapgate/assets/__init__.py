"""A Tapgate project as Dagster definitions."""

from tapgate.assets.checks.streams import contract_check
from tapgate.assets.component import TapgateComponent
from tapgate.assets.definitions import load_definitions

__all__ = ["TapgateComponent", "contract_check", "load_definitions"]
