"""BigQuery's names, DDL, staging and transaction."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa
from google.cloud import bigquery

from tapgate.core.errors import DestinationError, TransientError
from tapgate.core.layout import ColumnPath
from tapgate.core.load import Rows
from tapgate.destinations.bigquery import results
from tapgate.destinations.bigquery.avro import Encoder
from tapgate.destinations.bigquery.columns import Column, by_name, column_for
from tapgate.destinations.bigquery.errors import is_schema_failure, refusal
from tapgate.destinations.bigquery.jobs import BigQueryJob, digest, query_job
from tapgate.destinations.bigquery.service import Service
from tapgate.destinations.bigquery.staging import PREFIX, BigQueryStaging
from tapgate.destinations.bigquery.tables import BigQueryTables
from tapgate.destinations.json_columns import is_json, quoted_numbers
from tapgate.destinations.sql.session import STAGED, TARGET, Check, Insert, Policy, SqlSession, Step, TableShape, Value
from tapgate.schema import types as t


class BigQuerySession(SqlSession):
    ddl_in_transaction = False
    prefers_merge = True

    def __init__(
        self, service: Service, staging: BigQueryStaging, scripts: dict[str, BigQueryJob], warn: Callable[[str], None]
    ):
        """`scripts` holds, by load, the transaction whose end has not been seen."""
        super().__init__(service.address.dataset)
        self._service = service
        self._staging = staging
        self._scripts = scripts
        self._warn = warn
        self._tables = BigQueryTables(service)
        self._shown: dict[str, str] = {}  # a shadow is spoken of as its table
        self._load_id = ""

    def quote(self, name: str) -> str:
        return f"`{name}`"  # names are letters, digits and underscores

    def table(self, name: str) -> str:
        return self._service.sql_name(name)

    def tables(self) -> Collection[str]:
        return {name for name in self._service.table_names() if not name.startswith(PREFIX)}

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        self._staging.finish(sql)
        return list(self._service.rows(*self._for_client(sql)))

    def read(self, name: str, fields: Sequence[t.Field], clauses: str = "") -> Iterator[pa.RecordBatch]:
        sql = f"SELECT {self.listed(fields, TARGET)} FROM {self.table(name)} AS {TARGET} {clauses}"
        is_plain = not any(is_json(field.type) for field in fields)
        columns = list(map(column_for, fields)) if is_plain else self._tables.columns(name)
        return results.batches(self._service.rows(*self._for_client(sql)), fields, columns)

    def create_dataset(self) -> None:
        self._service.create_dataset()

    def create_table(self, shape: TableShape, if_missing: bool = False) -> None:
        self._shown[shape.name] = shape.part.table.name if shape.part else shape.name
        self._tables.create(shape, if_missing)

    def alter_table(self, shape: TableShape, before: TableShape) -> None:
        self._tables.unite(shape, self._warn)

    def can_keep(self, shape: TableShape) -> bool:
        return self._tables.is_as_asked(shape)

    def policies(self, name: str) -> list[Policy]:
        return self._tables.policies(name)

    def equal(self, key: t.Field) -> str:
        """Compare keys by bytes only where a collation would take a and A for one, as no clustering speeds that up."""
        if not (isinstance(key.type, t.Text | t.Json) and self._tables.is_collated(key.name)):
            return super().equal(key)
        return " = ".join(f"CAST({alias}.{self.quote(key.name)} AS BYTES)" for alias in (TARGET, STAGED))

    def drop_table(self, name: str) -> None:
        self._service.drop_table(name)

    def copy_over(self, name: str, shadow: str) -> None:
        self._tables.replace(name, shadow)

    def stage(self, fields: Sequence[t.Field], rows: Rows) -> str:
        return self._stage("", fields, list(map(column_for, fields)), rows)[0]

    def stage_for(self, name: str, fields: Sequence[t.Field], rows: Rows) -> str:
        live = by_name(self._tables.columns(name))
        columns = [live.get(field.name) or column_for(field) for field in fields]
        staged, nulls = self._stage(self._shown.get(name, name), fields, columns, rows)
        self._tables.relax(name, nulls)
        return staged

    def _stage(
        self, table: str, fields: Sequence[t.Field], columns: list[Column], rows: Rows
    ) -> tuple[str, set[ColumnPath]]:
        encoder = Encoder(fields, columns, lambda column: self._warn(quoted_numbers(table, column)))
        name, nulls = self._staging.add(self._load_id, columns, rows, encoder)
        return self.table(name), nulls

    def begin(self, source: str, load_id: str) -> None:
        self._load_id = load_id
        if (script := self._scripts.get(load_id)) and script.is_in_doubt:
            script.failure()

    def commit(self, steps: Sequence[Step]) -> None:
        """Run the steps as one script, which BigQuery rolls back if it fails."""
        if not steps:
            return
        statements = ["BEGIN TRANSACTION", *map(self._statement, range(len(steps)), steps), "COMMIT TRANSACTION"]
        sql, config = self._for_client(";\n".join(statements))
        self._staging.finish(sql)
        name = f"{self._load_id}_commit_{digest(sql, config.to_api_repr())}"
        script = self._scripts[self._load_id] = BigQueryJob(self._service, name, query_job(self._service, sql, config))
        failure = script.failure()
        del self._scripts[self._load_id]
        if failure is None:
            return
        reason, message = failure
        if (found := re.search(r"tapgate_check_(\d+)", message)) and isinstance(check := steps[int(found[1])], Check):
            raise DestinationError(check.failure)
        error = refusal(reason, message)
        raise TransientError(str(error)) if is_schema_failure(message) else error  # the next try reads and unites

    def _statement(self, place: int, step: Step) -> str:
        if isinstance(step, Check):
            return f"ASSERT coalesce(({step.sql}), 0) = {step.expected:d} AS 'tapgate_check_{place}'"
        return self.insertion(step) if isinstance(step, Insert) else step

    def _for_client(self, sql: str) -> tuple[str, bigquery.QueryJobConfig]:
        names: dict[Value, str] = {}
        sql, _ = self.bound(sql, lambda _, value: "@" + names.setdefault(value, f"p{len(names)}"))
        parameters = [bigquery.ScalarQueryParameter(name, _type_of(value), value) for value, name in names.items()]
        return sql, bigquery.QueryJobConfig(query_parameters=parameters)


def _type_of(value: Value) -> str:
    return "TIMESTAMP" if isinstance(value, datetime) else "INT64" if isinstance(value, int) else "STRING"
