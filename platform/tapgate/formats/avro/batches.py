"""Arrow batches to an Avro container file and back, one batch in memory at once."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

import fastavro
import pyarrow as pa

from tapgate.schema.avro.to_avro import avro_name

_ROWS_A_BATCH = 4096
_BLOCK_BYTES = 256 * 1024  # a block ends with the row that passes this


def write_avro(file: IO[bytes], schema: dict[str, Any], batches: Iterable[pa.RecordBatch]) -> None:
    """Write the batches under `schema`, the `avro_schema` of their columns."""

    def records() -> Iterator[dict[str, Any]]:
        for batch in batches:
            rows = batch.to_struct_array()
            rows = rows.view(_as_in_avro(rows.type, raw_times=True))
            for start in range(0, len(rows), _ROWS_A_BATCH):
                yield from rows.slice(start, _ROWS_A_BATCH).to_pylist()

    fastavro.writer(file, schema, records(), codec="deflate", codec_compression_level=1, sync_interval=_BLOCK_BYTES)


def read_avro(file: IO[bytes], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Read batches in which fields that the file lacks are null, and those that `schema` lacks are left out."""
    row, records = pa.struct(schema), fastavro.reader(file)
    stored = _as_in_avro(row, raw_times=False)
    while some := list(islice(records, _ROWS_A_BATCH)):
        yield pa.RecordBatch.from_struct_array(pa.array(some, stored).view(row))


def _as_in_avro(type_: pa.DataType, raw_times: bool) -> pa.DataType:
    """Give a type for the same bytes under Avro's names. Times as plain numbers spare a Python object each."""
    if pa.types.is_struct(type_):
        return pa.struct((avro_name(field.name), _as_in_avro(field.type, raw_times)) for field in type_)
    if pa.types.is_list(type_):
        return pa.list_(_as_in_avro(type_.value_type, raw_times))
    if raw_times and pa.types.is_temporal(type_):
        return pa.int32() if type_.bit_width == 32 else pa.int64()
    return type_
