"""One sync as several passes over its source: after the server was away, and while it is followed."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tapgate.core.errors import ContractError, SourceUnavailableError, TapgateError
from tapgate.core.report import Observer, RunReport, StreamReport
from tapgate.pipeline.failures import combined
from tapgate.pipeline.reports import add_later_report
from tapgate.sources.base import Following

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0
_UNREACHED_SECONDS = 5  # for a server that has not answered at all, which may be a wrong port


class BackOff:
    """Pauses that double."""

    def __init__(self, stop: threading.Event) -> None:
        self.seconds = _FIRST_PAUSE
        self._stop = stop

    def wait(self) -> bool:
        """Return false if told to stop meanwhile."""
        seconds, self.seconds = self.seconds, min(2 * self.seconds, _LONGEST_PAUSE)
        return not self._stop.wait(seconds)


@dataclass
class Passes:
    """Each pass goes on from the last commit. One report tells of them all."""

    read: Callable[[Collection[str] | None], RunReport]  # makes one pass over those streams, or over all
    observer: Observer
    patience: float  # seconds for which a source may be away
    following: Following | None = None
    _total: RunReport | None = None
    _has_begun: bool = False  # the last pass

    def sync(self, streams: Collection[str] | None) -> RunReport:
        following, told = self.following, set[str]()
        while True:
            began = time.monotonic()
            report = self._until_read(streams)
            if not following:
                return report
            following.done.update(id for id, stream in report.streams.items() if stream.finished or has_failed(stream))
            # Too many bad records fail this run, and a further pass would report only its own.
            is_past_limit = any(stream.failure for stream in report.streams.values())
            if is_past_limit or not (self._has_begun and can_follow_on(report)):
                return report
            following.stuck = {id for id, stream in report.streams.items() if stream.error or not stream.table}
            if not following.goes_on_at(began + following.pass_seconds):
                return report
            for stream in filter(has_failed, report.streams.values()):  # or its cause would show only at the run's end
                if stream.stream not in told:
                    told.add(stream.stream)
                    self.observer.warning(str(stream.error))

    def _until_read(self, streams: Collection[str] | None) -> RunReport:
        stop = self.following.stop if self.following else threading.Event()
        began, back_off, give_up_at = time.monotonic(), BackOff(stop), None
        while True:
            report, error = self._pass(streams)
            away = source_away(report, error)
            if report and report.was_reached and (give_up_at is None or _has_loaded(report)):
                back_off, give_up_at = BackOff(stop), time.monotonic() + self.patience
            deadline = give_up_at or began + min(self.patience, _UNREACHED_SECONDS)
            if self.following:  # whoever follows starts another sync
                deadline = self.following.until
            if away is None or time.monotonic() + back_off.seconds > deadline:
                return self._result(error)
            self.observer.warning(f"Trying again in {back_off.seconds:g} s after this error. {away}")
            if not back_off.wait():
                return self._result(error)
            if report and any(stream.finished for stream in report.streams.values()):
                streams = [id for id, stream in report.streams.items() if not stream.finished] or streams

    def _pass(self, streams: Collection[str] | None) -> tuple[RunReport | None, TapgateError | None]:
        """Give no report where the pass could not begin."""
        self._has_begun = False
        if self.following:
            self.following.is_live = False
        try:
            report = self.read(streams)
        except TapgateError as error:
            if self._total:
                self._total.error = error
            return None, error
        if self._total:
            add_later_report(self._total, report)
            # What has failed in an earlier pass, and was not read again, is still failed.
            earlier = (stream.error for id, stream in self._total.streams.items() if id not in report.streams)
            self._total.error = combined([*filter(None, [report.error, *earlier])], None)
        self._total, self._has_begun = self._total or report, True
        return report, report.error

    def _result(self, error: TapgateError | None) -> RunReport:
        if self._total is None:
            assert error
            raise error
        return self._total


def can_follow_on(report: RunReport) -> bool:
    """Tell whether some streams are still loading, and no contract has said to stop."""
    streams = report.streams.values()
    is_stopped = any(isinstance(stream.error, ContractError) for stream in streams)
    return any(stream.finished for stream in streams) and not is_stopped


def has_failed(stream: StreamReport) -> bool:
    """Tell whether it has failed though its source was there."""
    return stream.error is not None and not isinstance(stream.error, SourceUnavailableError)


def source_away(report: RunReport | None, error: TapgateError | None) -> SourceUnavailableError | None:
    """Find the error that another try may mend, which may be only one stream's."""
    errors = [error, *(stream.error for stream in report.streams.values())] if report else [error]
    return next((error for error in errors if isinstance(error, SourceUnavailableError)), None)


def _has_loaded(report: RunReport) -> bool:
    return any(stream.read for stream in report.streams.values())
