"""Tapgate's own tables in a folder. They gain a few rows at a time, so a small last file is written again with them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.bad_records import BAD_RECORD_ROW
from tapgate.core.load import LIVE_SUFFIX, Load, Tally
from tapgate.destinations import own_tables
from tapgate.destinations.files.encodings import read_file
from tapgate.destinations.files.folder import Folder
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema

_SMALL_FILE_BYTES = 256 * 1024


@dataclass(frozen=True)
class OwnTable:
    name: str
    fields: tuple[t.Field, ...]

    def read(self, folder: Folder, where: pc.Expression, columns: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """Read the matching rows. `columns` must hold those that `where` names."""
        for number in self._numbers(folder):
            yield from self._matching(folder, number, where, columns)

    def newest_first(self, folder: Folder, where: pc.Expression) -> Iterator[dict[str, Any]]:
        for number in reversed(self._numbers(folder)):
            yield from reversed([row for batch in self._matching(folder, number, where) for row in batch.to_pylist()])

    def append(self, folder: Folder, batches: Iterable[pa.RecordBatch]) -> None:
        for last in self._numbers(folder)[-1:]:
            if folder.file(self.name, last).stat().st_size < _SMALL_FILE_BYTES:
                batches = chain(self._taken_out(folder, last), batches)
        folder.add_file(self.name, self.fields, batches)

    def append_row(self, folder: Folder, *values: object) -> None:
        self.append(folder, [pa.record_batch([[value] for value in values], arrow_schema(self.fields))])

    def revise(
        self,
        folder: Folder,
        where: pc.Expression,
        columns: Sequence[str],
        change: Callable[[pa.RecordBatch], pa.RecordBatch],
    ) -> None:
        """Pass every row of the files that hold a match through `change`."""
        numbers = [number for number in self._numbers(folder) if any(self._matching(folder, number, where, columns))]
        if numbers:
            self.append(folder, map(change, chain(*(self._taken_out(folder, number) for number in numbers))))

    def _numbers(self, folder: Folder) -> list[int]:
        entry = folder.manifest.tables.get(self.name)
        if entry and entry.last_file and not folder.is_drafted(self.name) and not folder.has(self.name):
            folder.empty(self.name)  # someone has dropped it
        return list(entry.numbers()) if entry else []

    def _matching(
        self, folder: Folder, number: int, where: pc.Expression, columns: Sequence[str] = ()
    ) -> Iterator[pa.RecordBatch]:
        schema = arrow_schema([field for field in self.fields if not columns or field.name in columns])
        for batch in read_file(folder.file(self.name, number), schema):
            yield from filter(len, pa.table(batch).filter(where).to_batches())

    def _taken_out(self, folder: Folder, number: int) -> Iterator[pa.RecordBatch]:
        path = folder.file(self.name, number)
        folder.remove_file(self.name, number, sum(map(len, read_file(path, arrow_schema(self.fields[:1])))))
        return read_file(path, arrow_schema(self.fields))


BAD_RECORDS = OwnTable("_tapgate_bad_records", BAD_RECORD_ROW.fields)
LOADS = OwnTable("_tapgate_loads", own_tables.FIELDS)
NOTES = OwnTable(
    "_tapgate_notes", t.named_fields(source=t.Text(), topic=t.Text(), noted_at=t.Timestamp(), note=t.Text())
)


def add_load(folder: Folder, load: Load, tallies: dict[str, Tally]) -> None:
    LOADS.append_row(folder, *own_tables.row(load, tallies))


def landed(folder: Folder, load: Load) -> dict[str, Tally] | None:
    rows = LOADS.newest_first(folder, pc.field("load_id") == load.id)
    return next((own_tables.tallies_in(row["streams"]) for row in rows), None)


def trim_loads(folder: Folder, source: str, up_to: int) -> None:
    is_its = pc.field("source") == source
    is_live = pc.ends_with(pc.field("load_id"), LIVE_SUFFIX)
    old = LOADS.newest_first(folder, is_its & is_live & (pc.field("revision") <= up_to))
    if revisions := own_tables.needless((row["revision"], row["run_id"], row["streams"]) for row in old):
        stays = ~(is_its & pc.field("revision").isin(revisions))
        # Every file is written again, so that the rows keep their order.
        LOADS.revise(folder, pc.field("revision") > 0, ["revision"], lambda batch: batch.filter(stays))


def last_run(folder: Folder, source: str, stream: str) -> list[Tally]:
    rows = LOADS.newest_first(folder, pc.field("source") == source)
    return own_tables.last_run(((row["run_id"], row["streams"]) for row in rows), stream)


def add_note(folder: Folder, source: str, topic: str, text: str) -> None:
    NOTES.append_row(folder, source, topic, datetime.now(UTC), text)


def notes(folder: Folder, source: str, topic: str) -> Iterator[str]:
    where = (pc.field("source") == source) & (pc.field("topic") == topic)
    return (row["note"] for row in NOTES.newest_first(folder, where))
