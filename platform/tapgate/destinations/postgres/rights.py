"""The rights that loading into Postgres takes, and the SQL that gives them."""

import re
from collections.abc import Iterator, Mapping

from tapgate.core.errors import DestinationError
from tapgate.core.findings import Finding
from tapgate.core.load import SEQUENCE
from tapgate.destinations.sql.own_tables import TABLES
from tapgate.destinations.sql.session import SqlSession

_SESSION = """
SELECT current_user, current_database(), pg_is_in_recovery(), current_setting('transaction_read_only') = 'on',
    has_database_privilege(current_database(), 'TEMPORARY'), has_database_privilege(current_database(), 'CREATE')
"""
_SCHEMA = """
SELECT has_schema_privilege(oid, 'USAGE'), has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = {}
"""
_LOADED_TABLES = f"""
SELECT relname, pg_has_role(relowner, 'USAGE'), relrowsecurity AND relforcerowsecurity
    AND NOT (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user)
FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
WHERE nspname = {{}} AND relkind IN ('r', 'p') AND (
    relname ~ '^_tapgate_' OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = '{SEQUENCE}')
)
ORDER BY relname
"""


def refused_login(error: DestinationError, label: str, parameters: Mapping[str, str]) -> Finding:
    user, database = (_quoted(parameters.get(key, "")) for key in ("user", "dbname"))
    sql: tuple[str, ...] = ()
    if parameters.get("user") and parameters.get("dbname"):
        if re.search("database .* does not exist", str(error)):
            sql = (f"CREATE DATABASE {database} OWNER {user} ENCODING 'UTF8' TEMPLATE template0",)
        elif "permission denied for database" in str(error):
            sql = (f"GRANT CONNECT ON DATABASE {database} TO {user}",)
    return Finding(f"the connection to {label}", "failed", str(error), sql)


def check_rights(session: SqlSession, source: str) -> Iterator[Finding]:
    name, database, is_standby, is_read_only, may_stage, may_create = session.query(_SESSION)[0]
    user, database, schema = _quoted(name), _quoted(database), _quoted(session.dataset)
    if is_standby:
        yield Finding("writing", "failed", "The server is a standby. Point the destination at the primary server.")
    else:
        setting = f"ALTER ROLE {user} IN DATABASE {database} SET default_transaction_read_only = off"
        yield _right("transactions that may write", not is_read_only, setting)
    yield _right("TEMPORARY on the database", may_stage, f"GRANT TEMPORARY ON DATABASE {database} TO {user}")
    if not (found := session.query(_SCHEMA.format(session.bind(session.dataset)))):
        yield _right(
            f"creating the schema {session.dataset}", may_create, f"CREATE SCHEMA {schema} AUTHORIZATION {user}"
        )
        return
    for right, has_it in zip(("USAGE", "CREATE"), found[0], strict=True):
        yield _right(f"{right} on the schema {session.dataset}", has_it, f"GRANT {right} ON SCHEMA {schema} TO {user}")
    tables = session.query(_LOADED_TABLES.format(session.bind(session.dataset)))
    if found[0][0] and (TABLES, True, False) in tables:  # the schema may also hold those of another user's source
        query = f"SELECT table_name FROM {session.table(TABLES)} WHERE source <> {session.bind(source)}"
        others = {name for (name,) in session.query(query)}
        tables = [table for table in tables if table[0] not in others]
    if tables:
        owning = [f"ALTER TABLE {session.table(table)} OWNER TO {user}" for table, is_own, _ in tables if not is_own]
        yield _right("owning the loaded tables", not owning, *owning)
    if hidden := [table for table, _, is_forced in tables if is_forced]:
        lifting = (f"ALTER TABLE {session.table(table)} NO FORCE ROW LEVEL SECURITY" for table in hidden)
        yield _right("seeing every row of the loaded tables", False, *lifting)


def _right(subject: str, has_it: bool, *sql: str) -> Finding:
    return Finding(subject) if has_it else Finding(subject, "failed", sql=sql)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
