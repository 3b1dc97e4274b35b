"""One table's part of a load as Singer messages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.load import DELETED_AT, EXTRACTED_AT, LOAD_ID, OUR_COLUMNS, SEQUENCE, VERSION, TableLoad
from tapgate.destinations.changes import CHANGE, TableChanges
from tapgate.destinations.singer_target.records import json_values, schema_message
from tapgate.destinations.singer_target.versions import VersionPlan
from tapgate.schema import types as t
from tapgate.schema.values import encode_json

_IN_RECORDS = tuple(field for field in OUR_COLUMNS if field.name in (DELETED_AT, SEQUENCE, LOAD_ID))
_ROWS_A_BLOCK = 2048


class TableMessages:
    """Of a merged stream only the last change of each key is sent, so the target's order of work does not matter."""

    def __init__(self, load_id: str, part: TableLoad, changes: TableChanges, plan: VersionPlan) -> None:
        self.has_unversioned = False  # known once the blocks are read
        self._load_id = load_id
        self._part = part
        self._changes = changes
        self._plan = plan

    def blocks(self, warn: Callable[[str], None]) -> Iterator[bytes]:
        part, layout = self._part, self._part.layout
        links: dict[str, list[pa.Array]] = {place.column.name: [] for place in layout.links}

        def parents() -> Iterator[pa.RecordBatch]:
            for batch in self._changes.rows().batches():
                for name, found in links.items():
                    found.append(batch[name])
                for message in self._doubts(batch):
                    warn(message)
                yield batch

        keys = part.table.key_columns if part.merge else []
        if part.rekeys and any(batch[key].null_count for batch in part.rows.batches() for key in keys):
            keys = []  # a target would refuse the rows from before the keys that lack one, or take them for one row
        yield from self._stream(part.table.name, layout.columns, keys, parents())
        for child in layout.children:
            rows, live = part.child_rows.get(child.name), pa.chunked_array(links[child.link], pa.int64())
            batches = rows.batches() if rows else iter(())
            if self._changes.count < part.rows.count:
                batches = _brought_by(live, batches)
            child_keys = [*(key.column.name for key in child.keys), *child.positions] if keys else []
            yield from self._stream(child.name, child.columns, child_keys, batches)

    def _doubts(self, batch: pa.RecordBatch) -> Iterator[str]:
        """Yield a warning for each thing that Singer has no way to ask of a target."""
        part = self._part
        if batch[DELETED_AT].null_count < len(batch):
            yield f"deletes are sent as records with {DELETED_AT}, and the target decides what becomes of the row"
        if self._changes.patches and part.merge and part.merge.keeps_missing:
            yield (
                "records are sent without their missing fields, and most targets then store null, "
                "whatever `missing_fields: keep` says"
            )
        if part.merge and part.layout.children and not part.is_swapped:
            yield (
                "a target cannot be told to remove child rows. The current ones are those whose "
                f"{SEQUENCE} is in their parent's _tapgate_list column"
            )
        if part.rekeys:
            yield "it now has keys, but the target's table was made without any and may hold a key several times"

    def _stream(
        self, name: str, columns: Sequence[t.Field], keys: Sequence[str], batches: Iterable[pa.RecordBatch]
    ) -> Iterator[bytes]:
        fields = (*columns, *_IN_RECORDS)
        yield schema_message(name, fields, keys)
        for batch in batches:
            batch = batch.append_column(LOAD_ID, pa.repeat(self._load_id, len(batch)))
            for start in range(0, len(batch), _ROWS_A_BLOCK):
                messages = self._records(name, fields, batch.slice(start, _ROWS_A_BLOCK))
                yield b"\n".join(map(encode_json, messages)) + b"\n"
        if self._plan.activate is not None:
            yield encode_json({"type": "ACTIVATE_VERSION", "stream": name, "version": self._plan.activate}) + b"\n"

    def _records(self, stream: str, fields: Sequence[t.Field], batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
        names = [field.name for field in fields]
        rows = zip(*(json_values(batch[field.name], field.type) for field in fields), strict=True)
        marks = batch[CHANGE].to_pylist() if CHANGE in batch.schema.names else repeat(None, len(batch))
        times = json_values(batch[EXTRACTED_AT], t.Timestamp())
        for row, mark, time, own in zip(rows, marks, times, batch[VERSION].to_pylist(), strict=True):
            record = dict(zip(names, row, strict=True))
            for name in self._changes.unset(mark or ""):
                del record[name]
            message: dict[str, Any] = {"type": "RECORD", "stream": stream, "record": record}
            if (version := self._plan.version(own, record[SEQUENCE])) is not None:
                message["version"] = version
            self.has_unversioned |= version is None
            yield message | {"time_extracted": time} if time else message


def _brought_by(records: pa.ChunkedArray, children: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.filter(pc.is_in(batch[SEQUENCE], records)) for batch in children)
