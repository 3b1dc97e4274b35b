"""The project whose warehouse is kept in `data/duckdb_format_<N>`. Its first days must stay as they are."""

from support.snapshots import PartedSource
from support.warehouse import DATA

INTEGER, TEXT = {"type": ["integer", "null"]}, {"type": ["string", "null"]}
ID = {"id": {"type": "integer"}}
NESTED = {
    "address": {"type": ["object", "null"], "properties": {"city": TEXT}},
    "lines": {"type": ["array", "null"], "items": {"type": "object", "properties": {"sku": TEXT}}},
}
PROPERTIES = {
    "orders": ID
    | {
        "status": {"type": "string", "enum": ["paid", "shipped"]},
        "total": {"type": ["string", "null"], "format": "singer.decimal"},
        "placedAt": {"type": ["string", "null"], "format": "date-time"},
        "units": INTEGER,
    },
    "events": ID | {"day": {"type": "string", "format": "date"}},
    "carts": ID | NESTED,
    "parcels": ID | NESTED,
}
STREAMS = {"orders": {"contract": {"rules": "freeze-and-discard"}}, "events": {"write": "append"}}
STREAMS |= {"parcels": {"nesting": "tables"}}


def _nested(id, city, *skus):
    return {"id": id, "address": {"city": city}, "lines": [{"sku": sku} for sku in skus]}


# What the tap has gained by each day. The kept warehouse has the first two.
DAYS = [
    {
        "orders": [
            {"id": 1, "status": "paid", "total": "19.90", "placedAt": "2025-01-02T03:04:05.678Z", "units": 2},
            {"id": 2, "status": "paid", "units": "a few"},
            {"id": 3, "status": "refunded", "total": "7.25"},
        ],
        "events": [{"id": 1, "day": "2025-01-01"}],
        "carts": [_nested(1, "Köln", "a", "b")],
        "parcels": [_nested(1, "Köln", "a", "b"), _nested(2, "Oslo", "c")],
    },
    {
        "orders": [{"id": 2, "status": "shipped", "units": "many"}, {"id": 4, "status": "refunded"}],
        "events": [{"id": 1, "day": "2025-01-02"}],
    },
    {
        "orders": [{"id": 1, "status": "shipped"}, {"id": 4, "status": "paid"}, {"id": 5, "status": "lost"}],
        "events": [{"id": 1, "day": "2025-01-03"}],
        "carts": [_nested(1, "Bonn", "z")],
        "parcels": [_nested(1, "Bonn", "z")],
    },
]
PRICES = ["sku,price\na,1.5\n", "b,2.5\n", "c,3.5\n"]


def kept_folder(version):
    return DATA / f"duckdb_format_{version}"


def set_up(project, days):
    """A tap, and a source of files, whose bookmarks are Tapgate's own."""
    sheets = {"tap": None, "files": {"prices": {"path": "prices.csv"}}}
    project.configure({"sheets": sheets}, streams=STREAMS)
    project.write("prices.csv", "".join(PRICES[:days]))
    records = {name: [record for day in DAYS[:days] for record in day.get(name, ())] for name in PROPERTIES}
    project.script({name: {"properties": each, "records": records[name]} for name, each in PROPERTIES.items()})


def plans(plan, day):
    record = f'RECORD plans {{"id":1,"plan":"{plan}"}} {{"time_extracted":"2025-01-0{day}T00:00:00Z"}}'
    return f'SCHEMA plans ["id"] {{"id":{{"type":"integer"}},"plan":{{"type":"string"}}}}\n{record}'


def parted_source(warehouse):
    source = PartedSource(warehouse)
    source.tables["t"] = [[{"id": 1, "n": 1}], [{"id": 2, "n": 2}]]
    return source


def begin_history_and_snapshot(warehouse):
    for day, plan in enumerate(["free", "team"], 1):
        warehouse.load(plans(plan, day), source="plans", write="history")
    parted_source(warehouse).sync(dies_after=1)
