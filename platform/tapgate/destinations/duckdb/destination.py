"""DuckDB as a destination."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tapgate.core.capabilities import Capabilities
from tapgate.core.errors import ConfigError
from tapgate.core.findings import Finding, may_write
from tapgate.core.user_input import with_home
from tapgate.destinations.address import Address
from tapgate.destinations.duckdb.file import LimitedWriteError, connected, has_content
from tapgate.destinations.duckdb.session import DuckDBSession
from tapgate.destinations.scratch import attached
from tapgate.destinations.sql.destination import SqlDestination
from tapgate.destinations.sql.session import SqlSession

T = TypeVar("T")

# DuckDB cannot spill the 2,048 rows that it works on, so long values and wide tables need more than the first limit.
_MEGABYTES = (192, 704, 2560)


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
    capabilities = Capabilities(rest_seconds=0.5)  # in which other programs can open the file

    def __init__(self, address: Address, path: Path) -> None:
        super().__init__(address, str(path))
        self._path = path
        self._limits = list(_MEGABYTES)  # those that have not yet proved too low

    @contextmanager
    def connect(self, write: bool) -> Iterator[SqlSession]:
        address = self.address
        if write or has_content(self._path):
            megabytes = self._limits[0] if write and self._limits else None
            opened = connected(self._path, address.observer, write, address.wait_seconds, megabytes)
        else:
            opened = attached()  # reading makes no file
        with opened as connection:
            yield DuckDBSession(connection, self.dataset)

    def check(self, source: str) -> Iterator[Finding]:
        yield may_write(self._path.parent)
        if os.path.lexists(self._path) and not (self._path.is_file() and os.access(self._path, os.R_OK | os.W_OK)):
            yield Finding(f"writing {self._path}", "failed", "It is no file that this user may write. Allow that.")

    def _using(self, work: Callable[[SqlSession], T], write: bool = False) -> T:
        """Raise the memory limit, and in the end lift it, so that it never fails a write that would work without it."""
        while True:
            try:
                return super()._using(work, write)
            except LimitedWriteError as error:
                is_out_of_memory = re.search("out of memory|failed to pin|to allocate", str(error), re.IGNORECASE)
                self._limits = self._limits[1:] if is_out_of_memory else []
