"""What a sync of unchanged tables asks of the servers."""

import re
from pathlib import Path


def test_a_sync_of_unchanged_log_based_tables_takes_no_query_for_each(server, db, replica):
    db.execute(f"alter database {db.info.dbname} set log_statement = 'all'")
    log, statements = Path(db.execute("show data_directory").fetchone()[0]).with_name("log"), []
    for first, count in [(0, 2), (2, 30)]:
        for number in range(first, count):
            db.execute(f"create table t{number} (id int primary key); insert into t{number} values (1)")
        replica.follow(*(f"t{number}" for number in range(count)))
        start = log.stat().st_size
        report = replica.sync()
        statements.append(len(re.findall(rb"LOG: +(statement:|execute )", log.read_bytes()[start:])))
        assert [(stream.read, stream.table_rows) for stream in report.streams.values()] == [(0, 1)] * count
    assert statements[0] > 10
    assert statements[1] < statements[0] + 14  # half a query for each further table
