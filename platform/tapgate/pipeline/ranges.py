"""`--range`: making part of a table equal to its source."""

from dataclasses import replace

from tapgate.contracts.shape import StreamPlan
from tapgate.core.errors import ConfigError
from tapgate.core.ranges import Range
from tapgate.core.transforms import Kind
from tapgate.destinations.base import Destination
from tapgate.pipeline.plan import SelectedStreams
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
    for each in plan.settings.transforms:
        if each.field == within.field and each.kind is Kind.RENAME and not each.when:
            within = replace(within, field=each.to)
        elif within.field in (each.field, each.to):
            raise ConfigError(
                f"{each.kind} changes `{within.field}`, so its range is not known. Choose another column."
            )
    return within
