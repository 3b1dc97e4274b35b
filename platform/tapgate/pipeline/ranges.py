"""`--range`: making part of a table equal to its source."""

from dataclasses import replace

from tapgate.contracts.context import StreamPlan
from tapgate.core.errors import ConfigError
from tapgate.core.scopes import Range
from tapgate.core.settings import Kind
from tapgate.core.stored import SyncedRange, Table
from tapgate.destinations.base import Destination
from tapgate.pipeline.plan import SelectedStreams
from tapgate.schema import types as t
from tapgate.schema.scalars import MISFIT, reader_for
from tapgate.transforms.routes import Route


def for_range(selected_streams: SelectedStreams, within: Range, destination: Destination) -> SelectedStreams:
    if len(selected_streams.plans) != 1 or selected_streams.full_refresh:
        raise ConfigError("A range is of one stream, and no full refresh. Name the stream, as SOURCE/STREAM.")
    if not (destination.capabilities.merges and destination.capabilities.holds_rows):
        raise ConfigError(f"{destination.label} cannot change some of a table's rows. Sync with --full-refresh.")
    (plan,) = selected_streams.plans.values()
    if Route(plan.id, plan.settings.route).is_by_record:
        raise ConfigError(f"{plan.id} is routed by record, so a range has no one table. Sync with --full-refresh.")
    ranged = replace(plan, settings=plan.settings.adding(), range=_as_stored(within, plan))
    return replace(selected_streams, plans={plan.id: ranged})


def _as_stored(within: Range, plan: StreamPlan) -> Range:
    for transform in plan.settings.transforms:
        if transform.field == within.field and transform.kind is Kind.RENAME and not transform.when:
            within = replace(within, field=transform.to)
        elif within.field in (transform.field, transform.to):
            raise ConfigError(
                f"{transform.kind} changes `{within.field}`, so its range is not known. Choose another column."
            )
    return within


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
