"""Time `tapgate load` into a new Postgres server beside pipelinewise-target-postgres, both with default settings."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
from timing import (
    HERE,
    TAPGATE,
    Command,
    arguments,
    expected_totals,
    in_turns,
    install_peer,
    measure,
    print_table,
    write_stream,
)

sys.path.append(str(HERE.parent / "tests"))
from support.servers.postgres import PASSWORD, postgres_server

PEER_PACKAGES = ["pipelinewise-target-postgres==2.1.2"]


def inspect(url: str, _: Path, queries: list[str]) -> list[Any]:
    with psycopg.connect(url, autocommit=True) as db:
        rows = [db.execute(query).fetchone() for query in queries]
        db.execute("drop schema raw cascade")
        db.execute("checkpoint")  # so that the next loader does not pay for this one's writes
        return rows


def main() -> None:
    args = arguments(__doc__).parse_args()
    peer = install_peer("pipelinewise", PEER_PACKAGES).with_name("target-postgres")
    with postgres_server(durable=True) as server, tempfile.TemporaryDirectory() as folder:
        login = {"host": "127.0.0.1", "port": server.port, "user": "postgres", "password": PASSWORD}
        config = Path(folder, "config.json")
        config.write_text(json.dumps(login | {"dbname": "postgres", "default_target_schema": "raw"}))
        commands: dict[str, Command] = {
            "tapgate": [TAPGATE, "load", "--to", server.url(), "--dataset", "raw"],
            "pipelinewise": [peer, "--config", config],
        }
        stream = write_stream(Path(folder), "flat", args.rows)
        totals, stored = expected_totals(stream), partial(inspect, server.url())
        runs = {name: partial(measure, command, stream, totals, stored) for name, command in commands.items()}
        print_table(f"{args.rows:,} flat records into Postgres", in_turns(runs, args.repeats), args.repeats)


if __name__ == "__main__":
    main()
