"""What the sensors' ticks share: a cursor, a short wait for the destination, and events to tell of."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

import dagster as dg
import msgspec

from tapgate.assets.watched import WatchedDestination
from tapgate.core.errors import DestinationBusyError, TapgateError
from tapgate.project.source import Source
from tapgate.project.webhook import notify
from tapgate.schema.values import printable

TICK_SECONDS = 30
_WAIT_SECONDS = 1
_SENDING_SECONDS = 5
_MESSAGE_CHARACTERS = 3_500  # Slack splits longer ones


class SensorCursor(msgspec.Struct, kw_only=True, omit_defaults=True):
    unsent: list[str] = []


CursorT = TypeVar("CursorT", bound=SensorCursor)


@dataclass
class Tick(Generic[CursorT]):
    source: Source
    context: dg.SensorEvaluationContext
    cursor: CursorT
    now: float
    runs: list[dg.RunRequest] = field(default_factory=list)
    observations: list[dg.AssetObservation] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # why nothing was requested

    @cached_property
    def watched(self) -> WatchedDestination:
        return WatchedDestination(self.source, self.context, _WAIT_SECONDS, tick_time=self.now)

    def tell(self, event: str) -> None:
        event = printable(event)
        self.context.log.warning(event)
        if len(event) > _MESSAGE_CHARACTERS:
            event = f"{event[: _MESSAGE_CHARACTERS - 500]} [...] {event[-490:]}"  # the end holds the next step
        if self.source.options.notify:
            self.cursor.unsent.append(event)


def now() -> float:
    return time.time()


def evaluate(
    source: Source,
    context: dg.SensorEvaluationContext,
    cursor_type: type[CursorT],
    *steps: Callable[[Tick[CursorT]], None],
) -> dg.SensorResult:
    """Take the steps of one tick.

    A step reads before it changes the cursor, so that one which fails is simply taken again by the next tick.
    """
    try:
        cursor = msgspec.json.decode(context.cursor or "{}", type=cursor_type)
    except msgspec.DecodeError:  # the UI lets users edit it
        cursor = cursor_type()
    tick = Tick(source, context, cursor, now())
    for step in (*steps, _send):
        try:
            step(tick)
        except DestinationBusyError:
            tick.remarks.append("The destination is busy. The next tick will try again.")
        except TapgateError as error:
            tick.remarks.append(str(error))
            context.log.warning(str(error))
    return dg.SensorResult(
        run_requests=tick.runs,
        skip_reason=None if tick.runs else " ".join(dict.fromkeys(tick.remarks)) or "Nothing new.",
        asset_events=[*tick.observations],
        cursor=msgspec.json.encode(cursor).decode(),
    )


def _send(tick: Tick[CursorT]) -> None:
    """Post the unsent events. An event leaves the cursor only once the webhook has taken it."""
    unsent, deadline = tick.cursor.unsent, time.monotonic() + _SENDING_SECONDS
    while unsent and tick.source.options.notify and time.monotonic() < deadline:
        try:
            notify(tick.source, unsent[0])
        except TapgateError as error:
            raise TapgateError(f"{error} Events kept for the next tick: {len(unsent):,}.") from None
        del unsent[0]
