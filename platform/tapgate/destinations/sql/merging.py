"""The statements that apply one change for each key to a table."""

from collections.abc import Collection, Iterator

from tapgate.core.load import LOAD_ID, SEQUENCE
from tapgate.core.routed import STREAM
from tapgate.destinations.changes import CHANGE, REMOVE, Changes
from tapgate.destinations.sql.session import STAGED, TARGET, Session
from tapgate.schema import types as t

_CHANGE = f"{STAGED}.{CHANGE}"


def same_key(session: Session, keys: tuple[t.Field, ...]) -> str:
    return " AND ".join(map(session.equal, keys))


class Merger:
    def __init__(self, session: Session, name: str, changes: Changes, set_by: dict[str, int], load_id: str) -> None:
        self._session = session
        self._changes = changes
        self._set_by = set_by
        self._places = {group: place for place, group in enumerate(changes.groups, 1)}
        self._load_id = load_id
        self._name = name
        self._table = session.table(name)
        self._target = f"{self._table} AS {TARGET}"
        fields = changes.fields if changes.is_plain else (*changes.fields, t.Field(CHANGE, t.Text(), CHANGE))
        self._staged = f"{session.stage_for(name, fields, changes.rows())} AS {STAGED}"
        self._same_key = same_key(session, changes.keys)
        self._is_row = "TRUE" if changes.is_plain else f"coalesce({_CHANGE}, '') <> '{REMOVE}'"
        self._columns = f"{session.listed(changes.fields)}, {LOAD_ID}"
        self._values = f"{session.listed(changes.fields, STAGED)}, {session.bind(load_id)}"

    def matches(self, run_sequence: int) -> tuple[int, int, int]:
        """The stored rows that a change meets, the changes that meet one, and those rows that this run wrote."""
        counts = (
            f"count(*), count(DISTINCT {STAGED}.{SEQUENCE}), "
            f"count(CASE WHEN {TARGET}.{SEQUENCE} >= {run_sequence:d} THEN 1 END)"
        )
        rows, met, own = self._session.query(
            f"SELECT {counts} FROM {self._target} JOIN {self._staged} ON {self._same_key}"
        )[0]
        return rows, met, own

    def own_matches(self, run_sequence: int) -> dict[str, int]:
        """The last number of `matches`, by the stream of a routed table."""
        stream, is_own = f"{TARGET}.{STREAM}", f"{TARGET}.{SEQUENCE} >= {run_sequence:d}"
        met = f"{self._target} JOIN {self._staged} ON {self._same_key}"
        return dict(self._session.query(f"SELECT {stream}, count(*) FROM {met} WHERE {is_own} GROUP BY {stream}"))

    def insert(self, condition: str = "") -> str:
        rows = f"SELECT {self._values} FROM {self._staged} WHERE {self._is_row}{condition}"
        return f"INSERT INTO {self._table} ({self._columns}) {rows}"

    def drop_repeats(self) -> str:
        """Of the rows that a key got while its table was appended to, only the last is merged into."""
        keys = f"{STAGED}.{SEQUENCE}"  # one change for each key; not every warehouse partitions by a double
        ranked = (
            f"SELECT {TARGET}.{SEQUENCE}, row_number() OVER (PARTITION BY {keys} ORDER BY {TARGET}.{SEQUENCE} DESC) "
            f"AS _tapgate_rank FROM {self._target} JOIN {self._staged} ON {self._same_key}"
        )
        earlier = f"SELECT {SEQUENCE} FROM ({ranked}) AS _tapgate_ranked WHERE _tapgate_rank > 1"
        return f"DELETE FROM {self._table} WHERE {SEQUENCE} IN ({earlier})"

    def merge(self) -> Iterator[str]:
        changes = self._changes
        if self._session.prefers_merge:
            # MERGE keeps a value that a partial row lacks by writing it back, which a masking policy would change.
            masked = {policy.column for policy in self._session.policies(self._name)} if changes.patches else set()
            apart = [field for field in changes.fields if field.name in masked and field not in changes.keys]
            removal = f"WHEN MATCHED AND {_CHANGE} = '{REMOVE}' THEN DELETE " if changes.removals else ""
            yield (
                f"MERGE INTO {self._target} USING {self._staged} ON {self._same_key} {removal}"
                f"WHEN MATCHED THEN UPDATE SET {self._assignments(apart)} "
                f"WHEN NOT MATCHED{f' AND {self._is_row}' if changes.removals else ''} "
                f"THEN INSERT ({self._columns}) VALUES ({self._values})"
            )
            yield from map(self._update_where_set, apart)
            return
        whole = f" AND coalesce({_CHANGE}, '{REMOVE}') = '{REMOVE}'" if changes.patches else ""
        yield f"DELETE FROM {self._target} USING {self._staged} WHERE {self._same_key}{whole}"
        if changes.patches:
            yield f"UPDATE {self._target} SET {self._assignments()} FROM {self._staged} WHERE {self._same_key}"
        is_new = f" AND NOT EXISTS (SELECT 1 FROM {self._target} WHERE {self._same_key})"
        yield self.insert(is_new if changes.patches else "")

    def _is_unset(self, field: t.Field) -> str:
        if field.name not in self._set_by:
            return "FALSE"
        return f"substr({_CHANGE}, {self._places[self._set_by[field.name]]}, 1) = '0'"

    def _update_where_set(self, field: t.Field) -> str:
        column = self._session.quote(field.name)
        is_set = f"{self._same_key} AND NOT coalesce({self._is_unset(field)}, FALSE)"
        return f"UPDATE {self._target} SET {column} = {STAGED}.{column} FROM {self._staged} WHERE {is_set}"

    def _assignments(self, without: Collection[t.Field] = ()) -> str:
        changes = self._changes
        assignments = [f"{LOAD_ID} = {self._session.bind(self._load_id)}"]
        for field in changes.fields:
            column = self._session.quote(field.name)
            value = f"{STAGED}.{column}"
            if changes.patches and field.name in self._set_by:
                value = f"CASE WHEN {self._is_unset(field)} THEN {TARGET}.{column} ELSE {value} END"
            if field not in changes.keys and field not in without:
                assignments.append(f"{column} = {value}")
        return ", ".join(assignments)
