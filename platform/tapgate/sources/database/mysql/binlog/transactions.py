"""What was committed, in the order of its commits. The binlog also holds work that was undone, or only prepared."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from tapgate.sources.database.mysql.binlog import events
from tapgate.sources.database.mysql.binlog import events as e
from tapgate.sources.database.mysql.binlog.cells import UnreadableBinlogError
from tapgate.sources.database.mysql.binlog.charsets import BINARY
from tapgate.sources.database.mysql.binlog.events import BinlogEvent, BinlogOffset
from tapgate.sources.database.mysql.connection import MySqlLogin, PacketReader

HELD_BYTES = 32 << 20  # a larger transaction is read twice: a file of ours would hold values before their masks
_EVENT_OVERHEAD = 250
_STEERING = (b"BEGIN", b"COMMIT", b"ROLLBACK", b"SAVEPOINT ", b"XA ")


QualifiedName: TypeAlias = tuple[str, str]  # schema and table; with no table, the whole schema
Effect: TypeAlias = Literal["truncated", "replaced", "altered", "rewritten", "written"]

_TOKEN = re.compile(
    r"""/\*M?!\d* | \*/ | /\*.*?\*/ | (?:--\s|\#)[^\n]*
    | `(?P<ticked>(?:[^`]|``)*)` | "(?P<quoted>(?:[^"\\]|""|\\.)*)" | (?P<text>'(?:[^'\\]|''|\\.)*')
    | (?P<word>[\w$\x80-\uffff]+) | (?P<mark>\S)""",
    re.VERBOSE | re.DOTALL,
)
_WRITING = {"INSERT", "REPLACE", "UPDATE", "DELETE", "LOAD", "WITH", "SELECT", "DO", "CALL"}
_MODIFIERS = {"LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "IGNORE", "ONLINE", "INTO", "IF", "NOT", "EXISTS"}
_MOVING_ROWS = {"TRUNCATE", "DROP", "EXCHANGE", "DISCARD", "IMPORT", "CONVERT"}


QUERIES = {events.QUERY, events.COMPRESSED_QUERY, events.LOAD_QUERY}

_CHARSET, _CATALOG = 4, 6
_AHEAD_OF_CHARSET = {0: 4, 1: 8, 3: 4}  # the sizes of the flags, sql_mode and auto_increment


class Transaction(NamedTuple):
    events: Iterable[BinlogEvent]  # statements, and the rows of the wanted tables
    last: BinlogEvent  # a reader may start at its end


@dataclass
class _LoggedTransaction:
    start: BinlogOffset
    is_open: bool = False  # or else its first statement ends it
    held: list[BinlogEvent] = field(default_factory=list)
    count: int = 0
    size: int = 0
    savepoints: dict[bytes, int] = field(default_factory=dict)
    undone: list[range] = field(default_factory=list)
    xid: bytes = b""
    is_prepared: bool = False
    settles: bytes = b""  # the XA COMMIT or XA ROLLBACK that it consists of


class TransactionReader:
    def __init__(self, login: MySqlLogin, files: Sequence[str], wants: Callable[[tuple[str, str]], bool]) -> None:
        self._login, self._files, self._wants = login, files, wants
        self._prepared: dict[bytes, _LoggedTransaction] = {}

    def since(self, start: BinlogOffset) -> Iterator[Transaction]:
        """Give one for each place between two transactions, so most may be empty."""
        earlier = self._prepared_before(start)
        for work, last in self._ended(start):
            if work.is_prepared:
                self._prepared[work.xid] = work
                yield Transaction((), last)
            elif work.settles.startswith(b"XA ROLLBACK"):
                self._prepared.pop(work.xid, None)
                yield Transaction((), last)
            elif work.settles:
                while work.xid not in self._prepared:
                    if (found := next(earlier, None)) is None:
                        raise UnreadableBinlogError(
                            "the commit of an XA transaction whose changes were in a file since purged. Keep binlogs "
                            "for longer than a transaction stays prepared"
                        )
                    self._prepared = found | self._prepared
                yield Transaction(self._surviving(self._prepared.pop(work.xid)), last)
            else:
                yield Transaction(self._surviving(work), last)

    def _prepared_before(self, start: BinlogOffset) -> Iterator[dict[bytes, _LoggedTransaction]]:
        """Search the files backwards, as a transaction may be prepared before a run and commit after it."""
        for file in reversed(self._files[: self._files.index(start.file) + 1]):
            found: dict[bytes, _LoggedTransaction] = {}
            for work, last in self._ended(BinlogOffset(file, e.FIRST_OFFSET)):
                if last.end.file != file or last.end.order > start.order:
                    break
                if work.is_prepared:
                    found[work.xid] = work
                elif work.settles:
                    found.pop(work.xid, None)
            yield found

    def _ended(self, start: BinlogOffset) -> Iterator[tuple[_LoggedTransaction, BinlogEvent]]:
        work, is_between = _LoggedTransaction(start), True
        for event, matters in self._sorted(start):
            type_, ends = event.type, False
            if matters:
                work.count += 1
                work.size += event.size + _EVENT_OVERHEAD
                work.held.append(event)
                if work.size > HELD_BYTES:
                    work.held.clear()
            if type_ in e.MYSQL_GTIDS or type_ == e.MARIADB_GTID:
                work, is_between = (
                    _LoggedTransaction(start, is_open=type_ == e.MARIADB_GTID and not event.body[12] & 1),
                    False,
                )
            elif type_ in QUERIES:
                ends = _steer(work, query_of(event).sql)
            elif type_ in (e.XID, e.XA_PREPARE):
                ends, work.is_prepared = True, type_ == e.XA_PREPARE and not event.body[0]
            elif type_ == e.INCIDENT:
                raise UnreadableBinlogError("a notice that the server failed to log some changes. See its error log")
            elif type_ in e.HARMLESS:
                ends = is_between
            elif type_ != e.ROW_RUN:
                raise UnreadableBinlogError(
                    f"an event of the unknown type {type_}. Turn off the setting that writes it"
                )
            if ends:
                yield work, event
                start, work, is_between = event.end, _LoggedTransaction(event.end), True

    def _sorted(self, start: BinlogOffset) -> Iterator[tuple[BinlogEvent, bool]]:
        """Give each event, and whether it may change a wanted table."""
        for event in e.events_from(self._login, start, self._wants):
            is_statement = event.type in QUERIES and not query_of(event).sql.startswith(_STEERING)
            yield event, is_statement or event.type == e.ROW_RUN

    def _surviving(self, work: _LoggedTransaction) -> Iterator[BinlogEvent]:
        again = (event for event, matters in self._sorted(work.start) if matters)
        source = iter(work.held) if work.size <= HELD_BYTES else again
        for index in range(work.count):
            if (event := next(source, None)) is None:
                raise UnreadableBinlogError("less than it had a moment ago. Do not reset it during a sync")
            if event.type != e.ROW_RUN or not any(index in span for span in work.undone):
                yield event


def _steer(work: _LoggedTransaction, sql: bytes) -> bool:
    """Tell whether the statement ends the work. The server writes these itself, so their spelling is fixed."""
    if sql == b"BEGIN" or sql.startswith(b"XA START"):
        work.is_open = True
    elif sql.startswith(b"XA "):
        _, verb, work.xid, *_ = sql.split()
        work.settles = b"" if verb == b"END" else sql
        return bool(work.settles)
    elif sql.startswith(b"SAVEPOINT "):
        work.savepoints[_savepoint(sql.removeprefix(b"SAVEPOINT "))] = work.count
    elif sql.startswith(b"ROLLBACK"):
        name = _savepoint(sql.removeprefix(b"ROLLBACK").removeprefix(b" TO "))
        work.undone.append(range(work.savepoints.get(name, 0), work.count))
    return sql in (b"COMMIT", b"ROLLBACK") or not work.is_open


def _savepoint(name: bytes) -> bytes:
    return name.strip(b'`"').lower()


