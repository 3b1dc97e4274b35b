"""Time `tapgate sync` from Avro topics into DuckDB, beside a loop that only consumes and decodes the same messages.

The brokers are librdkafka's mock cluster. Tapgate's time is its whole process, with start-up, discovery and the commit.
The loop's is from its first request to its last message.
"""

import argparse
import json
import os
import platform
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import date, datetime
from pathlib import Path

import duckdb
from make_stream import make_record
from timing import HERE, TAPGATE

sys.path.append(str(HERE.parent / "tests"))
from support.servers.kafka import PARTITIONS, Cluster, Registry, kafka_cluster, schema_registry

MESSAGES_A_PARTITION = 25_000  # the mock keeps 5 MB of each
# The mock answers a fetch with one batch of each partition. With small ones, both readers would only wait for it.
LINGER_MS = 10_000
MOMENT = {"type": "long", "logicalType": "timestamp-micros"}
OPTIONAL_FIELDS = {
    "customer_id": "long",
    "status": {"type": "enum", "name": "Status", "symbols": ["new", "paid", "shipped"]},
    "email": "string",
    "note": "string",
    "country": "string",
    "quantity": "int",
    "amount": "double",
    "is_gift": "boolean",
    "ship_on": {"type": "int", "logicalType": "date"},
    "created_at": MOMENT,
    "updated_at": MOMENT,
}
FIELDS = {"id": "long"} | {name: ["null", type_] for name, type_ in OPTIONAL_FIELDS.items()}
SCHEMA = {"type": "record", "name": "Order", "fields": [{"name": name, "type": kind} for name, kind in FIELDS.items()]}
TOTALS = "select count(*), sum(id), sum(customer_id), sum(length(note)), sum(microsecond(updated_at)) from raw.orders"
ENVIRONMENT = os.environ | {"no_proxy": "127.0.0.1"}


def fill(cluster: Cluster, registry: Registry, count: int) -> list[int]:
    """Returns what `TOTALS` must give."""
    write, rng, totals = registry.writer(1, SCHEMA), random.Random(1), [0] * 5
    for key in range(count):
        record: dict = make_record(rng, key, "flat")
        record |= {name: datetime.fromisoformat(record[name]) for name in ("created_at", "updated_at")}
        record["ship_on"] = date.fromisoformat(record["ship_on"])
        topic = f"orders.{key // (MESSAGES_A_PARTITION * PARTITIONS)}"
        cluster.send(topic, write(record), partition=key % PARTITIONS)
        microseconds = record["updated_at"].second * 10**6 + record["updated_at"].microsecond
        adds = (1, key, record["customer_id"], len(record["note"] or ""), microseconds)
        totals = [total + add for total, add in zip(totals, adds, strict=True)]
    cluster.flush()
    return totals


def run(command: list[str | Path], folder: Path) -> tuple[str, float]:
    """Its output, and its seconds of CPU."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return done.stdout, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_sync(cluster: Cluster, registry: Registry, totals: list[int]) -> tuple[float, float]:
    kafka = {"brokers": cluster.address, "topics": ["orders.*"], "rename": [{"match": ".*", "stream": "orders"}]}
    kafka |= {"value_format": "avro", "registry": registry.url}
    project = {"destinations": {"w": {"url": "duckdb:///w.duckdb"}}, "sources": {"raw": {"kafka": kafka}}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tapgate.yaml").write_text(json.dumps(project))
        started = time.perf_counter()
        _, cpu_seconds = run([TAPGATE, "sync"], Path(folder))
        seconds = time.perf_counter() - started
        with duckdb.connect(Path(folder, "w.duckdb"), read_only=True) as db:
            if list(db.execute(TOTALS).fetchall()[0]) != totals:
                sys.exit("tapgate stored wrong rows")
    return seconds, cpu_seconds


def time_bare_loop(cluster: Cluster, registry: Registry, totals: list[int]) -> tuple[float, float]:
    seconds, cpu_seconds = run([sys.executable, "bare_kafka.py", cluster.address, registry.url, str(totals[0])], HERE)
    return float(seconds), cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    readers = {"bare loop": time_bare_loop, "tapgate": time_sync}
    with kafka_cluster(LINGER_MS) as cluster, schema_registry() as registry:
        totals = fill(cluster, registry, args.rows)
        # In turns, so that a slow spell of the machine falls on both alike.
        rounds = [
            {name: read(cluster, registry, totals) for name, read in readers.items()} for _ in range(args.repeats)
        ]
    machine = f"{os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"{args.rows:,} messages, median of {args.repeats}; {machine}")
    print(f"{'reader':12}{'seconds':>9}{'CPU seconds':>13}{'messages/s':>12}{'of bare':>9}")
    medians = {name: [statistics.median(times[name][n] for times in rounds) for n in range(2)] for name in readers}
    for name, (seconds, cpu) in medians.items():
        print(f"{name:12}{seconds:9.2f}{cpu:13.2f}{args.rows / seconds:12,.0f}{medians['bare loop'][0] / seconds:9.0%}")


if __name__ == "__main__":
    main()
