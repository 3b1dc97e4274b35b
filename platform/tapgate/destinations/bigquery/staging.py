"""Staging tables. Load jobs cannot join a transaction, so a commit copies its rows from these."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from hashlib import sha256
from itertools import count
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from google.cloud import bigquery

from tapgate.core.errors import DestinationError
from tapgate.core.layout import ColumnPath
from tapgate.core.load import Rows
from tapgate.destinations.bigquery.columns import (
    NUMERIC_SCALE,
    NUMERIC_WHOLE_DIGITS,
    Column,
    by_name,
    is_repeated,
    kind_of,
)
from tapgate.destinations.bigquery.jobs import BigQueryJob, digest
from tapgate.destinations.bigquery.service import ONCE, Service, refusal
from tapgate.destinations.json_columns import JsonWriter
from tapgate.formats.avro.container import write_avro
from tapgate.schema import types as t

PREFIX = "_tapgate_staged_"
_LIFE = timedelta(days=1)  # of one that a killed run leaves
_UPLOAD_TIMEOUT = (30.0, 900.0)  # to connect, and for a chunk of 100 MB
_UPLOAD_RETRIES = 2


_AVRO: dict[str, Any] = {
    "INTEGER": "long",
    "FLOAT": "double",
    "BOOLEAN": "boolean",
    "STRING": "string",
    "JSON": {"type": "string", "sqlType": "JSON"},
    "DATE": {"type": "int", "logicalType": "date"},
    "TIME": {"type": "long", "logicalType": "time-micros"},
    "TIMESTAMP": {"type": "long", "logicalType": "timestamp-micros"},
}


# Arrow rows as the Avro file that BigQuery loads into given columns.


def json_holds(number: Decimal) -> bool:
    """Tell whether BigQuery's JSON, which has 64-bit integers and doubles, holds the number exactly."""
    if not number.is_finite():
        return False
    if number.as_tuple().exponent == 0:
        return t.INT64_MIN <= number < 2**64
    return Decimal(repr(float(number))) == number


class Encoder:
    def __init__(self, fields: Sequence[t.Field], columns: Sequence[Column], on_quoted: Callable[[str], None]) -> None:
        self.nulls: set[ColumnPath] = set()  # the fields that held a null where their record did not
        self._row = t.Struct(tuple(fields))
        self._columns = columns
        self._on_quoted = on_quoted
        self._records = count()

    def write(self, file: IO[bytes], rows: Rows) -> None:
        structs = (
            batch.select([field.name for field in self._row.fields]).to_struct_array() for batch in rows.batches()
        )
        encoded = (self._struct(struct, self._row, self._columns, ()) for struct in structs)
        write_avro(file, self._record(self._row, self._columns), map(pa.RecordBatch.from_struct_array, encoded))

    def _record(self, struct: t.Struct, columns: Sequence[Column]) -> dict[str, Any]:
        stored, fields = by_name(columns), []
        for field in struct.fields:
            type_, column = field.type, stored[field.name]
            if is_repeated(column) and isinstance(type_, t.List):
                fields.append({"name": field.name, "type": {"type": "array", "items": self._avro(type_.item, column)}})
            else:
                fields.append({"name": field.name, "type": ["null", self._avro(type_, column)]})
        return {"type": "record", "name": f"record_{next(self._records)}", "fields": fields}

    def _avro(self, type_: t.Type, column: Column) -> Any:
        kind = kind_of(column)
        if kind == "RECORD" and isinstance(type_, t.Struct):
            return self._record(type_, column["fields"])
        if isinstance(type_, t.Numeric):
            # The precision decides which of its two decimal types BigQuery takes the field for.
            is_big = kind == "BIGNUMERIC" and type_.scale <= NUMERIC_SCALE
            precision = max(type_.precision, type_.scale + NUMERIC_WHOLE_DIGITS + 1) if is_big else type_.precision
            return {"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": type_.scale}
        return _AVRO[kind]

    def _struct(self, values: pa.Array, struct: t.Struct, columns: Sequence[Column], path: ColumnPath) -> pa.Array:
        stored, children = by_name(columns), []
        flat = dict(zip(values.type.names, values.flatten(), strict=True))
        for field in struct.fields:
            child, column, at = flat[field.name], stored[field.name], (*path, field.name)
            if child.null_count > values.null_count:
                self.nulls.add(at)
            if is_repeated(column) and isinstance(field.type, t.List):
                ends = pc.cumulative_sum(pc.list_value_length(child).fill_null(0))  # a null list is an empty one
                offsets = pa.concat_arrays([pa.array([0], ends.type), ends])
                child = pa.ListArray.from_arrays(offsets, self._values(child.flatten(), field.type.item, column, at))
            else:
                child = self._values(child, field.type, column, at)
            children.append(child)
        names = [field.name for field in struct.fields]
        return pa.StructArray.from_arrays(children, names, mask=values.is_null() if values.null_count else None)

    def _values(self, values: pa.Array, type_: t.Type, column: Column, path: ColumnPath) -> pa.Array:
        if kind_of(column) == "JSON":
            return JsonWriter(json_holds, lambda: self._on_quoted(".".join(path))).column(values, type_)
        return self._struct(values, type_, column["fields"], path) if isinstance(type_, t.Struct) else values


