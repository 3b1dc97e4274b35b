"""Making tables, and bringing live ones to the shape that a load needs."""

import re
from collections.abc import Collection, Iterator, Sequence

import pyarrow.compute as pc

from tapgate.core.errors import DestinationError
from tapgate.core.load import LOAD_ID, Rows, new_load_id
from tapgate.destinations.snowflake.catalog import ROW_POLICY, SnowflakeCatalog
from tapgate.destinations.snowflake.columns import TEXT, TEXT_WIDTH, LiveColumn, column_type, literal, quoted, upper
from tapgate.destinations.snowflake.connection import Account, SnowflakeConnection
from tapgate.destinations.sql import policies
from tapgate.destinations.sql.own_tables import COLUMNS as OWN_TABLES
from tapgate.destinations.sql.session import Policy, TableShape
from tapgate.schema import types as t

_REBUILD = "rebuild the table with --full-refresh"


_MERGE_ON_READ = "ICEBERG_MERGE_ON_READ_BEHAVIOR"


class SnowflakeTables:
    """Shapes come with their JSON keys as text."""

    def __init__(
        self, connection: SnowflakeConnection, catalog: SnowflakeCatalog, account: Account, dataset: str
    ) -> None:
        self._run = connection.rows
        self._catalog = catalog
        self._account = account
        self._dataset = dataset
        self._rows: dict[str, Rows] = {}  # of the load, by table

    def create(self, shape: TableShape, if_missing: bool) -> None:
        self._note_rows(shape)
        name = shape.part.table.name if shape.part else shape.name  # that of a shadow's table
        is_iceberg = self._account.is_iceberg and name not in OWN_TABLES
        columns = [_definition(field, is_iceberg) + shape.constraint(field) for field in shape.fields]
        self._create(shape.name, name, columns, is_iceberg, if_missing)

    def _create(self, name: str, home: str, columns: Sequence[str], is_iceberg: bool, if_missing: bool) -> None:
        options = f" {table_options(self._account.external_volume, self._dataset, home)}" if is_iceberg else ""
        table = self._catalog.table(name)
        if if_missing:
            table = f"IF NOT EXISTS {table}"
        self._run(f"CREATE {_kind(is_iceberg)} {table} ({', '.join(columns)}){options}")
        self._catalog.is_iceberg[name] = is_iceberg

    def needs_copy(self, shape: TableShape, widened: Collection[str]) -> bool:
        """A VARIANT takes any number as it is. Iceberg makes no decimal of a long, which shows as NUMBER(19,0)."""
        live, is_iceberg = self._catalog.columns(shape.name), self._catalog.is_iceberg[shape.name]
        fields = [field for field in shape.fields if field.name in widened and field.name in live]
        too_narrow = [field for field in fields if not live[field.name].holds(field.type)]
        return any(is_iceberg or not live[field.name].widens_to(field.type) for field in too_narrow)

    def create_wider(self, shadow: str, shape: TableShape, widened: Collection[str]) -> str:
        """Keep the live table's order of columns, and those that were added by hand."""
        if objection := self._objection(shape):
            raise self._refusal(shape.name, *objection)
        fields, is_iceberg = {upper(field.name): field for field in shape.fields}, self._account.is_iceberg
        live, definitions, values = self._catalog.columns_in_order(shape.name), [], []
        for name, column in live.items():
            field, type_, value = fields.get(name), str(column), quoted(name)
            if field and (field.name in widened or column.holds(field.type)):
                type_ = column_type(field.type, is_iceberg)
            if field and field.name in widened and not column.holds(field.type):
                value = f"CAST({value} AS {type_})"
            definitions.append(f"{quoted(name)} {type_}{'' if column.is_nullable else ' NOT NULL'}")
            values.append(value)
        self._create(shadow, shape.name, definitions, is_iceberg, if_missing=False)
        self._catalog.forget_columns()
        copy, table = self._catalog.table(shadow), self._catalog.table(shape.name)
        return f"INSERT INTO {copy} ({', '.join(map(quoted, live))}) SELECT {', '.join(values)} FROM {table}"

    def alter(self, shape: TableShape, before: TableShape) -> None:
        self._note_rows(shape)
        if objection := self._objection(shape):
            raise self._refusal(shape.name, *objection)
        # As a list, so that a refusal comes before any change.
        for change in list(self._changes(shape, before)):
            self._run(f"ALTER {_kind(self._account.is_iceberg)} {self._catalog.table(shape.name)} {change}")

    def check_rows_are_seen(self, name: str, found: Sequence[Policy]) -> None:
        """Refuse a table with rows that MERGE and DELETE would pass over without a word."""
        row_policies = [policy for policy in found if policy.name.startswith(ROW_POLICY)]
        if row_policies and (hidden := self._catalog.hidden_rows(name)):
            cause = f"It hides {hidden:,} of its rows from Tapgate's role, which could not update or delete them"
            step = "Let the policy show that role every row, and run again"
            raise policies.refusal(self._dataset, name, row_policies, cause, step)

    def is_fit(self, shape: TableShape) -> bool:
        """Tell whether the live table takes the shape's rows as it is."""
        if shape.name not in self._catalog.is_iceberg or self._objection(shape):
            return False
        live = self._catalog.columns(shape.name)
        return all(live[field.name].holds(field.type) for field in shape.fields if field.name in live)

    def copy_over(self, name: str, shadow: str) -> None:
        formats, table = self._catalog.is_iceberg, self._catalog.table(name)
        if formats.get(name, formats[shadow]) != formats[shadow]:  # which REPLACE cannot bridge
            self._run(f"DROP TABLE IF EXISTS {table}")
        self._run(f"CREATE OR REPLACE {_kind(formats[shadow])} {table} CLONE {self._catalog.table(shadow)} COPY GRANTS")
        formats[name] = formats[shadow]
        self._catalog.forget_columns()

    def _note_rows(self, shape: TableShape) -> None:
        """Note each table's rows. A parent is shaped before its child tables, whose shapes do not bring theirs."""
        if shape.part:
            self._rows |= {shape.name: shape.part.rows, **shape.part.child_rows}

    def _objection(self, shape: TableShape) -> tuple[str, str] | None:
        """Say what is wrong with the table as a whole, and the way out."""
        is_iceberg = self._catalog.is_iceberg[shape.name]
        if is_iceberg != self._account.is_iceberg:
            kind = "iceberg" if is_iceberg else "native"
            return f"is in the {kind} format", f"set `table_format: {kind}`, or {_REBUILD}"
        if is_iceberg and (breach := iceberg_breach(self._catalog, shape.name)):
            return breach[0], f"run {breach[1]}" if breach[1] else _REBUILD
        for name, column in self._catalog.columns(shape.name).items():
            if column.collation and name in shape.keys:
                cause = f"compares its key {upper(name)} by a collation, which could merge different keys"
                return cause, f"set the schema's DEFAULT_DDL_COLLATION to '' and {_REBUILD}"
        return None

    def _changes(self, shape: TableShape, before: TableShape) -> Iterator[str]:
        live, is_iceberg = self._catalog.columns(shape.name), self._account.is_iceberg
        added, dropped = [], set()
        for field in shape.fields:
            column, name, type_ = live.get(field.name), quoted(upper(field.name)), column_type(field.type, is_iceberg)
            if column and not (column.holds(field.type) or column.widens_to(field.type)):
                if on_it := [policy for policy in self._catalog.policies(shape.name) if policy.column == field.name]:
                    cause = f"That column is {column}, and a new one for {type_} values would be bare"
                    step = "Give the column that type by hand, with its policies, and run again"
                    raise policies.refusal(self._dataset, shape.name, on_it, cause, step)
                # An empty one is what a commit that failed leaves behind.
                if self._run(f"SELECT count({name}) FROM {self._catalog.table(shape.name)}")[0][0]:
                    cause = f"has the column {upper(field.name)} as {column}, which would change {type_} values"
                    raise self._refusal(shape.name, cause, f"give the column that type, or {_REBUILD}")
                yield f"DROP COLUMN {name}"
                dropped.add(field.name)
                column = None
            if column is None:
                added.append(_definition(field, is_iceberg))
                continue
            if not column.holds(field.type) or (type_ == TEXT and self._is_too_narrow(shape.name, field, column)):
                yield f"ALTER COLUMN {name} SET DATA TYPE {type_}"
        for key in sorted(before.not_null - shape.not_null):
            if key in live and key not in dropped and not live[key].is_nullable:
                yield f"ALTER COLUMN {quoted(upper(key))} DROP NOT NULL"
        if is_iceberg:  # whose ALTER is documented with one new column only
            yield from (f"ADD COLUMN {column}" for column in added)
        elif added:
            yield f"ADD COLUMN {', '.join(added)}"

    def _is_too_narrow(self, table: str, field: t.Field, column: LiveColumn) -> bool:
        width, rows = column.width or TEXT_WIDTH, self._rows.get(table)
        if field.name == LOAD_ID:
            return width < len(new_load_id())
        if width == TEXT_WIDTH or rows is None:
            return False
        limits = ((pc.utf8_length, width), (pc.binary_length, column.octets or TEXT_WIDTH))
        values = (batch[field.name] for batch in rows.batches() if field.name in batch.schema.names)
        return any((pc.max(length(texts)).as_py() or 0) > limit for texts in values for length, limit in limits)

    def _refusal(self, name: str, cause: str, way_out: str) -> DestinationError:
        return DestinationError(
            f"The table {upper(self._dataset)}.{upper(name)} {cause}, so the load was not stored. To go on, {way_out}."
        )


