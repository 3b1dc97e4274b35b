"""One data file, in the format that its name ends with."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from tapgate.core.errors import DestinationError
from tapgate.formats.avro.container import read_avro, write_avro
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, arrow_type, conform, grouped
from tapgate.schema.avro.to_avro import avro_schema

FORMATS = ("parquet", "avro")
_GROUP_BYTES = 32 * 2**20
_ROWS_A_BATCH = 8192


def write_file(
    path: Path,
    table: str,
    fields: Sequence[t.Field],
    batches: Iterable[pa.RecordBatch],
    required: Collection[t.FieldPath] = (),
) -> None:
    """Write one file. `required` paths start with a column's name, as flattened columns may share a source name."""
    row, schema = t.Struct(tuple(replace(field, source=field.name) for field in fields)), arrow_schema(fields)
    batches = (conform(batch, schema) for batch in batches)
    with path.open("wb") as file:
        if path.suffix == ".avro":
            write_avro(file, avro_schema(row, table, required), batches)
            return
        marked = pa.schema(_with_json(row))
        with pq.ParquetWriter(file, marked, compression="zstd", store_schema=False) as writer:
            for group in grouped(batches, _GROUP_BYTES):
                writer.write_table(group.cast(marked))


def read_file(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Read one file. Columns and nested fields that were added since it was written are null."""
    try:
        with path.open("rb") as file:
            if path.suffix == ".avro":
                yield from read_avro(file, schema)
                return
            parquet = pq.ParquetFile(file, arrow_extensions_enabled=False)
            for batch in parquet.iter_batches(_ROWS_A_BATCH, columns=schema.names):
                yield conform(batch, schema)
    except (OSError, ValueError, EOFError, zlib.error, pa.ArrowException) as error:
        raise unreadable(path, getattr(error, "strerror", None) or str(error)) from None


def unreadable(path: Path, cause: str) -> DestinationError:
    return DestinationError(
        f"The manifest lists {path}, which cannot be read: {cause.rstrip('.')}. "
        "Put the file back; a stream's table can also be rebuilt with `tapgate sync --full-refresh`."
    )


def _with_json(type_: t.Type) -> pa.DataType:
    """Give the Arrow type that makes Parquet mark JSON as such."""
    match type_:
        case t.Json():
            return pa.json_()
        case t.Struct():
            return pa.struct((field.name, _with_json(field.type)) for field in type_.fields)
        case t.List():
            return pa.list_(_with_json(type_.item))
    return arrow_type(type_)
