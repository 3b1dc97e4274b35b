"""What a logged statement does to tables, as far as its words tell."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tapgate.sources.database.mysql.binlog import events
from tapgate.sources.database.mysql.binlog.charsets import BINARY
from tapgate.sources.database.mysql.connection import PacketReader

QualifiedName: TypeAlias = tuple[str, str]  # schema and table; with no table, the whole schema
Effect: TypeAlias = Literal[
    "truncated", "replaced", "altered", "rewritten", "written", "made_temporary", "dropped_temporary"
]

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


class Query(NamedTuple):
    sql: bytes
    schema: str  # the session's
    collation: int  # the client's, in which `sql` is
    session: int


def query_of(event: events.BinlogEvent) -> Query:
    session, body = PacketReader(event.body).integer(4), PacketReader(event.body, 8)
    schema_size, _, settings_size = body.integer(1), body.take(2), body.integer(2)
    body.take(13 if event.type == events.LOAD_QUERY else 0)
    settings, schema = PacketReader(body.take(settings_size)), body.take(schema_size + 1)[:-1].decode()
    sql = events.inflated(body.rest()) if event.type == events.COMPRESSED_QUERY else body.rest()
    code = -1
    while settings and ((code := settings.integer(1)) == _CATALOG or code in _AHEAD_OF_CHARSET):
        settings.take(_AHEAD_OF_CHARSET.get(code) or settings.integer(1))
    return Query(sql, schema, settings.integer(2) if code == _CHARSET else BINARY, session)


@dataclass(frozen=True)
class Statement:
    effect: Effect  # `rewritten`: by an ALTER that adds or removes rows; `written`: rows, with none in the log
    tables: tuple[QualifiedName, ...]
    columns: frozenset[str] = frozenset()  # in lower case: those whose values an ALTER may have changed
    drops_constraint: bool = False


class Words:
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

    def listed(self) -> tuple[str, ...]:
        """Give the names in the next brackets, and move past them."""
        start = self.keywords.index("(", self.at)
        self.at = self.keywords.index(")", start) + 1
        return tuple(self._names[start + 1 : self.at : 2])

    def every_name(self) -> list[QualifiedName]:
        return [self.name_at(at) for at in range(self.at, len(self.keywords)) if self.keywords[at - 1] != "."]


def statement_of(sql: str, schema: str) -> Statement | None:
    """Tell what the statement does, or give None where it changes no table. `schema` is the session's."""
    words = Words(sql, schema)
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
    is_temporary = words.skip("TEMPORARY")
    if not words.skip("TABLE", "TABLES"):
        return None
    table = words.name()
    if is_temporary and verb == "CREATE":
        return Statement("made_temporary", (table,))
    if is_temporary:
        return Statement("dropped_temporary", (table, *words.names_after(",")))
    if verb in ("DROP", "RENAME"):
        return Statement("replaced", (table, *words.names_after(",", "TO")))
    if verb == "CREATE":
        return None if words.keywords[words.at - 1] == "EXISTS" else Statement("replaced", (table,))
    return _alteration(words, table, ignores) if verb == "ALTER" else None


def _written_tables(words: Words, verb: str) -> tuple[QualifiedName, ...]:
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


def _alteration(words: Words, table: QualifiedName, ignores: bool) -> Statement:
    pairs = list(zip(words.keywords, [*words.keywords[1:], ""], strict=True))
    for at, (word, following) in enumerate(pairs):
        if word == "RENAME" and following not in ("COLUMN", "INDEX", "KEY"):
            return Statement("replaced", (table, words.name_at(at + 1 + (following in ("TO", "AS", "=")))))
    recodes = ("CONVERT", "TO") in pairs  # which may lose characters
    if (
        ignores
        or recodes
        or any(word in _MOVING_ROWS and then in ("PARTITION", "TABLESPACE", "TABLE") for word, then in pairs)
    ):
        return Statement("rewritten", (table, *words.names_after("TABLE")))
    columns = frozenset(name.lower() for name in _changed_columns(words, pairs))
    return Statement("altered", (table,), columns, ("DROP", "FOREIGN") in pairs or ("DROP", "CONSTRAINT") in pairs)


def _changed_columns(words: Words, pairs: list[tuple[str, str]]) -> Iterator[str]:
    """Name the columns whose values may change. A default counts even if it is dropped at once: the rows keep it."""
    fills = any(word == "DEFAULT" and then != "NULL" for word, then in pairs)
    for at, (word, following) in enumerate(pairs):
        if word in ("MODIFY", "CHANGE", "DROP", "RENAME") or (word == "ADD" and fills):
            words.at = at + 1 + (following == "COLUMN")
            yield words.name()[1]
            if word in ("CHANGE", "RENAME"):  # and its new name
                yield words.name_at(words.at + 1 + (word == "RENAME"))[1]
            if words.peek() == "(":
                yield from (name for _, name in words.names_after("(", ","))