# What a logged statement does to tables, as far as its words tell.


class Query(NamedTuple):
    sql: bytes
    schema: str  # the session's
    collation: int  # the client's, in which `sql` is


def query_of(event: events.BinlogEvent) -> Query:
    body = PacketReader(event.body, 8)
    schema_size, _, settings_size = body.integer(1), body.take(2), body.integer(2)
    body.take(13 if event.type == events.LOAD_QUERY else 0)
    settings, schema = PacketReader(body.take(settings_size)), body.take(schema_size + 1)[:-1].decode()
    sql = events.inflated(body.rest()) if event.type == events.COMPRESSED_QUERY else body.rest()
    code = -1
    while settings and ((code := settings.integer(1)) == _CATALOG or code in _AHEAD_OF_CHARSET):
        settings.take(_AHEAD_OF_CHARSET.get(code) or settings.integer(1))
    return Query(sql, schema, settings.integer(2) if code == _CHARSET else BINARY)


@dataclass(frozen=True)
class Statement:
    effect: Effect  # `rewritten`: by an ALTER that adds or removes rows; `written`: rows, with none in the log
    tables: tuple[QualifiedName, ...]
    columns: frozenset[str] = frozenset()  # in lower case: those whose values an ALTER may have changed


class _Words:
    def __init__(self, sql: str, schema: str) -> None:
        self._schema = schema
        self.keywords: list[str] = []  # "" where it was quoted
        self._names: list[str] = []
        self.at = 0
        for token in _TOKEN.finditer(sql):
            if kind := token.lastgroup:
                text = token[kind]
                self.keywords.append(text.upper() if kind in ("word", "mark") else "")
                self._names.append(text.replace("``", "`") if kind == "ticked" else text)

    def peek(self) -> str:
        return self.keywords[self.at] if self.at < len(self.keywords) else ";"

    def skip(self, *keywords: str) -> bool:
        start = self.at
        while self.peek() in keywords:
            self.at += 1
        return self.at > start

    def name_at(self, at: int) -> QualifiedName:
        first, dot, second = [*self._names[at : at + 3], "", "", ""][:3]
        return (first, second) if dot == "." else (self._schema, first)

    def name(self) -> QualifiedName:
        self.skip(*_MODIFIERS)
        return self.name_at(self.at)

    def names_after(self, *keywords: str) -> list[QualifiedName]:
        return [self.name_at(at + 1) for at in range(self.at, len(self.keywords)) if self.keywords[at] in keywords]

    def every_name(self) -> list[QualifiedName]:
        return [self.name_at(at) for at in range(self.at, len(self.keywords)) if self.keywords[at - 1] != "."]


