"""The one kind of Iceberg table that Tapgate writes: managed by Snowflake, version 3, copy-on-write."""

import re

from tapgate.destinations.snowflake.catalog import SnowflakeCatalog
from tapgate.destinations.snowflake.columns import TEXT, TEXT_WIDTH
from tapgate.destinations.snowflake.names import literal, upper

_MERGE_ON_READ = "ICEBERG_MERGE_ON_READ_BEHAVIOR"


def table_options(volume: str | None, dataset: str, table: str) -> str:
    """Give the options of a new table. Without a volume, that of the schema, database or account holds."""
    options = ["CATALOG = 'SNOWFLAKE'"]
    if volume:
        options.append(f"EXTERNAL_VOLUME = {literal(volume)}")
    if volume and volume.upper() != "SNOWFLAKE_MANAGED":  # which chooses its own paths
        path = "/".join(re.sub(r"[^\w-]", "_", part) for part in (dataset, table))
        options.append(f"BASE_LOCATION = {literal(path)}")
    return " ".join([*options, "ICEBERG_VERSION = 3", f"{_MERGE_ON_READ} = 'DISABLED'"])


def breach(catalog: SnowflakeCatalog, table: str) -> tuple[str, str | None] | None:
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
