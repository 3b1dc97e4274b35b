"""Avro container files, to and from Arrow."""

import bz2
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import IO, Any

import fastavro
import pyarrow as pa

from tapgate.formats.arrow_records import json_schema_of, json_value, json_values
from tapgate.formats.text import RowColumns, UnreadableFile
from tapgate.schema.avro.to_avro import avro_name
from tapgate.schema.values import dump_json

_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_BATCH_ROWS = 16_384
_BATCH_BYTES = 8 * 2**20


_PLAIN = {
    "null": pa.string(),
    "boolean": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "double": pa.float64(),
    "string": pa.string(),
    "enum": pa.string(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
    "map": pa.json_(),
}
TIMES = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{
        ("long", f"{local}timestamp-{name}"): pa.timestamp(unit, "UTC")
        for local in ("", "local-")
        for name, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}
_MOST_DIGITS = 76


_ROWS_A_BATCH = 4096
_BLOCK_BYTES = 256 * 1024  # a block ends with the row that passes this


# An Avro container file as columns. Arrow brings the codecs for which fastavro would need more packages.


class AvroFile:
    """Raises `UnreadableFile`, maybe after some rows."""

    def __init__(self, data: IO[bytes]) -> None:
        data.seek(0)
        if data.read(len(_MAGIC)) != _MAGIC:
            raise UnreadableFile(
                "it does not begin as an Avro container file does. Write it with Avro 1.3 or later, with its schema"
            )
        with _reading():
            header = _read(data, {"type": "map", "values": "bytes"})
            self._sync = data.read(_SYNC_BYTES)
            codec = header.get("avro.codec", b"null").decode()
            written = json.loads(header["avro.schema"])
            items = json.loads(header["avro.schema"], object_hook=_as_written)
            self._block = fastavro.parse_schema({"type": "array", "items": items}, _ignore_default_error=True)
            self._columns = arrow_columns(written)
        if codec not in _CODECS:
            raise UnreadableFile(f"its codec `{codec}` is not one of Avro's. Write it with: {', '.join(_CODECS)}")
        self._decompress = _CODECS[codec]
        self._data, self._start = data, data.tell()
        self.schema: dict[str, Any] = json_schema_of(self._columns)

    def records_within(self, size: int) -> int:
        """Count the records that lie in the first `size` bytes."""
        with _reading():
            return sum(count for count, _ in self._blocks() if self._data.tell() <= size)

    def parts(self) -> Iterator[RowColumns]:
        records: list[dict[str, Any]] = []
        number, size = 1, 0
        with _reading():
            for count, packed in self._blocks():
                block = self._decompress(packed)
                records += self._records(count, block)
                size += len(block)
                if len(records) >= _BATCH_ROWS or size >= _BATCH_BYTES:
                    yield RowColumns.numbered(number, self._batch(records))
                    records, number, size = [], number + len(records), 0
            if records:
                yield RowColumns.numbered(number, self._batch(records))

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        end = self._data.seek(0, io.SEEK_END)
        self._data.seek(self._start)
        while self._data.tell() < end:
            count, size = _read(self._data, "long"), _read(self._data, "long")
            packed = self._data.read(min(size, end))
            if self._data.read(_SYNC_BYTES) != self._sync:
                raise ValueError("a block is damaged or cut short")
            if count:
                yield count, packed

    def _records(self, count: int, block: bytes) -> Any:
        """Decode a block, which with its count before it and a zero after is an Avro array."""
        array = io.BytesIO()
        fastavro.schemaless_writer(array, "long", count)
        size = array.tell() + array.write(block + b"\0")
        array.seek(0)
        records = _read(array, self._block)
        if len(records) != count or array.tell() != size:
            raise ValueError("a block does not hold the records that it counts")
        return records

    def _batch(self, records: list[dict[str, Any]]) -> pa.RecordBatch:
        return pa.record_batch(
            {field.name: _column([record[field.name] for record in records], field.type) for field in self._columns}
        )


def _as_written(schema: dict[str, Any]) -> dict[str, Any]:
    """Hide logical types from fastavro. It would round a decimal, respell a UUID, and give up the whole
    file for one UUID that is wrong or one time past year 9999."""
    logical = schema.get("logicalType")
    is_ours = logical in ("decimal", "uuid") or any(logical == name for _, name in TIMES)
    return schema | {"logicalType": f"tapgate-{logical}"} if is_ours else schema


def _time_or_text(read: Callable[..., Any], type_: pa.DataType, count: int, *schemas: Any) -> Any:
    try:
        return read(count, *schemas)
    except (ValueError, OverflowError):
        return json_values(pa.array([count], type_))[0]


def _decimal(data: bytes, schema: Any, _reader: Any) -> Decimal:
    return Decimal(f"{int.from_bytes(data, signed=True)}e{-schema.get('scale', 0)}")


fastavro.read.LOGICAL_READERS.update({f"{kind}-tapgate-decimal": _decimal for kind in ("bytes", "fixed")})
fastavro.read.LOGICAL_READERS.update(
    {
        f"{kind}-tapgate-{logical}": partial(_time_or_text, read, type_)
        for (kind, logical), type_ in TIMES.items()
        if (read := fastavro.read.LOGICAL_READERS.get(f"{kind}-{logical}"))
    }
)


def _column(values: list[Any], type_: pa.DataType) -> pa.Array:
    if not holds_json(type_):
        with suppress(pa.ArrowInvalid, pa.ArrowTypeError):
            return pa.array(values, type_, from_pandas=False)
    return pa.array([None if value is None else dump_json(json_value(value)) for value in values], pa.json_())


def _read(data: IO[bytes], schema: Any) -> Any:
    return fastavro.schemaless_reader(data, schema, None)


def _unsnappy(packed: bytes) -> bytes:
    size = 0
    for position, byte in enumerate(packed[:5]):  # it begins with its size, seven bits to a byte
        size |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            break
    block: bytes = pa.decompress(packed[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(block) != int.from_bytes(packed[-4:]):
        raise ValueError("a block's checksum is wrong")
    return block


_CODECS: dict[str, Callable[[bytes], bytes]] = {
    "null": bytes,
    "deflate": lambda packed: zlib.decompressobj(-15).decompress(packed),
    "snappy": _unsnappy,
    "zstandard": lambda packed: pa.CompressedInputStream(pa.BufferReader(packed), "zstd").read(),
    "bzip2": bz2.decompress,
    "xz": lzma.decompress,
    "lz4": lambda packed: pa.decompress(packed[4:], int.from_bytes(packed[:4], "little"), "lz4_raw", asbytes=True),
}


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnreadableFile:
        raise
    except Exception as error:  # fastavro and the codecs answer damaged data with errors of any kind
        message = "it cannot be read as Avro ({}). Copy or write the file again"
        kind = type(error).__name__
        raise UnreadableFile(message.format(str(error) or kind), message.format(kind)) from None


# The Arrow types that hold an Avro file's records.


def arrow_columns(schema: Any) -> pa.Schema:
    """Give the columns of an Avro schema. Maps, recursion and unions of several types are JSON."""
    row = _type(schema, "", {})
    if not (isinstance(schema, dict) and pa.types.is_struct(row)):
        raise UnreadableFile("its schema is not a record with fields. Write its values as fields of one record")
    return pa.schema(row)


def holds_json(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.JsonType) or any(holds_json(type_.field(n).type) for n in range(type_.num_fields))


def _type(schema: Any, namespace: str, named: dict[str, pa.DataType]) -> pa.DataType:
    if isinstance(schema, str):
        # A record is not yet named while its own fields are read.
        return _PLAIN[schema] if schema in _PLAIN else named.get(_full_name(schema, namespace), pa.json_())
    if isinstance(schema, list):
        branches = [_type(branch, namespace, named) for branch in schema if branch != "null"]
        return branches[0] if len(branches) == 1 else pa.json_()
    kind = schema["type"]
    if kind not in ("record", "error", "enum", "fixed"):
        return _unnamed(schema, namespace, named)
    name = _full_name(schema["name"], schema.get("namespace", namespace))
    inner = name.rpartition(".")[0]
    if kind in ("enum", "fixed"):
        named[name] = _unnamed(schema, inner, named)
    else:
        fields = [(field["name"], _type(field["type"], inner, named)) for field in schema["fields"]]
        named[name] = pa.struct(fields) if fields else pa.json_()
    return named[name]


def _unnamed(schema: dict[str, Any], namespace: str, named: dict[str, pa.DataType]) -> pa.DataType:
    kind, logical = schema["type"], schema.get("logicalType", "")
    if kind == "array":
        return pa.list_(_type(schema["items"], namespace, named))
    if kind == "map":
        _type(schema["values"], namespace, named)  # it may name a type that a later field uses
    if logical == "decimal" and kind in ("bytes", "fixed"):
        digits, scale = schema["precision"], schema.get("scale", 0)
        if digits > _MOST_DIGITS:
            return pa.json_()
        return pa.decimal128(digits, scale) if digits <= 38 else pa.decimal256(digits, scale)
    return TIMES[kind, logical] if (kind, logical) in TIMES else _type(kind, namespace, named)


def _full_name(name: str, namespace: str | None) -> str:
    return name if "." in name or not namespace else f"{namespace}.{name}"


# Arrow batches to an Avro container file and back, one batch in memory at once.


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
