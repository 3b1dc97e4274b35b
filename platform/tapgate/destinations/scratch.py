"""A DuckDB of this process's own, for the work on a load that needs no destination."""

import atexit
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import duckdb
import pyarrow as pa

from tapgate.core.errors import DestinationError
from tapgate.core.load import Rows
from tapgate.schema import types as t

Scratch = duckdb.DuckDBPyConnection
SETUP = "SET TimeZone = 'UTC'; SET autoinstall_known_extensions = false; SET enable_progress_bar = false"

T = TypeVar("T")

_SCRATCH_MEGABYTES = 160
_ROWS_A_BATCH = 16_384
_TYPES = {
    t.Integer: "BIGINT",
    t.Double: "DOUBLE",
    t.Boolean: "BOOLEAN",
    t.Text: "VARCHAR",  # DuckDB has no widths
    t.Date: "DATE",
    t.Time: "TIME",
    t.Timestamp: "TIMESTAMPTZ",
    t.Json: "JSON",
}


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def digest(names: Iterable[str]) -> str:
    """Hash those columns as text. As they are, DuckDB gives the decimals 0 and -0.01 one hash, and [] and null too."""
    return f"hash({', '.join(f'CAST({quote(name)} AS VARCHAR)' for name in names) or 'NULL'})"


def duckdb_type(type_: t.Type) -> str:
    match type_:
        case t.Numeric():
            return f"DECIMAL({type_.precision},{type_.scale})"
        case t.Struct():
            return f"STRUCT({', '.join(f'{quote(field.name)} {duckdb_type(field.type)}' for field in type_.fields)})"
        case t.List():
            return f"{duckdb_type(type_.item)}[]"
    return _TYPES[type(type_)]


def memory_limit(megabytes: int) -> dict[str, Any]:
    """Give the settings under which DuckDB spills to disk past that size. Each thread needs a share of it."""
    return {"memory_limit": f"{megabytes}MiB", "threads": min(os.cpu_count() or 1, max(2, megabytes // 128))}


@cache
def _engine(process: int, is_limited: bool) -> Scratch:
    """Start it once a process, as that takes twenty times as long as attaching a database."""
    stem = f"tapgate-spill-{socket.gethostname()}-"  # containers may share the folder, and not their process ids
    _remove_spills_of_the_dead(stem)
    spill = f"{tempfile.gettempdir()}/{stem}{process}-{uuid4().hex}"  # made only if the work spills
    limit = memory_limit(_SCRATCH_MEGABYTES) if is_limited else {}
    engine = duckdb.connect(":memory:", config={"temp_directory": spill, **limit})
    atexit.register(engine.close)
    return engine


def _remove_spills_of_the_dead(stem: str) -> None:
    for folder in Path(tempfile.gettempdir()).glob("tapgate-spill-*"):
        with suppress(ValueError, OverflowError, PermissionError):  # another machine's, or another user's
            process, _ = folder.name.removeprefix(stem).split("-")
            try:
                os.kill(int(process), 0)
            except ProcessLookupError:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def attached(path: str = ":memory:", options: str = "", is_limited: bool = False) -> Iterator[Scratch]:
    """Give a connection whose own database is the one at that path."""
    name = f"scratch_{uuid4().hex}"
    with closing(_engine(os.getpid(), is_limited).cursor()) as connection:
        connection.execute(f"{SETUP}; ATTACH {literal(path)} AS {name} {options}; USE {name}")
        try:
            yield connection
        finally:
            connection.execute(f"USE memory; DETACH {name}")


@contextmanager
def scratch_database() -> Iterator[Scratch]:
    try:
        with attached() as scratch:
            yield scratch
    except duckdb.Error as error:
        raise DestinationError(
            f"The load could not be prepared: {str(error).splitlines()[0]} Nothing of it is stored. "
            "Lower `checkpoint.rows`, or point TMPDIR at a larger disk, and run again."
        ) from None


def in_scratch(work: Callable[[Scratch], T]) -> T:
    """Do the work in little memory. If DuckDB cannot spill enough of it, do it again without a limit."""
    with suppress(duckdb.Error), attached(is_limited=True) as scratch:
        return work(scratch)
    with scratch_database() as scratch:
        return work(scratch)


def result_of(scratch: Scratch, sql: str) -> Rows:
    reader = scratch.sql(sql).to_arrow_reader(_ROWS_A_BATCH)
    return Rows.spooled(reader, reader.schema)


def query(sql: str, **tables: pa.Table | Rows) -> Rows:
    """Run one query on those tables."""

    def run(scratch: Scratch) -> Rows:
        for name, rows in tables.items():
            scratch.register(name, rows)
        return result_of(scratch, sql)

    return in_scratch(run)
