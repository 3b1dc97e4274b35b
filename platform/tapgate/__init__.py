"""Tapgate: Singer taps as Dagster assets, under a data contract."""

from pkgutil import extend_path

# `tapgate.assets` and `tapgate.resources` live in source roots of their own.
__path__ = extend_path(__path__, __name__)

__all__: list[str] = []
