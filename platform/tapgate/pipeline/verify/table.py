"""One stream's rows in one table, as the source gives them and as they are stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tapgate.core.capabilities import Capabilities
from tapgate.core.layout import ColumnPlace
from tapgate.core.load import NO_ROWS, OUR_COLUMNS, SEQUENCE, Load, Rows, TableLoad
from tapgate.core.settings import StreamSettings
from tapgate.core.stored import STREAM, as_seen_by
from tapgate.core.table_ops import KeptKeys
from tapgate.destinations.base import Destination
from tapgate.destinations.changes import TableChanges
from tapgate.destinations.own_tables import discarded_rows, kept_after, kept_of
from tapgate.pipeline.verify.comparison import Differences, unmatched
from tapgate.pipeline.verify.report import SAMPLES, DifferingRow, Kind
from tapgate.pipeline.verify.rows import Compared, Side, key_hashes
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform
from tapgate.schema.jsonschema.nodes import parse_schema
from tapgate.schema.values import excerpt, parse_json
from tapgate.sources.files.config import SOURCE_COLUMNS

_OF_THE_READ = ("time_extracted", "version")  # a field that is SET from these differs from read to read
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class TableRows:
    """The rows of a table and of its child tables, in the columns that a sync would now leave them with."""

    rows: Rows
    children: Mapping[str, Rows]

    @staticmethod
    def stored(part: TableLoad, destination: Destination) -> "TableRows":
        before = part.layout_before
        known = {part.table.name, *(child.name for child in before.children)} if before else set()
        return TableRows._conformed(
            part, lambda name: destination.scan(name, current=True) if name in known else NO_ROWS
        )

    @staticmethod
    def staged(part: TableLoad, like: TableLoad) -> "TableRows":
        return TableRows._conformed(
            like, lambda name: {part.table.name: part.rows, **part.child_rows}.get(name, NO_ROWS)
        )

    @staticmethod
    def _conformed(part: TableLoad, rows_of: Callable[[str], Rows]) -> "TableRows":
        def conformed(name: str, columns: Sequence[t.Field]) -> Rows:
            return _joined([rows_of(name)], arrow_schema((*columns, *OUR_COLUMNS)))

        children = {child.name: conformed(child.name, child.columns) for child in part.layout.children}
        return TableRows(conformed(part.table.name, part.layout.columns), children)


def _joined(parts: Sequence[Rows], schema: pa.Schema) -> Rows:
    count = sum(rows.count for rows in parts)
    return Rows(schema, count, lambda: (conform(batch, schema) for rows in parts for batch in rows.batches()))


class TableComparison:
    def __init__(
        self,
        stream: str,
        settings: StreamSettings,
        part: TableLoad,
        changes: TableChanges,
        stored: TableRows,
        capabilities: Capabilities,
    ) -> None:
        self.stream = stream
        self.settings = settings
        self.part = part
        self.keys = changes.keys
        # An appended table keeps earlier rows on purpose, so it need only hold the source's.
        self.appends = settings.write == "append"
        own = stream if part.is_routed else None
        self.stored = Side.live(stored.rows, stored.children, own)
        self._changes = changes
        self.capabilities = capabilities
        expected = TableRows(part.rows if self.appends else changes.inserts(), part.child_rows)
        if changes.patches and settings.missing_fields == "keep" and not self.appends:
            expected = self._with_stored_values()
        self.expected = Side.live(expected.rows, expected.children, own)

    def _with_stored_values(self) -> TableRows:
        """Give the source's rows with the stored values of the fields that they lack, as a merge would leave them."""
        part, stored = self.part, self.stored
        patched = key_hashes(self._changes.patch_rows().batches(), self.keys)
        met = stored.among(np.isin(key_hashes(stored.batches(), self.keys), patched))
        children = {name: _joined([rows, stored.children[name]], rows.schema) for name, rows in part.child_rows.items()}
        return TableRows(TableChanges(part, 0, met.batches()).inserts(), children)

    @cached_property
    def compared(self) -> Compared:
        columns = [place.column for place in self.part.layout.places if self._is_compared(place)]
        return Compared(columns, self.part.layout.children, self.capabilities.null_lists)

    def _is_compared(self, place: ColumnPlace) -> bool:
        source = next(field.source for field in self.part.table.row.fields if field.name == place.path[0])
        if place.column in self.keys or source in SOURCE_COLUMNS:
            return True
        if source.startswith("_sdc_") or any(
            transform.field == source and transform.origin in _OF_THE_READ for transform in self.settings.transforms
        ):
            return False
        # A column outlives its field, and the source has nothing to say of its old values.
        name = place.column.name
        return source in self._declared or any(rows[name].null_count < len(rows) for rows in self.expected.batches())

    @cached_property
    def _declared(self) -> set[str]:
        table = as_seen_by(self.stream, self.part.table) if self.part.is_routed else self.part.table
        parts = (part for text in table.rules[-1:] for part in parse_schema(parse_json(text)).root.parts())
        return {name for part in parts for name in part.properties}

    def differences(self, load: Load) -> Differences:
        """Compare the two sides. A key whose record the contract refuses may keep its earlier row."""
        expected, stored = self.expected, self.stored
        if self.compared.names:
            expected, stored = unmatched(expected, stored, self.compared)
        if self.appends:
            return Differences(expected, stored.first(0), ())
        found = Differences(expected, stored, self.keys)
        if not (self.keys and stored.count):
            return found
        discarded = discarded_rows(load)
        kept_keys = self._changes.kept_keys(kept_of(self.part, kept_after((), discarded)), KeptKeys(since=0))
        return found.without_keys(key_hashes(iter(kept_keys.to_batches()), self.keys), self.keys)

    def samples(self, found: Differences) -> Iterator[DifferingRow]:
        sides: dict[Kind, Side] = {"missing": found.missing, "extra": found.extra}
        for kind, side in sides.items():
            for batch in side.first(SAMPLES).batches():
                yield from (DifferingRow(kind, self._named(row, kind)) for row in batch.to_pylist())
        for batch, columns in found.differing_columns(SAMPLES, self.compared):
            yield DifferingRow("different", self._named(batch.to_pylist()[0], "different"), columns)

    def _named(self, row: dict[str, Any], kind: Kind) -> str:
        names = [column.name for column in self.keys or self.compared.columns if column.name != STREAM]
        if not self.keys and kind == "extra" and self.settings.hides_values:
            names = [SEQUENCE]  # the row may be from before a mask
        return excerpt({name: _as_json(row[name]) for name in names}, _SHOWN_CHARACTERS)


def _as_json(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
