"""A Parquet file as columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from tapgate.formats.arrow_records import json_schema_of, json_values, plain_columns
from tapgate.formats.text import RowColumns, UnreadableFile

_BATCH_ROWS = 32_768


def open_parquet(data: IO[bytes] | pa.NativeFile) -> pyarrow.parquet.ParquetFile:
    # As nanoseconds, Spark's 9999-12-31 would wrap round to another date.
    return pyarrow.parquet.ParquetFile(data, coerce_int96_timestamp_unit="us")


class ParquetFile:
    """Raises `UnreadableFile`, maybe after some rows."""

    def __init__(self, data: IO[bytes]) -> None:
        with _reading():
            self._file = open_parquet(data)
            columns = self._file.schema_arrow
        if repeated := [name for name in columns.names if columns.names.count(name) > 1]:
            raise UnreadableFile(f"two of its columns are named `{repeated[0]}`. Write it again with distinct names")
        self.schema: dict[str, Any] = json_schema_of(columns)

    def records_within(self, size: int) -> int:
        """Count none: only the footer that ends a file says where its records are."""
        return 0

    def parts(self) -> Iterator[RowColumns]:
        number = 1
        with _reading():
            for batch in self._file.iter_batches(_BATCH_ROWS, use_threads=False):
                checked = pa.record_batch(list(map(_checked, batch.columns)), batch.schema.names)
                yield RowColumns.numbered(number, plain_columns(checked))
                number += len(batch)


def _checked(column: pa.Array) -> pa.Array:
    """Raise here what would else be raised in the middle of a load."""
    column.validate(full=True)
    if pa.types.is_nested(column.type) and any(word in str(column.type) for word in ("date32", "date64", "timestamp[")):
        json_values(column)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UnreadableFile(f"it cannot be read as Parquet ({cause}). Copy or write the file again") from None
