"""A query's rows as Arrow."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing

import pyarrow as pa
from pyarrow import csv

from tapgate.core.errors import ConfigError, SourceError
from tapgate.formats.arrow_records import json_values
from tapgate.schema.values import is_unicode
from tapgate.sources.database.base import FollowedStream, SourceColumn, TableName
from tapgate.sources.database.postgres.connection import PgConnection, quoted
from tapgate.sources.database.values import json_column

_BATCH_BYTES = 4 * 2**20
_LINES = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)


def read_rows(
    connection: PgConnection, table: TableName, columns: Sequence[SourceColumn], sources: Sequence[str]
) -> Generator[pa.RecordBatch]:
    """Read those columns of the table from each source, which is a query from its FROM on."""
    names = [column.name for column in columns]
    with closing(read_texts(connection, table, names, sources)) as batches:
        for texts in batches:
            yield pa.record_batch([column.to_arrow(cells) for column, cells in zip(columns, texts, strict=True)], names)


def read_texts(
    connection: PgConnection, table: TableName, names: Sequence[str], sources: Sequence[str]
) -> Generator[list[pa.Array]]:
    """Give batches of the columns' values, as the server prints them."""
    if not names:
        raise ConfigError(f"Every column of {table} is excluded. Keep one, or deselect the stream.")
    for source in sources:
        yield from read_printed(connection, table, len(names), f"SELECT {', '.join(map(quoted, names))} {source}")


def read_printed(connection: PgConnection, table: TableName, width: int, query: str) -> Generator[list[pa.Array]]:
    """Give batches of the query's `width` columns."""
    numbers = [str(number) for number in range(width)]
    header = f"{','.join(numbers)}\n".encode()  # or Arrow would drop a byte order mark that starts the first value
    with closing(connection.copy(query, _BATCH_BYTES, str(table), header)) as copy:
        for rows in copy:
            try:
                texts = _texts(rows, numbers)
            except pa.ArrowInvalid:  # its message would quote the row
                raise SourceError(f"{table} has a row too large to read. `exclude` its largest column.") from None
            yield texts


def with_keys(connection: PgConnection, follow: FollowedStream, keys: Sequence[pa.Array]) -> str:
    """Give the source of the rows that have those keys, which are columns of printed values."""
    types = {column.name: column.sql_type for column in follow.columns}
    names = ", ".join(map(quoted, follow.keys))
    typed = ", ".join(f"given.{quoted(name)}::{types[name]}" for name in follow.keys)
    given = f"unnest({', '.join(text_array(connection, key) for key in keys)}) given ({names})"
    return f"FROM {quoted(*follow.table.name)} WHERE ({names}) IN (SELECT {typed} FROM {given})"


def text_array(connection: PgConnection, cells: pa.Array) -> str:
    texts = [cell if cell is None else cell.decode(errors="replace") for cell in cells.to_pylist()]
    return f"{connection.literal(texts)}::text[]"


def with_stray_bytes(to_arrow: Callable[[pa.Array], pa.Array], texts: pa.Array) -> pa.Array:
    """Convert texts that may not be UTF-8. A JSON escape carries each stray byte to the contract, which refuses it."""
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        cells = texts.view(pa.binary()).to_pylist()
        decoded = [cell if cell is None else cell.decode(errors="surrogateescape") for cell in cells]
        strays = {row: text for row, text in enumerate(decoded) if text and not is_unicode(text)}
        others = pa.array([None if row in strays else text for row, text in enumerate(decoded)], pa.string())
        return json_column([strays.get(row, value) for row, value in enumerate(json_values(to_arrow(others)))])
    return to_arrow(texts)


def _texts(data: bytearray, names: Sequence[str]) -> list[pa.Array]:
    as_text = csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
        check_utf8=False,  # the server has, or `with_stray_bytes` will
    )
    whole = csv.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = csv.read_csv(pa.BufferReader(data), whole, _LINES, as_text)
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
