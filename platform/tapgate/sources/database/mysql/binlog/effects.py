"""What committed events mean for the followed streams."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from tapgate.core.observer import Observer
from tapgate.sources.database.engine import Change, Follow, Rewrite, Truncation
from tapgate.sources.database.mysql.binlog import events as e
from tapgate.sources.database.mysql.binlog.cells import UnreadableError
from tapgate.sources.database.mysql.binlog.charsets import Charsets
from tapgate.sources.database.mysql.binlog.queries import query_of
from tapgate.sources.database.mysql.binlog.statements import Name, statement_of
from tapgate.sources.database.mysql.binlog.table_map import TABLE_ID, TableMap, table_name
from tapgate.sources.database.mysql.connection import Connection


class Effects:
    def __init__(self, connection: Connection, follows: Sequence[Follow], observer: Observer) -> None:
        self._connection, self._observer = connection, observer
        self._charsets = Charsets(connection)
        self._ignores_case = connection.variables["lower_case_table_names"] != "0"
        self._follows = {self._folded(follow.table.name): follow for follow in follows}
        self._mapped = lru_cache(4 * len(follows))(self._map)
        self._rewritten: set[str] = set()
        self._has_warned = False

    def concern(self, table: Name) -> bool:
        return self._folded(table) in self._follows

    def of(self, events: Iterable[e.Event], streams: set[str]) -> Iterator[Change | Truncation | Rewrite]:
        """For those streams only: the others have this transaction in their snapshots."""
        maps: dict[bytes, bytes] = {}
        for event in events:
            if event.type == e.TABLE_MAP:
                maps[event.body[TABLE_ID]] = event.body
            elif event.type in e.ROWS:
                body = maps[event.body[TABLE_ID]]
                follow = self._follow_of(body)
                if follow.stream in streams and follow.stream not in self._rewritten:
                    try:
                        yield from _changes(follow, self._mapped(body), event)
                    except UnreadableError as error:
                        raise UnreadableError(f"for {follow.table.name} {error}") from None
            else:
                yield from self._of_statement(event, streams)

    def _of_statement(self, event: e.Event, streams: set[str]) -> Iterator[Truncation | Rewrite]:
        """No message quotes the statement, which may hold the values of masked fields."""
        sql, schema, collation = query_of(event)
        text = (sql if sql.isascii() else self._charsets.to_utf8(collation)(sql)).decode(errors="replace")
        if (statement := statement_of(text, schema)) is None:
            return
        named = set(map(self._folded, statement.tables))
        for name, follow in self._follows.items():
            if follow.stream not in streams or named.isdisjoint([name, (name[0], "")]):
                continue
            table = follow.table.name
            if statement.effect == "written":
                raise UnreadableError(
                    f"a change to {table} as a statement, without its rows. Set binlog_format=ROW, in every session"
                )
            if statement.effect == "replaced":
                raise UnreadableError(
                    f"a DROP, RENAME or CREATE of {table}, whose rows may now be any. Check that it is the right table"
                )
            if statement.effect == "truncated":
                yield Truncation(follow.stream)
            elif statement.effect == "rewritten" or any(c.name.lower() in statement.columns for c in follow.columns):
                self._rewritten.add(follow.stream)
                yield Rewrite(follow.stream, "an ALTER TABLE may have changed its rows")
        # Managed servers log their heartbeats as statements, in the server's own schema, which allows no triggers.
        is_housekeeping = {schema for schema, _ in named} == {"mysql"}
        if statement.effect == "written" and not is_housekeeping and not self._has_warned:
            self._has_warned = True
            self._observer.warning(
                f"{self._connection.login.label}: before {event.end}, a change to another table is logged as a "
                "statement. What it did to selected tables through a trigger, view or function is not loaded. "
                "Set binlog_format=ROW in every session."
            )

    def _map(self, body: bytes) -> TableMap:
        sql_types = {column.name: column.sql_type for column in self._follow_of(body).columns}
        return TableMap(body, sql_types, self._charsets, self._connection.is_mariadb)

    def _follow_of(self, body: bytes) -> Follow:
        return self._follows[self._folded(table_name(body))]

    def _folded(self, name: Name) -> Name:
        return (name[0].lower(), name[1].lower()) if self._ignores_case else name


def _changes(follow: Follow, table: TableMap, event: e.Event) -> Iterator[Change]:
    rows = table.rows(event)
    for row in rows:
        if event.type in e.INSERTS:
            yield Change(follow.stream, row)
            continue
        after = next(rows) if event.type in e.UPDATES else None
        key = {name: row.get(name) for name in follow.keys}
        if after is None or any(after.get(name) != value for name, value in key.items()):
            yield Change(follow.stream, key, event.time * 10**6)
        if after is not None:
            yield Change(follow.stream, after)
