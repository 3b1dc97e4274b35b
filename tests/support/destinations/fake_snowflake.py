"""fakesnow, with what it lacks or gets wrong filled in, and a record of all that it is sent."""

import re
import warnings
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from unittest import mock

import fakesnow
from fakesnow import cursor, instance, transforms

# Valid in Snowflake, and unknown to fakesnow.
UNKNOWN = [
    (r" DEFAULT_DDL_COLLATION = ''$| COPY GRANTS$| CATALOG = 'SNOWFLAKE'.*", ""),
    (r"^(CREATE|CREATE OR REPLACE|ALTER) ICEBERG ", r"\1 "),
    (r'" LONG\b', '" NUMBER(19,0)'),
    (r"PARSE_JSON\((\S+), 'd'\)", r"\1"),
    (r"TO_JSON\((\S+?\")\)", r"\1::VARCHAR"),
    (r" CLONE ", " AS SELECT * FROM "),
    (r"TIME\(6\)", "TIME"),
    (r"TIMESTAMP_LTZ(\(6\))?", "TIMESTAMP_TZ"),
    (r"datetime_precision", "6"),
    (r"CURRENT_ROLE\(\), CURRENT_WAREHOUSE\(\)", "'LOADER', 'LOADING'"),
    (
        r"^SHOW GRANTS ON .*",
        """SELECT 'OWNERSHIP' AS "privilege", 'ROLE' AS "granted_to", 'LOADER' AS "grantee_name\"""",
    ),
    (r"IS_ROLE_IN_SESSION\(\?\)", "? = 'LOADER'"),
    (r"GET_DDL\(.*\)", "'create or replace TABLE T ();'"),
    (r'row_count( - \(SELECT count\(\*\) FROM (\S+"))', r"(SELECT count(*) FROM \2)\1"),  # its own counts deleted rows
    # Its own SHOW TABLES gives every table 0 rows.
    (
        r"^SHOW TABLES LIKE '(\S+)' IN SCHEMA \S+\.\"(\w+)\"",
        'SELECT table_name AS name, 0 AS created_on, row_count AS "rows" FROM "DB".INFORMATION_SCHEMA.TABLES '
        r"WHERE table_name LIKE '\1' AND table_schema = '\2'",
    ),
]
# Of fakesnow's 75 walks over each statement, which take most of its time, those that Tapgate's SQL needs.
WALKS = {
    "create_stage",
    "drop_schema_cascade",
    "extract_text_length",
    "information_schema_fs",
    "put_stage",
    "semi_structured_types",
    "set_schema",
    "show_schemas",
    "timestamp_ntz",
    "upper_case_unquoted_identifiers",
}


class FewerWalks:
    def __init__(self, statement):
        self.statement = statement

    def transform(self, walk, **options):
        if WALKS.intersection(walk.__code__.co_names if walk.__name__ == "<lambda>" else [walk.__name__]):
            self.statement = self.statement.transform(walk, **options)
        return self


class FakeSnowflake:
    def __init__(self):
        self.sent = []  # (SQL, values)
        self.answers = {}  # by pattern: a query to run in its place, or an error to raise

    def execute(self, run, fake_cursor, sql, values=None):
        self.sent.append((sql, values))
        for pattern, answer in self.answers.items():
            if re.search(pattern, sql):
                if isinstance(answer, Exception):
                    raise answer
                sql = answer(sql) if callable(answer) else answer
        for pattern, known in UNKNOWN:
            sql = re.sub(pattern, known, sql)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Arrow output on a DB-API result")
            return run(fake_cursor, sql, values if "?" in sql else None)


def as_the_connector_gives(row):
    """A NUMBER of scale 0 is an int."""
    if isinstance(row, dict):
        return row
    return tuple(int(each) if isinstance(each, Decimal) and each.as_tuple().exponent == 0 else each for each in row)


@contextmanager
def fake_snowflake():
    fake, kind = FakeSnowflake(), cursor.FakeSnowflakeCursor
    run, transform, fetch, connect = kind.execute, kind._transform, kind.fetchall, instance.FakeSnow.connect
    with ExitStack() as patches:
        for owner, name, replacement in [
            (instance.FakeSnow, "connect", lambda self, database, **rest: connect(self, database.strip('"'), **rest)),
            (kind, "execute", lambda *arguments: fake.execute(run, *arguments)),
            (kind, "_transform", lambda self, parsed, values: transform(self, FewerWalks(parsed), values).statement),
            (kind, "fetchall", lambda self: list(map(as_the_connector_gives, fetch(self)))),
            (kind, "fetch_arrow_batches", lambda self: iter([self._arrow_table])),
            # DuckDB's own MERGE: fakesnow's parts lose bound values, and write to a second database.
            (transforms, "merge", lambda statement: [statement]),
        ]:
            patches.enter_context(mock.patch.object(owner, name, replacement, create=True))
        patches.enter_context(fakesnow.patch())
        yield fake
