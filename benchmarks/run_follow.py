"""Follow a paced writer into Postgres, and time each change from its commit until a reader of the copy sees it.

Each transaction has 20 changes of 12 columns: 10 inserts, 7 updates and 3 deletes. Linux only.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psycopg
from run_changes import (
    DELETE,
    INSERT,
    TOTALS,
    UPDATE,
    Engine,
    MySql,
    Postgres,
    create_numbers,
    create_orders,
    postgres_server,
)
from timing import TAPGATE

INSERTS, UPDATES, DELETES = 10, 7, 3
CHANGES = INSERTS + UPDATES + DELETES
POLL_SECONDS = 0.02
PATIENCE_SECONDS = 120


def write(source: Engine, rows: int, rate: int, count: int, commits: list[float]) -> None:
    """Note the time just before each commit. The oldest rows are deleted, and any of the others updated."""
    began, chance = time.monotonic(), random.Random(1)
    for number in range(count):
        time.sleep(max(0, began + number * CHANGES / rate - time.monotonic()))
        oldest, first = number * DELETES, rows + number * INSERTS
        updated = chance.randrange(oldest, first - UPDATES)
        source.run("begin")
        source.run(INSERT.format(moment=source.moment, first=first, count=INSERTS))
        source.run(UPDATE.format(updated, updated + UPDATES - 1))
        source.run(DELETE.format(oldest, oldest + DELETES - 1))
        commits.append(time.monotonic())
        source.run("commit")


def usage(pid: int) -> tuple[float, int, int, float]:
    """Give a process's resident megabytes, threads, open files and CPU seconds."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    megabytes = int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return megabytes, int(fields[17]), len(list(Path(f"/proc/{pid}/fd").iterdir())), cpu_seconds


def start_follower(stack: ExitStack, source: Engine, to: str) -> subprocess.Popen[bytes]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    stream = f"{source.schema}-orders"
    settings = {"replication": "log_based", "deletes": "hard", "table": "orders"}
    raw = {"database": {"url": source.url}, "select": [stream], "streams": {stream: settings}}
    (folder / "tapgate.yaml").write_text(json.dumps({"destinations": {"copy": {"url": to}}, "sources": {"raw": raw}}))
    subprocess.run([TAPGATE, "sync"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    follower = stack.enter_context(subprocess.Popen([TAPGATE, "sync", "raw", "--follow"], cwd=folder))
    stack.callback(follower.terminate)
    return follower


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--rate", type=int, default=2000, help="changes a second")
    parser.add_argument("--rows", type=int, default=1_000_000, help="that the table has at first")
    parser.add_argument("--source", choices=["postgres", "mysql"], default="postgres")
    options = parser.parse_args()
    with ExitStack() as stack:
        source = Postgres(stack) if options.source == "postgres" else MySql(stack)
        to = stack.enter_context(postgres_server(durable=True)).url()
        copy = stack.enter_context(psycopg.connect(to, autocommit=True))
        create_numbers(source)
        create_orders(source, options.rows)
        source.settle()
        follower = start_follower(stack, source, to)
        source.run(INSERT.format(moment=source.moment, first=-1, count=1))
        while not copy.execute("select from raw.orders where id = -1").rowcount and follower.poll() is None:
            time.sleep(0.1)

        count, commits, latencies = options.seconds * options.rate // CHANGES, list[float](), list[float]()
        pool = stack.enter_context(ThreadPoolExecutor(1))
        writer = pool.submit(write, source, options.rows, options.rate, count, commits)
        began, samples = time.monotonic(), []
        while len(latencies) < count:
            (highest,) = copy.execute("select max(id) from raw.orders").fetchall()[0]
            now, visible = time.monotonic(), (highest + 1 - options.rows) // INSERTS
            latencies += [now - committed for committed in commits[len(latencies) : visible]]
            if follower.poll() is not None or (
                writer.done() and (writer.result() or now > commits[-1] + PATIENCE_SECONDS)
            ):
                sys.exit("The follower has ended, or fallen far behind.")
            if now - began >= len(samples) * options.seconds / 10:
                samples.append((now - began, *usage(follower.pid)))
            time.sleep(POLL_SECONDS)
        writer.result()
        if source.run(TOTALS.format("orders")) != copy.execute(TOTALS.format("raw.orders")).fetchone():
            sys.exit("The copy differs from its source.")

    rate, cuts = count * CHANGES / (commits[-1] - commits[0]), statistics.quantiles(latencies, n=100)
    print(f"\n{source.name} into Postgres: {count * CHANGES:,} changes, {rate:,.0f} a second; {os.cpu_count()} cores")
    shares = {"50%": cuts[49], "95%": cuts[94], "99%": cuts[98], "all": max(latencies)}
    print("Visible after:", ", ".join(f"{share} {seconds:.2f} s" for share, seconds in shares.items()))
    print(f"Within 2 s: {sum(latency <= 2 for latency in latencies) / count:.1%}. The copy equals its source.")
    print(f"{'second':>8}{'MB':>8}{'threads':>9}{'files':>7}{'CPU seconds':>13}")
    for second, megabytes, threads, files, cpu_seconds in samples:
        print(f"{second:8.0f}{megabytes:8.0f}{threads:9}{files:7}{cpu_seconds:13.1f}")


if __name__ == "__main__":
    main()