def statement_of(sql: str, schema: str) -> Statement | None:
    """Tell what the statement does, or give None where it changes no table. `schema` is the session's."""
    words = _Words(sql, schema)
    if words.keywords[:2] == ["SET", "STATEMENT"] and "FOR" in words.keywords:
        words.at = words.keywords.index("FOR") + 1
    verb = words.peek()
    words.at += 1
    if verb in ("INSERT", "REPLACE"):
        return Statement("written", (words.name(),))
    if verb in _WRITING:
        return Statement("written", _written_tables(words, verb))
    if verb == "TRUNCATE":
        words.skip("TABLE")
        return Statement("truncated", (words.name(),))
    words.skip("OR", "REPLACE", "ONLINE")
    ignores = words.skip("IGNORE")
    if verb in ("DROP", "CREATE") and words.skip("DATABASE", "SCHEMA"):
        is_dropped = verb == "DROP" or words.keywords[1] == "OR"
        return Statement("replaced", ((words.name()[1], ""),)) if is_dropped else None
    if not words.skip("TABLE", "TABLES"):
        return None
    table = words.name()
    if verb in ("DROP", "RENAME"):
        return Statement("replaced", (table, *words.names_after(",", "TO")))
    if verb == "CREATE":
        return None if words.keywords[words.at - 1] == "EXISTS" else Statement("replaced", (table,))
    return _alteration(words, table, ignores) if verb == "ALTER" else None


def _written_tables(words: _Words, verb: str) -> tuple[QualifiedName, ...]:
    """Give the table of a plain UPDATE or DELETE. Of any other statement, every name may be a table that it writes."""
    names = tuple(words.every_name())
    if verb == "UPDATE" or (verb == "DELETE" and words.skip("FROM")):
        table = words.name()
        words.at += 1
        if words.skip("."):
            words.at += 1
        if words.peek() in ("SET", "WHERE", "ORDER", "LIMIT", ";"):
            return (table,)
    return names


def _alteration(words: _Words, table: QualifiedName, ignores: bool) -> Statement:
    pairs = list(zip(words.keywords, [*words.keywords[1:], ""], strict=True))
    for at, (word, following) in enumerate(pairs):
        if word == "RENAME" and following not in ("COLUMN", "INDEX", "KEY"):
            return Statement("replaced", (table, words.name_at(at + 1 + (following in ("TO", "AS", "=")))))
    if ignores or any(word in _MOVING_ROWS and then in ("PARTITION", "TABLESPACE", "TABLE") for word, then in pairs):
        return Statement("rewritten", (table, *words.names_after("TABLE")))
    return Statement("altered", (table,), frozenset(name.lower() for name in _changed_columns(words, pairs)))


def _changed_columns(words: _Words, pairs: list[tuple[str, str]]) -> Iterator[str]:
    """Name the columns whose values may change. A default counts even if it is dropped at once: the rows keep it."""
    fills = any(word == "DEFAULT" and then != "NULL" for word, then in pairs)
    for at, (word, following) in enumerate(pairs):
        if word in ("MODIFY", "CHANGE", "DROP", "RENAME") or (word == "ADD" and fills):
            words.at = at + 1 + (following == "COLUMN")
            yield words.name()[1]
            if words.peek() == "(":
                yield from (name for _, name in words.names_after("(", ","))
