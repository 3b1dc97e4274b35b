"""A DuckDB of this process's own, for the work on a load that needs no destination."""

import atexit
import os
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

import duckdb

from tapgate.core.errors import DestinationError
from tapgate.schema import types as t

Scratch = duckdb.DuckDBPyConnection
SETUP = "SET TimeZone = 'UTC'; SET autoinstall_known_extensions = false; SET enable_progress_bar = false"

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


def duckdb_type(type_: t.Type) -> str:
    match type_:
        case t.Numeric():
            return f"DECIMAL({type_.precision},{type_.scale})"
        case t.Struct():
            return f"STRUCT({', '.join(f'{quote(each.name)} {duckdb_type(each.type)}' for each in type_.fields)})"
        case t.List():
            return f"{duckdb_type(type_.item)}[]"
    return _TYPES[type(type_)]


@cache
def _engine(process: int) -> Scratch:
    """One for each process, as it takes twenty times as long to start as a database takes to attach."""
    stem = f"tapgate-spill-{socket.gethostname()}-"  # containers may share the folder, and not their process ids
    _remove_spills_of_the_dead(stem)
    spill = f"{tempfile.gettempdir()}/{stem}{process}-{uuid4().hex}"  # made only if the work spills
    engine = duckdb.connect(":memory:", config={"temp_directory": spill})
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
def attached(path: str = ":memory:", options: str = "") -> Iterator[Scratch]:
    """A connection whose own database is that one."""
    name = f"scratch_{uuid4().hex}"
    with closing(_engine(os.getpid()).cursor()) as connection:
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
