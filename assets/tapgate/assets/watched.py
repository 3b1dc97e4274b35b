"""A source's destination as sensors, schedules and discoveries read it, which is also while the project idles.

A metered warehouse is queried only when its metadata shows a change. Until then, the last answer is taken from
Dagster's storage, which every process and machine of a deployment shares.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar, cast

import dagster as dg
import msgspec

from tapgate.core.report import Observer
from tapgate.core.stored import StoredSource
from tapgate.destinations.base import Destination
from tapgate.destinations.sql.destination import Marks, Metered
from tapgate.project.source import Source

T = TypeVar("T")
Context = dg.SensorEvaluationContext | dg.ScheduleEvaluationContext | dg.AssetExecutionContext

_RUN_ENDS = (dg.DagsterEventType.RUN_SUCCESS, dg.DagsterEventType.RUN_FAILURE, dg.DagsterEventType.RUN_CANCELED)


class Progress(msgspec.Struct):
    revision: int
    unfinished: bool
    positions: str | None  # the state of a database or of Kafka; never a tap's, which may hold its tokens


class _MetadataCheck(msgspec.Struct):
    at: float
    marks: Marks


class _CachedAnswer(msgspec.Struct):
    holds_for: str
    value: msgspec.Raw


class WatchedDestination:
    """Lives for one tick or one discovery. A sensor gives `tick_time`, and so takes marks that are a little old."""

    def __init__(
        self,
        source: Source,
        context: Context,
        wait_seconds: float,
        observer: Observer | None = None,
        tick_time: float | None = None,
    ) -> None:
        self._source = source
        self._context = context
        self._tick_time = tick_time
        self._destination = source.store.open(source.dataset, observer, wait_seconds)
        # The state and notes of a Singer target are in its companion.
        keeper = self._destination
        if source.store.target:
            keeper = replace(source.store, target=None).open(source.dataset, observer, wait_seconds)
        self._warehouse = keeper if isinstance(keeper, Metered) else None
        self._marks: Marks | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._destination, name)

    @property
    def destination(self) -> Destination:
        """Return the destination, with `notes` and `add_note` as they are here."""
        return cast(Destination, self)

    @cached_property
    def stored(self) -> StoredSource:
        """Return all that is stored of the source. This costs a query."""
        if self._warehouse is None:
            return self._destination.read_source(self._source.name)
        mark = self._current_marks(self._warehouse).state  # first, so that a commit in between is not missed
        stored = self._destination.read_source(self._source.name)
        self._remember("progress", mark, self._progress_of(stored))
        return stored

    def progress(self) -> Progress:
        known = self._warehouse and self._recall("progress", self._current_marks(self._warehouse).state, Progress)
        return known or self._progress_of(self.stored)

    def notes(self, source: str, topic: str, newest: int = 1) -> list[str]:
        if self._warehouse is None:
            return self._destination.notes(source, topic, newest)
        mark = self._current_marks(self._warehouse).notes
        known = self._recall(f"notes/{topic}/{newest}", mark, list[str])
        if known is not None:
            return known
        # All that was ever asked for is read while the warehouse is awake, or the next discovery would wake it again.
        asked = {(topic, newest), *(self._recall("notes", "", list[tuple[str, int]]) or ())}
        answers = {question: self._destination.notes(source, *question) for question in asked}
        for (its_topic, count), notes in answers.items():
            self._remember(f"notes/{its_topic}/{count}", mark, notes)
        self._remember("notes", "", sorted(asked))
        return answers[topic, newest]

    def add_note(self, source: str, topic: str, text: str) -> None:
        self._destination.add_note(source, topic, text)
        if self._warehouse:
            self._marks = None
            self.notes(source, topic)

    def _progress_of(self, stored: StoredSource) -> Progress:
        is_ours = self._source.options.database or self._source.options.kafka
        return Progress(stored.revision, stored.facts.unfinished, stored.state if is_ours else None)

    def _current_marks(self, warehouse: Metered) -> Marks:
        if self._marks is None:
            self._marks = self._look(warehouse)
        return self._marks

    def _look(self, warehouse: Metered) -> Marks:
        if self._tick_time is None or not warehouse.marks_seconds:
            return warehouse.marks()
        instance = self._context.instance
        ends = (instance.fetch_run_status_changes(kind, limit=1).records for kind in _RUN_ENDS)
        last_end = str(max((records[0].storage_id for records in ends if records), default=0))
        last = self._recall("marks", last_end, _MetadataCheck)
        if last and 0 <= self._tick_time - last.at < warehouse.marks_seconds and not self._source.is_syncing():
            return last.marks
        marks = warehouse.marks()
        self._remember("marks", last_end, _MetadataCheck(self._tick_time, marks))
        return marks

    def _recall(self, question: str, mark: str, kind: type[T]) -> T | None:
        key = self._key(question)
        text = self._context.instance.daemon_cursor_storage.get_cursor_values({key}).get(key)
        if text is None:
            return None
        answer = msgspec.json.decode(text, type=_CachedAnswer)
        return msgspec.json.decode(answer.value, type=kind) if answer.holds_for == self._placed(mark) else None

    def _remember(self, question: str, mark: str, value: object) -> None:
        text = msgspec.json.encode(_CachedAnswer(self._placed(mark), msgspec.Raw(msgspec.json.encode(value)))).decode()
        self._context.instance.daemon_cursor_storage.set_cursor_values({self._key(question): text})

    def _key(self, question: str) -> str:
        return f"tapgate/{self._source.name}/{question}"

    def _placed(self, mark: str) -> str:
        return f"{self._destination.label} {self._destination.dataset} {mark}"
