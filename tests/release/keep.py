"""Keeps a warehouse in the present storage format. In `tests`: `../.venv/bin/python -m release.keep`."""

import gzip
import shutil
import sys
import tempfile
from pathlib import Path

from release.shop import begin_history_and_snapshot, kept_folder, set_up
from support.harness import REPOSITORY, Folder
from support.warehouse import Warehouse
from tapgate.core.stored import FORMAT_VERSION


def main():
    kept = kept_folder(FORMAT_VERSION)
    if (kept / "warehouse.duckdb.gz").exists():
        sys.exit(f"{kept} stands for what users have stored, and is never written again.")
    with tempfile.TemporaryDirectory() as temporary:
        project = Folder(Path(temporary))
        set_up(project, days=1)
        project.run("discover")
        project.run("sync")
        project.run("contract", "freeze", "shop")
        set_up(project, days=2)
        project.run("sync")

        content = (project.path / "warehouse.duckdb").read_bytes()
        tables = project.rows("select schema_name, table_name from duckdb_tables()")
        rows = str([project.rows(f"select t::text from {schema}.{table} t") for schema, table in tables])
        contract = project.path / "contracts" / "shop.yaml"
        for path in (temporary, str(REPOSITORY), sys.prefix):
            assert path not in rows + contract.read_text() and path.encode() not in content, path
        kept.mkdir(exist_ok=True)
        (kept / "warehouse.duckdb.gz").write_bytes(gzip.compress(content, mtime=0))
        shutil.copy(contract, kept)

        warehouse = Warehouse(project.path / "since_format_2")
        begin_history_and_snapshot(warehouse)
        assert temporary.encode() not in warehouse.path.read_bytes()
        (kept / "history.duckdb.gz").write_bytes(gzip.compress(warehouse.path.read_bytes(), mtime=0))


if __name__ == "__main__":
    main()
