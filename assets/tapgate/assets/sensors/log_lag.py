"""Follow how much log a database keeps for a source."""

from typing import Any

import dagster as dg
import msgspec

from tapgate.assets.keys import catalog_key
from tapgate.assets.sensors.ticks import Tick
from tapgate.core.errors import ConfigError, SourceError

_MEGABYTE = 2**20
_FIRST_ALARM = 1024 * _MEGABYTE


class LogLagCursor(msgspec.Struct, omit_defaults=True):
    observed: int | None = None
    alarm: int = _FIRST_ALARM  # doubles each time it is told


def follow_lag(tick: Tick[Any], seen: LogLagCursor, state: str | None) -> None:
    source = tick.source
    try:
        lag = source.log_lag(tick.watched.destination, state)
    except (ConfigError, SourceError) as error:  # an interrupted sync must still be resumed
        tick.remarks.append(str(error))
        return
    if lag is None:
        return
    told = f"The replication slot of {source.name} keeps {lag / _MEGABYTE:,.1f} MB of log on its server."
    tick.remarks.append(told)
    # Every tick has another figure, and an event for each would bury the others.
    if seen.observed is None or abs(lag - seen.observed) > max(16 * _MEGABYTE, seen.observed // 4):
        seen.observed = lag
        tick.observations.append(dg.AssetObservation(catalog_key(source), told, {"slot_lag_bytes": lag}))
    if lag >= seen.alarm:
        seen.alarm = 2 * lag
        tick.tell(f"{told} Sync it before that disk fills, or drop the slot with `tapgate state reset {source.name}`.")
    elif lag < _FIRST_ALARM:
        seen.alarm = _FIRST_ALARM
