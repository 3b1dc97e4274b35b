"""The event that holds a statement."""

from typing import NamedTuple

from tapgate.sources.database.mysql.binlog import events
from tapgate.sources.database.mysql.binlog.charsets import BINARY
from tapgate.sources.database.mysql.wire import Bytes

QUERIES = {events.QUERY, events.COMPRESSED_QUERY, events.LOAD_QUERY}

_CHARSET, _CATALOG = 4, 6
_AHEAD_OF_CHARSET = {0: 4, 1: 8, 3: 4}  # the sizes of the flags, sql_mode and auto_increment


class Query(NamedTuple):
    sql: bytes
    schema: str  # the session's
    collation: int  # the client's, in which `sql` is


def query_of(event: events.BinlogEvent) -> Query:
    body = Bytes(event.body, 8)
    schema_size, _, settings_size = body.integer(1), body.take(2), body.integer(2)
    body.take(13 if event.type == events.LOAD_QUERY else 0)
    settings, schema = Bytes(body.take(settings_size)), body.take(schema_size + 1)[:-1].decode()
    sql = events.inflated(body.rest()) if event.type == events.COMPRESSED_QUERY else body.rest()
    code = -1
    while settings and ((code := settings.integer(1)) == _CATALOG or code in _AHEAD_OF_CHARSET):
        settings.take(_AHEAD_OF_CHARSET.get(code) or settings.integer(1))
    return Query(sql, schema, settings.integer(2) if code == _CHARSET else BINARY)
