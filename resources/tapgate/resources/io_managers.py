"""The IO manager of each kind of destination. They differ only in name and in what Dagster's UI says of them."""

from tapgate.resources.io_manager import DestinationIOManager


class DuckDBIOManager(DestinationIOManager):
    """Hands tables to assets as pandas or Arrow, by annotation, and loads what assets return under a contract.

    `url` is such as `duckdb:///warehouse.duckdb`. It may hold `${VAR}`, read when a run starts. An asset's table is
    named by the end of its key, in the dataset named by the part before that, else in `public`. The asset's
    `metadata={"tapgate": {...}}` gives loading settings; `write` is `replace` unless set there.
    """


class PostgresIOManager(DestinationIOManager):
    """Hands tables to assets as pandas or Arrow, by annotation, and loads what assets return under a contract.

    `url` is such as `postgresql://loader:${PASSWORD}@host/warehouse`, with `${VAR}` read when a run starts. An asset's
    table is named by the end of its key, in the schema named by the part before that, else in `public`. The asset's
    `metadata={"tapgate": {...}}` gives loading settings; `write` is `replace` unless set there.
    """


class BigQueryIOManager(DestinationIOManager):
    """Hands tables to assets as pandas or Arrow, by annotation, and loads what assets return under a contract.

    `url` is such as `bigquery://my-project?location=EU&credentials=key.json`. It may hold `${VAR}`, read when a run
    starts. An asset's table is named by the end of its key, in the dataset named by the part before that, else in
    `public`. The asset's `metadata={"tapgate": {...}}` gives loading settings; `write` is `replace` unless set there.
    """


class SnowflakeIOManager(DestinationIOManager):
    """Hands tables to assets as pandas or Arrow, by annotation, and loads what assets return under a contract.

    `url` is such as `snowflake://loader@org-account/analytics?warehouse=loading&private_key_file=key.p8`, with the
    destination's settings in its query. It may hold `${VAR}`, read when a run starts. An asset's table is named by the
    end of its key, in the schema named by the part before that, else in `public`. The asset's
    `metadata={"tapgate": {...}}` gives loading settings; `write` is `replace` unless set there.
    """


class FilesIOManager(DestinationIOManager):
    """Hands tables to assets as pandas or Arrow, by annotation, and loads what assets return under a contract.

    `url` is such as `file://./lake`, `file:///data/lake` or `file://./lake?format=avro`. It may hold `${VAR}`, read
    when a run starts. An asset's table is the folder named by the end of its key, in that named by the part before,
    else in `public`. The asset's `metadata={"tapgate": {...}}` gives loading settings; `write` is `replace` unless set
    there. Of a merged table, an input gets the current rows, not the change log.
    """
