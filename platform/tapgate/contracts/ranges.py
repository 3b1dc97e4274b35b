"""A range in terms of a table's column."""

from tapgate.core.errors import ConfigError
from tapgate.core.ranges import Range
from tapgate.core.stored import SyncedRange, Table
from tapgate.schema import types as t
from tapgate.schema.scalars import MISFIT, reader_for


def stored_range(within: Range, table: Table, since: int) -> SyncedRange:
    field = table.row.base_fields().get(within.field)
    # Text is left out, as the source and the destination may sort it differently.
    if not field or not isinstance(field.type, t.Integer | t.Numeric | t.Double | t.Date | t.Timestamp):
        raise ConfigError(
            f"The table {table.name} has no number, date or timestamp column for `{within.field}`. "
            "Give the range of such a column, by its name at the source."
        )
    for end in filter(None, (within.low, within.high)):
        if reader_for(field.type, cast=True)(end) is MISFIT:
            raise ConfigError(f"{end!r} is no value of the {t.describe(field.type)} column {field.name}. Correct it.")
    return SyncedRange(field.name, within.low, within.high, since)
