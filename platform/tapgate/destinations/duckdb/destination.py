from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tapgate.core.errors import ConfigError
from tapgate.core.typed_in import with_home
from tapgate.destinations.address import Address
from tapgate.destinations.duckdb.file import connected, has_content
from tapgate.destinations.duckdb.session import DuckDBSession
from tapgate.destinations.scratch import attached
from tapgate.destinations.sql.destination import SqlDestination
from tapgate.destinations.sql.session import Session


def at(address: Address) -> "DuckDB":
    path = address.url.partition("://")[2]
    if not path.startswith("/") or path.endswith("/") or path == "/:memory:" or "\0" in path:
        raise ConfigError(
            "The DuckDB URL names no file. Write it as duckdb:///warehouse.duckdb, or duckdb:////data/warehouse.duckdb "
            "for an absolute path."
        )
    if address.settings:
        raise ConfigError(f"A duckdb destination has no setting `{next(iter(address.settings))}`. Remove it.")
    return DuckDB(address, address.folder / with_home(path[1:]))


class DuckDB(SqlDestination):
    def __init__(self, address: Address, path: Path) -> None:
        super().__init__(address, str(path))
        self._path = path

    @contextmanager
    def connect(self, write: bool) -> Iterator[Session]:
        address = self.address
        is_absent = not (write or has_content(self._path))  # reading makes no file
        opened = attached() if is_absent else connected(self._path, address.observer, write, address.wait_seconds)
        with opened as connection:
            yield DuckDBSession(connection, self.dataset)
