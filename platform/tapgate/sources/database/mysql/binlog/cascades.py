"""What foreign keys do to a followed table. The binlog has only the change to the table at which that began."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.events import ChangeBatch, Complete
from tapgate.core.report import Observer
from tapgate.core.scopes import Values
from tapgate.sources.database.base import FollowedStream, SourceColumn, TableName
from tapgate.sources.database.mysql.binlog.statements import Words
from tapgate.sources.database.mysql.connection import MySqlConnection, ServerError, quoted
from tapgate.sources.database.mysql.tables import definition_of, read_rows

_NO_RIGHT, _NO_TABLE = (1044, 1142), (1049, 1146)
_MOST_VALUES = 100_000  # in one query
_MOST_SENT = 2_000_000
_ANY_INTEGER = pa.decimal128(20, 0)


class ForeignKey(NamedTuple):
    columns: tuple[str, ...]
    parent: TableName
    referenced: tuple[str, ...]
    on_delete: str | None  # CASCADE, or SET for SET NULL
    on_update: str | None


@dataclass(frozen=True, eq=False)
class Cascade:
    """Changes to a table that reach a followed one: its deletes, or else the updates of some of its columns."""

    follow: FollowedStream
    key: ForeignKey  # of the followed table, or of one that it depends on
    is_delete: bool
    column: SourceColumn | None  # that tells which of the followed rows are reached. Without one, any may be


class ForeignKeys:
    def __init__(self, connection: MySqlConnection, observer: Observer) -> None:
        self._observer = observer
        self.denied: set[TableName] = set()  # those whose own keys could not be read
        self.definition_of = cache(partial(definition_of, connection))
        self._keys_of = cache(self._read_keys)

    def cascades_into(self, follow: FollowedStream) -> list[Cascade]:
        own = [(key, is_delete) for key in self._keys_of(follow.table.name) for is_delete in _triggers(key)]
        if own and follow.appends:
            self._observer.warning(
                f"{follow.stream}: a foreign key changes rows of {follow.table.name}. Under `write: append` no row "
                "shows that."
            )
            return []
        further: set[tuple[ForeignKey, bool]] = set()
        waiting = list(own)
        while waiting:
            found = set(self._causes(*waiting.pop())) - further
            further |= found
            waiting += found
        direct = [Cascade(follow, key, is_delete, _scope_column(follow, key)) for key, is_delete in own]
        return direct + [Cascade(follow, key, is_delete, None) for key, is_delete in further]

    def _causes(self, key: ForeignKey, is_delete: bool) -> Iterator[tuple[ForeignKey, bool]]:
        """Give the changes by which the parent's own keys delete its rows, or else change the referenced columns."""
        referenced = {name.lower() for name in key.referenced}
        for above in self._keys_of(key.parent):
            is_referenced = not referenced.isdisjoint(name.lower() for name in above.columns)
            if above.on_delete == "CASCADE" if is_delete else above.on_delete == "SET" and is_referenced:
                yield above, True
            if above.on_update and is_referenced and not is_delete:
                yield above, False

    def _read_keys(self, table: TableName) -> list[ForeignKey]:
        try:
            return list(_foreign_keys(Words(self.definition_of(table), table.schema)))
        except ServerError as error:
            if error.code in _NO_RIGHT:
                self.denied.add(table)
                self._observer.warning(
                    f"Changes to {table} reach a selected table by a foreign key. Grant SELECT on it, or those that "
                    "its own foreign keys make cannot be seen."
                )
            elif error.code not in _NO_TABLE:
                raise
            return []


def _foreign_keys(words: Words) -> Iterator[ForeignKey]:
    for at in (at for at, word in enumerate(words.keywords) if word == "FOREIGN"):
        words.at = at
        columns = words.listed()
        parent = TableName(*words.name_at(words.at + 1))
        referenced, actions = words.listed(), {}
        while words.peek() not in (",", ")", ";"):
            on, change, action = [*words.keywords[words.at : words.at + 3], "", ""][:3]
            if on == "ON" and action in ("CASCADE", "SET"):
                actions[change] = action
            words.at += 1
        yield ForeignKey(columns, parent, referenced, actions.get("DELETE"), actions.get("UPDATE"))


def _triggers(key: ForeignKey) -> list[bool]:
    """Tell for each kind of change that the key acts on whether it is the delete."""
    return [is_delete for is_delete, action in ((True, key.on_delete), (False, key.on_update)) if action]


def _scope_column(follow: FollowedStream, key: ForeignKey) -> SourceColumn | None:
    """Take only an integer. Text may equal its parent's in another case, which the destination would not find."""
    usable = (column for column in follow.columns if column.name in follow.scope_columns and column.is_integer)
    return next((column for column in usable if (column.name,) == key.columns), None)


@dataclass
class ReachedRows:
    """The rows of a followed table whose column refers to parents that have changed since the last checkpoint."""

    follow: FollowedStream
    column: SourceColumn
    _old: set[int] = field(default_factory=set)  # values that stored rows may have
    _new: set[int | None] = field(default_factory=set)  # and those that they may have now
    _sent: list[pa.Array] = field(default_factory=list)  # the values of the rows that this run has sent
    _sent_count: int = 0

    def add(self, cascade: Cascade, old: pa.Array, new: pa.Array) -> bool:
        """Note the parents' values. Return false where the rows cannot be mended by them."""
        self._old.update(old.drop_null().to_pylist())
        if (cascade.key.on_delete if cascade.is_delete else cascade.key.on_update) == "SET":
            self._new.add(None)
        elif not cascade.is_delete:
            self._new.update(new.to_pylist())
        return len(self._old) <= _MOST_VALUES

    def note_sent(self, batch: ChangeBatch) -> None:
        if self.column.name in batch.columns and self._sent_count <= _MOST_SENT:
            self._sent.append(pc.unique(batch.columns[self.column.name]).cast(_ANY_INTEGER))
            self._sent_count += len(self._sent[-1])

    def can_be_mended(self, connection: MySqlConnection) -> bool:
        """Tell whether no row has an old value, in the source or among those of this run, which a scope leaves alone.

        The source has one where keys were not checked, or where it does not yet show the commit that it has logged.
        """
        if not self._old:
            return True
        old = pa.array(self._old, _ANY_INTEGER)
        if self._sent_count > _MOST_SENT or any(pc.is_in(old, values).true_count for values in self._sent):
            return False
        table = quoted(*self.follow.table.name)
        return not connection.rows(f"SELECT 1 FROM {table} WHERE {self._has_one_of(self._old)} LIMIT 1")

    def mend(self, connection: MySqlConnection) -> Iterator[ChangeBatch | Complete]:
        """Send the rows that have a new value. The other stored rows with an old one are gone."""
        old, new, self._old, self._new = self._old, self._new, set(), set()
        follow = self.follow
        for rows in read_rows(connection, follow.table.name, follow.columns, self._has_one_of(new)) if new else ():
            yield ChangeBatch.of(follow.stream, rows)
        if old:
            yield Complete(follow.stream, Values(self.column.name, tuple(map(str, sorted(old)))))

    def _has_one_of(self, values: Collection[int | None]) -> str:
        name, numbers = quoted(self.column.name), [f"{value:d}" for value in values if value is not None]
        return f"{name} IN ({', '.join(numbers) or 'NULL'})" + (f" OR {name} IS NULL" if None in values else "")
