"""The peer: dlt_database.py SOURCE DESTINATION copies the table `orders` with dlt, as connectorx streams it in Arrow.

The destination is a DuckDB file or a Postgres URL.
"""

import sys

import dlt
from dlt.sources.sql_database import sql_database


def main(url: str, destination: str) -> None:
    # Each with the quickest file format that needs no further driver.
    if destination.startswith("postgresql:"):
        target, file_format = dlt.destinations.postgres(destination), "csv"
    else:
        target, file_format = dlt.destinations.duckdb(destination), "parquet"
    pipeline = dlt.pipeline("bench", "dlt", destination=target, dataset_name="raw")
    source = sql_database(
        url.replace("postgresql:", "postgresql+psycopg2:"),
        table_names=["orders"],
        backend="connectorx",
        backend_kwargs={"conn": url, "return_type": "arrow_stream"},
    )
    pipeline.run(source, write_disposition="replace", loader_file_format=file_format)


if __name__ == "__main__":
    main(*sys.argv[1:])
