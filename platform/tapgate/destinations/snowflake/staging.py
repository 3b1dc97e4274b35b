"""Rows into a temporary table: PUT to a temporary stage, then COPY."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from uuid import uuid4

import pyarrow as pa

from tapgate.core.errors import DestinationError
from tapgate.core.load import Rows
from tapgate.destinations.json_columns import is_json
from tapgate.destinations.snowflake.columns import NO_COLLATION, TEXT, column_type
from tapgate.destinations.snowflake.connection import Connection
from tapgate.destinations.snowflake.names import literal, quoted, upper
from tapgate.destinations.snowflake.parquet import parquet_files
from tapgate.destinations.snowflake.variants import VariantWriter
from tapgate.processes.private_folder import private_folder
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform

# By default COPY makes a null of the text \N, reads times as bare numbers, and skips a file that it thinks it has seen.
_COPY_OPTIONS = (
    "FILE_FORMAT = (TYPE = PARQUET USE_VECTORIZED_SCANNER = TRUE USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE "
    "TRIM_SPACE = FALSE REPLACE_INVALID_CHARACTERS = FALSE NULL_IF = ()) "
    "ON_ERROR = ABORT_STATEMENT FORCE = TRUE PURGE = TRUE"
)


class Staging:
    def __init__(self, connection: Connection, schema: str) -> None:
        self._connection = connection
        self._schema = schema
        self._stage = f"_TAPGATE_STAGE_{uuid4().hex.upper()}"
        self._numbers = count()

    def table_of(self, fields: Sequence[t.Field], rows: Rows, on_quoted: Callable[[str], None]) -> str:
        """`on_quoted` hears of each column in which a number became a string."""
        run, number = self._connection.rows, next(self._numbers)
        if number == 0:
            run(f"USE SCHEMA {self._schema}")
            run(f"CREATE TEMPORARY STAGE {self._stage}")
        table, place = f"_TAPGATE_STAGED_{number}", f"@{self._stage}/{number}/"
        columns = ", ".join(f"{quoted(upper(field.name))} {column_type(field.type)}" for field in fields)
        run(f"CREATE TEMPORARY TABLE {table} ({columns}) {NO_COLLATION}")
        with private_folder() as folder:  # the next run removes a killed one's
            for file in parquet_files(_batches(fields, rows, on_quoted), folder):
                run(f"PUT {literal(f'file://{file.as_posix()}')} {place} AUTO_COMPRESS = FALSE OVERWRITE = TRUE")
        # By position: MATCH_BY_COLUMN_NAME drops what it cannot match, may refuse '', and cannot parse JSON.
        values = ", ".join(_value(f"$1:c{index}", field.type) for index, field in enumerate(fields))
        files = self._connection.records(f"COPY INTO {table} FROM (SELECT {values} FROM {place}) {_COPY_OPTIONS}")
        if (loaded := sum(int(file.get("rows_loaded") or 0) for file in files)) != rows.count:
            raise DestinationError(
                f"Snowflake took {loaded:,} of the {rows.count:,} rows sent to it, so the load was not stored. "
                "Run again; if it happens again, report it."
            )
        return table


def _value(path: str, type_: t.Type) -> str:
    # With 'd', the last of an object's repeated names wins, as it does in a record.
    return f"PARSE_JSON({path}::{TEXT}, 'd')" if is_json(type_) else f"{path}::{column_type(type_)}"


def _batches(fields: Sequence[t.Field], rows: Rows, on_quoted: Callable[[str], None]) -> Iterator[pa.RecordBatch]:
    schema = arrow_schema(fields)
    writers = [VariantWriter(partial(on_quoted, field.name)) if is_json(field.type) else None for field in fields]
    for batch in rows.batches():
        columns = [
            writer.column(values, field.type) if writer else values
            for field, writer, values in zip(fields, writers, conform(batch, schema).columns, strict=True)
        ]
        yield pa.RecordBatch.from_arrays(columns, [f"c{index}" for index in range(len(fields))])
