"""From `partition_by` and `cluster_by` to the columns of a table."""

from collections.abc import Callable

from tapgate.core.capabilities import Capabilities
from tapgate.core.errors import ConfigError
from tapgate.core.layout import layout_of
from tapgate.core.load import OUR_COLUMNS
from tapgate.core.settings import StreamSettings
from tapgate.core.stored import Table
from tapgate.core.table_ops import Partitioning
from tapgate.schema import types as t
from tapgate.schema.evolve import walk

_CLUSTERED = (t.Integer, t.Numeric, t.Boolean, t.Text, t.Date, t.Timestamp)


def partitioning(
    table: Table, settings: StreamSettings, capabilities: Capabilities, warn: Callable[[str], None]
) -> Partitioning | None:
    """Find the columns that the settings name. Return None where nothing is asked for."""
    by = settings.partition_by
    if not (by or settings.cluster_by):
        return None
    if not capabilities.partitions:
        warn("`partition_by` and `cluster_by` mean nothing to this destination, and are ignored")
        return None
    sources = {column: ".".join(path) for path, column, field in walk(table.row) if field.variant is None}
    columns = {sources.get(".".join(place.path)): place.column for place in layout_of(table).places}
    columns |= {column.name: column for column in OUR_COLUMNS}

    def column(setting: str, field: str, kinds: tuple[type[t.Type], ...], off: str) -> str:
        found = columns.get(field)
        if found and isinstance(found.type, kinds):
            return found.name
        cause = f"is {t.describe(found.type)}" if found else f"is no column of {table.name}"
        choices = ", ".join(name for name, choice in columns.items() if name and isinstance(choice.type, kinds))
        raise ConfigError(
            f"Stream {table.stream!r}: `{setting}` cannot take {field}, which {cause}. Give it a type that serves "
            f"under `columns`, set `{setting}: {off}` on the stream, or choose from: {choices}."
        )

    clusters = tuple(column("cluster_by", field, _CLUSTERED, "[]") for field in settings.cluster_by)
    if not by:
        return Partitioning(clusters=clusters)
    kinds = (t.Timestamp,) if by.unit == "hour" else (t.Timestamp, t.Date)
    return Partitioning(column("partition_by", by.field, kinds, "none"), by.unit, clusters)