# Staging tables.


@dataclass
class _Staged:
    file: IO[bytes]
    count: int
    nulls: set[ColumnPath]
    job: BigQueryJob | None = None


class BigQueryStaging:
    """Outlives a session, so that a commit that is tried again need not upload again."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._staged: dict[str, _Staged] = {}

    def add(self, load_id: str, columns: Sequence[Column], rows: Rows, encoder: Encoder) -> tuple[str, set[ColumnPath]]:
        """Start the load job, and give the table and `Encoder.nulls`. Jobs run side by side until `finish`."""
        columns = list(map(_bare, columns))
        work = digest(load_id, columns, _content(rows))
        name = PREFIX + work
        if name not in self._staged:
            self._staged[name] = _Staged(_encoded(rows, encoder), rows.count, encoder.nulls)
        staged = self._staged[name]
        if staged.job is None:
            # The job of an earlier table of this name says nothing of this one.
            created = self._create(name, columns).created
            staged.job = BigQueryJob(
                self._service,
                f"{load_id}_load_{digest(self._service.reference.path, work, created)}",
                lambda client, id_: self._upload(client, id_, name, staged.file),
            )
        staged.job.start()
        return name, staged.nulls

    def finish(self, sql: str) -> None:
        """Wait for the tables that the SQL reads."""
        for name, staged in self._staged.items():
            if not staged.job or name not in sql:
                continue
            if failure := staged.job.failure():
                staged.job.renew()
                raise refusal(*failure)
            if staged.job.resource.output_rows != staged.count:
                raise DestinationError(
                    f"BigQuery's job {staged.job.resource.job_id} loaded {staged.job.resource.output_rows} of "
                    f"{staged.count} rows, so the load was not stored. Run again, and report it if it repeats."
                )

    def clear(self) -> None:
        staged, self._staged = self._staged, {}
        for table in staged.values():
            table.file.close()
        with suppress(DestinationError):  # they expire
            for name in staged:
                self._service.drop_table(name)

    def _create(self, name: str, columns: list[Column]) -> bigquery.Table:
        table = self._service.new_table(name, {"schema": {"fields": columns}})
        table.expires = datetime.now(UTC) + _LIFE
        with self._service.calling() as client:
            return client.create_table(table, exists_ok=True, **ONCE)

    def _upload(self, client: bigquery.Client, id_: str, name: str, file: IO[bytes]) -> Any:
        config = bigquery.LoadJobConfig(
            source_format="AVRO",
            use_avro_logical_types=True,
            create_disposition="CREATE_NEVER",
            write_disposition="WRITE_APPEND",
        )
        config.decimal_target_types = ["NUMERIC", "BIGNUMERIC"]
        return client.load_table_from_file(
            file,
            self._service.reference.table(name),
            rewind=True,
            size=file.seek(0, 2),
            num_retries=_UPLOAD_RETRIES,
            job_id=id_,
            location=self._service.location,
            job_config=config,
            timeout=_UPLOAD_TIMEOUT,
        )


def _bare(column: Column) -> Column:
    """Strip a column to its types. Structs are assigned by position, so every live field stays, in its order."""
    bare = {"name": column["name"], "type": column["type"], "mode": "REPEATED" if is_repeated(column) else "NULLABLE"}
    return bare | {"fields": list(map(_bare, column["fields"]))} if column.get("fields") else bare


def _content(rows: Rows) -> str:
    hashed = sha256()
    for batch in rows.batches():
        hashed.update(pa.RecordBatch.serialize(batch))
    return hashed.hexdigest()


def _encoded(rows: Rows, encoder: Encoder) -> IO[bytes]:
    try:
        file = tempfile.TemporaryFile("r+b", prefix="tapgate-")  # noqa: SIM115
        encoder.write(file, rows)
        file.flush()
    except OSError as error:
        raise DestinationError(
            f"Rows could not be written to {tempfile.gettempdir()}: {error.strerror}. Free some space there or point "
            "TMPDIR at a larger disk, and run again."
        ) from None
    return file