def _kind(is_iceberg: bool) -> str:
    return "ICEBERG TABLE" if is_iceberg else "TABLE"


def _definition(field: t.Field, is_iceberg: bool) -> str:
    return f"{quoted(upper(field.name))} {column_type(field.type, is_iceberg)}"


# The one kind of Iceberg table that Tapgate writes: managed by Snowflake, version 3, copy-on-write.


def table_options(volume: str | None, dataset: str, table: str) -> str:
    """Give the options of a new table. Without a volume, that of the schema, database or account holds."""
    options = ["CATALOG = 'SNOWFLAKE'"]
    if volume:
        options.append(f"EXTERNAL_VOLUME = {literal(volume)}")
    if volume and volume.upper() != "SNOWFLAKE_MANAGED":  # which chooses its own paths
        path = "/".join(re.sub(r"[^\w-]", "_", part) for part in (dataset, table))
        options.append(f"BASE_LOCATION = {literal(path)}")
    return " ".join([*options, "ICEBERG_VERSION = 3", f"{_MERGE_ON_READ} = 'DISABLED'"])


def iceberg_breach(catalog: SnowflakeCatalog, table: str) -> tuple[str, str | None] | None:
    """Say what keeps an Iceberg table from being written, with the statement that mends it if there is one."""
    if (catalog.iceberg_catalog(table) or "").upper() != "SNOWFLAKE":
        return "is in an Iceberg catalog other than Snowflake's", None
    parameters = catalog.iceberg_parameters(table)
    if str(parameters.get("ICEBERG_VERSION", {}).get("value")) != "3":
        return "is not of Iceberg version 3", None
    for name, column in catalog.columns(table).items():
        if column.kind == "TEXT" and column.width != TEXT_WIDTH:
            return f"has the column {upper(name)} as {column}, and Iceberg text must be {TEXT}", None
    setting = parameters.get(_MERGE_ON_READ, {})
    if [str(setting.get(part)).upper() for part in ("value", "level")] != ["DISABLED", "TABLE"]:
        mending = f"ALTER ICEBERG TABLE {catalog.table(table)} SET {_MERGE_ON_READ} = 'DISABLED'"
        return "does not turn merge-on-read off", mending
    return None
