"""What the sensors' ticks share: a cursor, a short wait for the destination, and events to tell of."""

import html
import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

import dagster as dg
import msgspec

from tapgate.assets.watched import WatchedDestination
from tapgate.core.errors import ConfigError, DestinationBusyError, TapgateError
from tapgate.project.config.environment import Environment
from tapgate.project.source import Source
from tapgate.schema.values import printable

TICK_SECONDS = 30
_WAIT_SECONDS = 1
_SENDING_SECONDS = 5
_MESSAGE_CHARACTERS = 3_500  # Slack splits longer ones


_TIMEOUT_SECONDS = 5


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


# Post a message in the format of Slack's incoming webhooks.


def notify(source: Source, text: str) -> None:
    """Post a message. Raise `TapgateError` in words that hold no part of the URL."""
    where = source.where("notify")
    url = Environment(source.folder).fill(source.options.notify, where).strip()
    if not url.lower().startswith(("https://", "http://")):
        raise ConfigError(f"{where}: is not a URL. Give the webhook's address, which starts with https://.")
    # Slack reads mentions and links between < and > even when `mrkdwn` is off.
    message = {"text": html.escape(text, quote=False), "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
    try:
        request = urllib.request.Request(url, json.dumps(message).encode(), {"Content-Type": "application/json"})
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        raise TapgateError(f"{where}: the webhook answered with status {error.code}. Check its URL.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = type(getattr(error, "reason", error)).__name__  # its message may quote the URL
        raise TapgateError(f"{where}: the webhook cannot be reached ({cause}). Check its URL.") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and so report success for a message that it dropped."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None
