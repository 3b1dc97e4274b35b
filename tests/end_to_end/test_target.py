import json
import subprocess
from datetime import datetime
from decimal import Decimal

import psycopg

from support.harness import SCRIPTED_TAP

PROPERTIES = {
    "id": {"type": "integer"},
    "total": {"type": ["string", "null"], "format": "singer.decimal"},
    "placedAt": {"type": ["string", "null"], "format": "date-time"},
    "address": {"type": ["object", "null"], "properties": {"city": {"type": "string"}}},
    "free": {},
    "n": {"type": ["integer", "null"], "maximum": 9},
}
TOTAL = "12345678901234567890.123456789"
FIRST = {"id": 2**63 - 1, "total": TOTAL, "placedAt": "2025-01-01T02:00:00.000001+02:00", "address": {"city": "Évora"}}
RECORDS = [FIRST, {"id": 2, "n": "two", "free": [1, {"a": None}]}, {"id": 3, "n": 30, "free": "text"}]


def test_a_real_target_gets_exact_values_replays_and_replaced_tables(project, postgres):
    target = {"package": "meltanolabs-target-postgres==0.8.1", "command": "target-postgres"}
    config = {"sqlalchemy_url": "${OUT_URL}", "default_target_schema": "shop", "hard_delete": True}
    source = {
        "tap": {"command": SCRIPTED_TAP},
        "contract": {"rules": "freeze-and-discard"},
        "streams": {"colours": {"write": "replace"}},
    }
    document = {"destinations": {"out": {"target": target, "config": config}}, "sources": {"shop": source}}
    project.write("tapgate.yaml", json.dumps(document))
    url = postgres.replace("postgresql:", "postgresql+psycopg:")

    def script(*colours):
        orders = {"properties": PROPERTIES, "records": RECORDS}
        project.script(
            {"orders": orders, "colours": {"properties": PROPERTIES, "records": [{"id": n} for n in colours]}}
        )

    script(1, 2)
    project.write(".env", f"OUT_URL={url}_missing")
    with project.started("sync", stderr=subprocess.STDOUT) as failed:  # the target's own traceback is passed on
        said = failed.communicate()[0]
    assert (failed.returncode, "Nothing is lost" in said, "not-for-logs" in said) == (1, True, False), said
    project.write(".env", f"OUT_URL={url}")
    project.run("sync")
    script(2, 3)
    project.run("sync")
    project.run("bad-records", "replay", "shop", "--contract", "evolve")
    with psycopg.connect(postgres) as db:
        columns = "id, total::numeric, placed_at::timestamp, address, free, n, n__v_string"
        assert db.execute(f"select {columns} from shop.orders order by id").fetchall() == [
            (2, None, None, None, [1, {"a": None}], None, "two"),
            (3, None, None, None, "text", 30, None),
            (2**63 - 1, Decimal(TOTAL), datetime(2025, 1, 1, 0, 0, 0, 1), {"city": "Évora"}, None, None, None),
        ]
        assert db.execute("select id from shop.colours order by id").fetchall() == [(2,), (3,)]
