"""A played tap with the stream `a`, and `b` beside it."""

import json

from support.played_tap import Source, entry, sends

FULL = {"forced-replication-method": "FULL_TABLE"}
KEYS_BY_SCHEMA = {"table-key-properties": []}
BY_V = {"replication-key": "v"}
FIELDS = '{"id":{"type":"integer"},"v":{"type":["integer","null"]}}'


def rows(*pairs):
    """The stream `a` without keys. A row is its id, or its id and `v`."""
    pairs = (pair if isinstance(pair, tuple) else (pair, None) for pair in pairs)
    return "\n".join([f"SCHEMA a [] {FIELDS}", *(f"RECORD a {json.dumps({'id': id, 'v': v})}" for id, v in pairs)])


def marks(**bookmarks):
    return f"STATE {json.dumps({'bookmarks': bookmarks})}"


def at(value, key="v"):
    return {"replication_key": key, "replication_key_value": value}


def tap(warehouse, a, b=None):
    source = Source(warehouse, "raw")
    source.entries = [entry("a", **KEYS_BY_SCHEMA | a), entry("b", **KEYS_BY_SCHEMA | (b or BY_V))]
    return source


def table(keys, *ids):
    return sends("a", *ids) if keys else rows(*ids)
